"""Rows that are updated together: their gradient, their state, and the update itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator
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
    """A shard, whose rows in the matrix are those from `start` to `stop`."""

    table: Table
    offset: Offset
    start: int
    stop: int

    @property
    def shift(self) -> int:
        """A row's number in the matrix, less that in the whole table."""
        return self.start - self.offset[0]

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.stop)


class RowMatrix:
    """One or more shards of equal width, seen as one matrix."""

    def __init__(self, rule: Rule, shards: list[tuple[Table, Offset, Tensor]]) -> None:
        tables, offsets, weights = zip(*shards, strict=True)
        self.storage = storage = RowStorage(weights)
        self.members = list(map(Member, tables, offsets, storage.bounds, storage.bounds[1:]))
        self.pending: list[AnyRowGradient] = []
        self._rule, self._state = rule, {}
        for key in rule.sparse_spec.state:
            shape = storage.rows, 1 if is_row_state(key) else storage.width
            start = rule.sparse_spec.start_of(key, rule.settings)
            self._state[key] = storage.cells.new_full(shape, start, dtype=self._dtype)
        # Random draws go by a value's place in its whole table, so that no sharding changes them.
        self._table_widths = [table.facts.shape[1] for table in tables]
        self._first_counters = [
            first_counter(member.table.facts.parameter) - member.shift * width + member.offset[1]
            for member, width in zip(self.members, self._table_widths, strict=True)
        ]

    @property
    def _dtype(self) -> torch.dtype:
        return wide_dtype(self.storage.cells)

    @property
    def state(self) -> dict[str, Tensor]:
        """It follows the weight, if the model has been moved or cast since the build."""
        form = self.storage.cells.device, self._dtype
        if any((tensor.device, tensor.dtype) != form for tensor in self._state.values()):
            self._state = {name: tensor.to(*form) for name, tensor in self._state.items()}
        return self._state

    def shards(self) -> Iterator[Shard]:
        state = self.state
        for table, offset, start, stop in self.members:
            yield Shard(table, offset, {name: t[start:stop] for name, t in state.items()})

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
        for member in self.members:
            inside = member.holds(gradient.ids)
            rows, values = gradient.ids[inside] - member.shift, gradient.values[inside]
            yield member, (rows.cpu(), member.offset[1], values.cpu())

    def add_waiting(self, table: Table, saved: WaitingRows, factor: float) -> None:
        """The part of it that falls into our members, however the table was sharded then."""
        rows, first_column, values = saved
        width, device = self.storage.width, self.storage.cells.device
        for member in self.members:
            column = first_column - member.offset[1]
            if member.table is table and -values.shape[1] < column < width:
                ids = rows + member.shift
                inside = member.holds(ids)
                part = values.new_zeros(int(inside.sum()), width, dtype=self._dtype)
                copy_piece(values[inside], (0, column), part)
                self.add(RowGradient(ids[inside].to(device), part.to(device)), factor)

    def without(
        self, gradient: AnyRowGradient, tables: Collection[Table], rows: Tensor | None = None
    ) -> RowGradient:
        """Without these tables, or only without these rows of their shards."""
        ids, values = gradient.summed()
        kept = torch.ones_like(ids, dtype=torch.bool)
        for member in self.members:
            if member.table in tables:
                gone = member.holds(ids) if rows is None else torch.isin(ids - member.start, rows)
                kept &= ~gone
        return RowGradient(ids[kept], values[kept])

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
            formula(wide, _as(summed, wide.dtype).contiguous(), *state, **options)
            if seed is not None and is_half(weight):
                draws = draws_at(self._counters(ids, seed).flatten())
                round_at_random(wide.view(-1), weight.dtype, [draws])
            scatter(storage.cells, cells, _as(wide, weight.dtype))
            for moment, changed in zip(moments, state, strict=True):
                scatter(moment, ids, changed)

    def _counters(self, ids: Tensor, seed: int) -> Tensor:
        start = self.storage.by_row(self._first_counters, ids)
        width = self.storage.by_row(self._table_widths, ids)
        rows: Tensor = (start + ids[:, None] * width + first_counter(seed)).int()
        return rows + torch.arange(self.storage.width, dtype=rows.dtype, device=ids.device)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With many small tables, even the calls that change nothing add up."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
