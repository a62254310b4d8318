"""The gradient of the rows that were looked up: summed by row, or sorted and ready to be."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


class RowGradient(NamedTuple):
    """The gradient of some rows, each named once."""

    ids: Tensor
    values: Tensor

    def summed(self) -> RowGradient:
        return self

    def chunks(self, rows: int) -> Iterator[RowGradient]:
        return map(RowGradient, self.ids.split(rows), self.values.split(rows))


class RowTerms(NamedTuple):
    """Row `ids[i]` gets `weights[j] * source[picks[j]]`, for j from `starts[i]` to the next."""

    ids: Tensor
    starts: Tensor
    source: Tensor
    picks: Tensor
    weights: Tensor | None

    def summed(self) -> RowGradient:
        return self._sum(self.ids, self.starts, slice(None))

    def chunks(self, rows: int) -> Iterator[RowGradient]:
        """Sums a chunk only when it is asked for, so that the whole never exists."""
        spans = pairwise([*self.starts[::rows].tolist(), len(self.picks)])
        parts = zip(self.ids.split(rows), self.starts.split(rows), spans, strict=True)
        for ids, starts, (first, last) in parts:
            yield self._sum(ids, starts - first, slice(first, last))

    def to_keep(self) -> AnyRowGradient:
        """The smaller form, in memory of its own: whoever made `source` may write to it again."""
        if len(self.source) < len(self.ids):
            return self._replace(source=self.source.clone())
        return self.summed()

    def _sum(self, ids: Tensor, starts: Tensor, terms: slice) -> RowGradient:
        weights = None if self.weights is None else self.weights[terms]
        values = functional.embedding_bag(
            self.picks[terms], self.source, starts, mode="sum", per_sample_weights=weights
        )
        return RowGradient(ids, values)


AnyRowGradient = RowGradient | RowTerms


def mean_over_ranks(own: RowGradient, ranks: dist.ProcessGroup) -> RowGradient:
    """It sends the rows that were looked up, and so costs by the batch rather than the table."""

    def gathered(mine: Tensor) -> list[Tensor]:
        everyones = [torch.empty_like(mine) for _ in range(ranks.size())]
        dist.all_gather(everyones, mine, ranks)
        return everyones

    counts = torch.cat(gathered(own.ids.new_tensor([len(own.ids)]))).tolist()
    if not any(counts):
        return own
    padding = max(counts) - len(own.ids)
    padded = functional.pad(own.ids, (0, padding)), functional.pad(own.values, (0, 0, 0, padding))
    ids, values = (
        torch.cat([part[:count] for part, count in zip(gathered(mine), counts, strict=True)])
        for mine in padded
    )
    return sort_by_row(ids, values.div_(ranks.size())).summed()


def sort_by_row(
    ids: Tensor, source: Tensor, picks: Tensor | None = None, weights: Tensor | None = None
) -> RowTerms:
    """Row `ids[i]` gets `weights[i] * source[picks[i]]`, without that ever being materialised."""
    source = source.to(torch.promote_types(source.dtype, torch.float32)).contiguous()
    if ids.is_cpu and len(ids) and int(ids.max()) < 2**31:
        ids = ids.int()  # which a radix sort takes in half the passes
    ids, order = ids.sort(stable=True)
    ids, counts = ids.unique_consecutive(return_counts=True)
    return RowTerms(
        ids.long(),
        counts.cumsum(0).sub_(counts),
        source,
        order if picks is None else picks.index_select(0, order),
        None if weights is None else weights.to(source).index_select(0, order),
    )
