"""Rows that are updated together: their gradient, their state, and the update itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.algorithms import rows as formulas
from tzopt.algorithms.rounding import draws_at, first_counter, round_at_random
from tzopt.catalog.optimizer import Settings
from tzopt.catalog.sparse import is_row_state
from tzopt.model.batches import wide_dtype
from tzopt.model.copying import copy_piece
from tzopt.model.tensors import is_half
from tzopt.resolve.rule import Rule
from tzopt.tables.row_gradient import AnyRowGradient, RowGradient, mean_over_ranks, sum_by_row
from tzopt.tables.row_storage import RowStorage, scatter, with_width
from tzopt.tables.table import Offset, Shard, Table

# How many values of each operand are updated at once. On a CPU they stay in the cache through a
# whole formula; elsewhere the limit only bounds the memory of the gathered rows.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**16, 2**25


WaitingRows = tuple[Tensor, int, Tensor]
"""Gradients in a checkpoint: rows of the whole table, the first column, and the values."""


class Member(NamedTuple):
    table: Table
    offset: Offset
    weight: Tensor


class RowMatrix:
    """One or more shards of equal width, seen as one matrix."""

    def __init__(self, rule: Rule, members: list[Member]) -> None:
        self.members, self._rule = members, rule
        self.storage = storage = RowStorage([member.weight for member in members])
        self.pending: list[AnyRowGradient] = []
        self._dtype = wide_dtype(storage.cells)
        self._state = {
            key: storage.cells.new_empty(
                storage.rows, 1 if is_row_state(key) else storage.width, dtype=self._dtype
            )
            for key in rule.sparse_spec.state
        }

    @property
    def state(self) -> dict[str, Tensor]:
        """On the weight's device, even if a host has moved the model since the build."""
        device = self.storage.cells.device
        if any(tensor.device != device for tensor in self._state.values()):
            self._state = {name: tensor.to(device) for name, tensor in self._state.items()}
        return self._state

    def shards(self) -> Iterator[Shard]:
        state = self.state
        for member, first in zip(self.members, self.storage.first_rows, strict=True):
            own = {name: t.narrow(0, first, len(member.weight)) for name, t in state.items()}
            yield Shard(member.table, member.offset, own)

    def add(self, gradient: AnyRowGradient, unscale: float) -> None:
        """Make it part of the next update."""
        if unscale != 1:
            gradient = gradient.summed()
            gradient.values.mul_(unscale)
        if gradient.ids.numel():
            self.pending.append(gradient)

    def gradient(self) -> RowGradient | None:
        """All that is pending, summed."""
        if not self.pending:
            return None
        total, *others = (gradient.summed() for gradient in self.pending)
        if others:
            ids, values = map(torch.cat, zip(total, *others, strict=True))
            total = sum_by_row(ids, values, self.storage.rows)
        self.pending = [total]
        return total

    def waiting(self) -> Iterator[tuple[Member, WaitingRows]]:
        """What is pending for each member."""
        if (gradient := self.gradient()) is None:
            return
        for member, first in zip(self.members, self.storage.first_rows, strict=True):
            inside = (gradient.ids >= first) & (gradient.ids < first + len(member.weight))
            row, column = member.offset
            ids, values = gradient.ids[inside] - first + row, gradient.values[inside]
            yield member, (ids.cpu(), column, values.cpu())

    def add_waiting(self, table: Table, saved: WaitingRows, factor: float) -> None:
        """The part of it that falls into our members, however the table was sharded then."""
        (ids, start, values), device = saved, self.storage.cells.device
        for member, first in zip(self.members, self.storage.first_rows, strict=True):
            (row, column), (rows, width) = member.offset, member.weight.shape
            inside = (ids >= row) & (ids < row + rows)
            if (
                member.table is table
                and start < column + width
                and column < start + values.shape[1]
            ):
                part = values.new_zeros(int(inside.sum()), width, dtype=self._dtype)
                copy_piece(values[inside], (0, start - column), part)
                self.add(
                    RowGradient((ids[inside] - row + first).to(device), part.to(device)), factor
                )

    def without(self, tables: Collection[Table], gradient: AnyRowGradient) -> RowGradient:
        ids, values = gradient.summed()
        stays = self.storage.by_row([m.table not in tables for m in self.members], ids, torch.bool)
        kept = (torch.ones_like(ids[:, None], dtype=torch.bool) & stays).flatten()
        return RowGradient(ids[kept], values[kept])

    def without_rows(self, table: Table, rows: Tensor, gradient: AnyRowGradient) -> RowGradient:
        """`rows` are numbered within the table's shard."""
        ids, values = gradient.summed()
        for member, first in zip(self.members, self.storage.first_rows, strict=True):
            if member.table is table:
                kept = ~torch.isin(ids, rows + first)
                ids, values = ids[kept], values[kept]
        return RowGradient(ids, values)

    def average_over(self, ranks: dist.ProcessGroup) -> None:
        nothing = self.storage.cells.new_empty(0, self.storage.width, dtype=self._dtype)
        own = self.gradient() or RowGradient(nothing.new_empty(0, dtype=torch.long), nothing)
        mean = mean_over_ranks(own, self.storage.rows, ranks)
        self.pending = [mean] if len(mean.ids) else []

    def update(self, options: Settings, steps: dict[Table, int], seed: int | None) -> None:
        gradient = self.pending[0] if len(self.pending) == 1 else self.gradient()
        if gradient is None:
            return
        self.pending = []
        formula, storage = getattr(formulas, str(self._rule.optimizer)), self.storage
        moments, counts = self.state.values(), [steps[member.table] for member in self.members]
        chunk = _CPU_CHUNK if storage.cells.is_cpu else _ACCELERATOR_CHUNK
        for ids, summed in gradient.chunks(max(1, chunk // storage.width)):
            cells = storage.cells_of(ids)
            weight = with_width(storage.cells.index_select(0, cells), storage.width)
            wide, state = _as(weight, self._dtype), [m.index_select(0, ids) for m in moments]
            if self._rule.sparse_spec.counts_steps:  # they differ if some started afresh
                options = {**options, "step": storage.by_row(counts, ids, torch.float64)}
            formula(wide, _as(summed, self._dtype).contiguous(), *state, **options)
            if seed is not None and is_half(weight):
                draws = draws_at(self._counters(ids, seed).flatten())
                round_at_random(wide.view(-1), weight.dtype, [draws])
            scatter(storage.cells, cells, _as(wide, weight.dtype))
            for moment, changed in zip(moments, state, strict=True):
                scatter(moment, ids, changed)

    def _counters(self, ids: Tensor, seed: int) -> Tensor:
        """They go by a value's place in its whole table, so no sharding changes the draws."""
        start, width = (self.storage.by_row(values, ids) for values in self._places)
        rows: Tensor = (start + ids[:, None] * width + first_counter(seed)).int()
        return rows + torch.arange(self.storage.width, dtype=rows.dtype, device=ids.device)

    @cached_property
    def _places(self) -> tuple[list[int], list[int]]:
        """For each member, the counter that row 0 would start at, and the step to the next."""
        starts, widths = [], []
        for (table, (row, column), _), first in zip(
            self.members, self.storage.first_rows, strict=True
        ):
            widths.append(width := table.facts.shape[1])
            starts.append(first_counter(table.facts.parameter) + (row - first) * width + column)
        return starts, widths


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With many small tables, even the calls that change nothing add up."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
