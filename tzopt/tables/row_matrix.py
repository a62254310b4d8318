"""Rows that are updated together: their gradient, their state, and the update itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.algorithms import rows as formulas
from tzopt.algorithms.rounding import first_counter, round_at_random
from tzopt.catalog.optimizer import Settings
from tzopt.catalog.sparse import is_row_state
from tzopt.model.shards import is_half
from tzopt.resolve.rule import Rule
from tzopt.tables.row_gradient import AnyRowGradient, RowGradient, mean_over_ranks, sort_by_row
from tzopt.tables.table import Offset, Shard, Table

# How many values of each operand are updated at once. On a CPU they stay in the cache through a
# whole formula; elsewhere the limit only bounds the memory of the gathered rows.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**16, 2**25


def _in_words(rows: Tensor) -> Tensor:
    """The same bytes as 16-byte elements, if they divide so: a CPU scatters element by element."""
    size = rows.element_size()
    lengths = rows.data_ptr(), rows.storage_offset() * size, rows.shape[1] * size
    divides = rows.is_contiguous() and not any(length % 16 for length in lengths)
    return rows.view(torch.complex128) if divides else rows


class Member(NamedTuple):
    table: Table
    offset: Offset
    rows: int


class RowMatrix:
    """One or more shards of equal width that lie end to end, seen as one matrix."""

    def __init__(self, rule: Rule, weight: Tensor, members: list[Member]) -> None:
        self.weight, self.members = weight, members
        self.first_rows = [0, *accumulate(member.rows for member in members)][:-1]
        self.pending: list[AnyRowGradient] = []
        self._rule = rule
        self._first_counters: Tensor | None = None
        rows, dim = weight.shape
        self._dtype = torch.promote_types(weight.dtype, torch.float32)
        self._state = {
            key: weight.new_empty(rows, 1 if is_row_state(key) else dim, dtype=self._dtype)
            for key in rule.sparse_spec.state
        }

    @property
    def state(self) -> dict[str, Tensor]:
        """On the weight's device, even if a host has moved the model since the build."""
        self._state = {name: tensor.to(self.weight.device) for name, tensor in self._state.items()}
        return self._state

    def shards(self) -> Iterator[Shard]:
        for (table, offset, rows), first in zip(self.members, self.first_rows, strict=True):
            yield Shard(table, offset, {n: t[first : first + rows] for n, t in self.state.items()})

    def gradient(self) -> RowGradient | None:
        """All that is pending, summed."""
        if not self.pending:
            return None
        total, *others = (gradient.summed() for gradient in self.pending)
        if others:
            total = sort_by_row(*map(torch.cat, zip(total, *others, strict=True))).summed()
        self.pending = [total]
        return total

    def without(self, tables: Collection[Table], gradient: AnyRowGradient) -> RowGradient:
        ids, values = gradient.summed()
        stays = ids.new_tensor([m.table not in tables for m in self.members], dtype=torch.bool)
        kept = stays[self._member_of(ids)]
        return RowGradient(ids[kept], values[kept])

    def average_over(self, ranks: dist.ProcessGroup) -> None:
        nothing = self.weight.new_empty(0, self.weight.shape[1], dtype=self._dtype)
        own = self.gradient() or RowGradient(nothing.new_empty(0, dtype=torch.long), nothing)
        mean = mean_over_ranks(own, ranks)
        self.pending = [mean] if len(mean.ids) else []

    def update(self, options: Settings, steps: dict[Table, int], seed: int | None) -> None:
        gradient = self.pending[0] if len(self.pending) == 1 else self.gradient()
        if gradient is None:
            return
        self.pending = []
        formula, counts_steps = (
            getattr(formulas, str(self._rule.optimizer)),
            self._rule.sparse_spec.counts_steps,
        )
        targets = [self.weight, *self.state.values()]
        chunk = _CPU_CHUNK if self.weight.is_cpu else _ACCELERATOR_CHUNK
        words = [_in_words(target) if target.is_cpu else target for target in targets]
        for ids, summed in gradient.chunks(max(1, chunk // self.weight.shape[1])):
            values = summed.to(self._dtype).contiguous()
            weight, *state = (target.index_select(0, ids) for target in targets)
            wide = weight.to(self._dtype)
            count = {"step": self._step_of(ids, steps)} if counts_steps else {}
            formula(wide, values, *state, **count, **options)
            if seed is not None and is_half(weight):
                round_at_random(wide, weight.dtype, self._counters(ids, seed))
            for target, changed in zip(words, (wide.to(weight.dtype), *state), strict=True):
                # Not `index_copy_`, which leaves anything as small as a chunk to one thread.
                target.index_put_((ids,), changed.view(target.dtype))

    def _counters(self, ids: Tensor, seed: int) -> Tensor:
        """They go by a value's place in its whole table, so no sharding changes the draws."""
        if self._first_counters is None or self._first_counters.device != ids.device:
            starts = [
                first_counter(table.facts.parameter) + (row - first) * table.facts.shape[1] + column
                for (table, (row, column), _), first in zip(
                    self.members, self.first_rows, strict=True
                )
            ]
            widths = [member.table.facts.shape[1] for member in self.members]
            self._first_counters = ids.new_tensor([starts, widths])
        start, width = self._first_counters[:, self._member_of(ids)]
        rows: Tensor = (start + ids * width + first_counter(seed)).int()
        return rows[:, None] + torch.arange(
            self.weight.shape[1], dtype=rows.dtype, device=ids.device
        )

    def _step_of(self, ids: Tensor, steps: dict[Table, int]) -> formulas.Step:
        counts = [steps[member.table] for member in self.members]
        if min(counts) == max(counts):
            return counts[0]
        # Some of these tables started afresh at a resume.
        return ids.new_tensor(counts, dtype=torch.float64)[self._member_of(ids), None]

    def _member_of(self, ids: Tensor) -> Tensor:
        return torch.bucketize(ids, ids.new_tensor(self.first_rows), right=True) - 1
