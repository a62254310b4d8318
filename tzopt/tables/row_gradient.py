"""The gradient of the rows that were looked up: summed by row, or sorted and ready to be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from tzopt.model.batches import upload, wide_dtype


class RowGradient(NamedTuple):
    """The gradient of some rows, each named once."""

    ids: Tensor
    values: Tensor

    @property
    def witnesses(self) -> list[Tensor]:
        return [self.values]

    def summed(self) -> RowGradient:
        return self

    def chunks(self, rows: int) -> Iterator[RowGradient]:
        if len(self.ids) <= rows:
            return iter([self])
        return map(RowGradient, self.ids.split(rows), self.values.split(rows))


class RowTerms(NamedTuple):
    """Row `ids[i]` gets `weights[j] * source[picks[j]]`, for j from `starts[i]` to the next."""

    ids: Tensor
    starts: Tensor
    source: Tensor
    picks: Tensor
    weights: Tensor | None

    @property
    def witnesses(self) -> list[Tensor]:
        return [self.source] if self.weights is None else [self.source, self.weights]

    def summed(self) -> RowGradient:
        return self._sum(self.ids, self.starts, slice(None))

    def chunks(self, rows: int) -> Iterator[RowGradient]:
        """Sums a chunk only when it is asked for, so that the whole never exists."""
        later = self.starts[rows::rows].tolist() if len(self.ids) > rows else []
        spans = pairwise([0, *later, len(self.picks)])
        parts = zip(self.ids.split(rows), self.starts.split(rows), spans, strict=True)
        for ids, starts, (first, last) in parts:
            yield self._sum(ids, starts - first, slice(first, last))

    def _sum(self, ids: Tensor, starts: Tensor, terms: slice) -> RowGradient:
        weights = None if self.weights is None else self.weights[terms]
        values = functional.embedding_bag(
            self.picks[terms], self.source, starts, mode="sum", per_sample_weights=weights
        )
        return RowGradient(ids, values)


AnyRowGradient = RowGradient | RowTerms


class SortedRows(NamedTuple):
    """Row `ids[i]` is at the places `order[j]` of a lookup, for j from `starts[i]` to the next."""

    ids: Tensor
    starts: Tensor
    order: Tensor

    def split(self, sizes: list[int], first_rows: Tensor) -> list[SortedRows]:
        """One for each run of so many rows, which it then numbers from 0. It waits once."""
        if len(sizes) == 1:
            return [self]
        first_ids = torch.searchsorted(self.ids, first_rows)
        first_places = functional.pad(self.starts, (0, 1), value=len(self.order))[first_ids]
        cuts = torch.stack([first_ids, first_places], dim=1).tolist()
        cuts.append([len(self.ids), len(self.order)])
        return [
            SortedRows(self.ids[i:j] - first_row, self.starts[i:j] - a, self.order[a:b])
            for first_row, ((i, a), (j, b)) in zip(
                accumulate(sizes, initial=0), pairwise(cuts), strict=False
            )
        ]

    def terms(
        self, source: Tensor, picks: Tensor | None = None, weights: Tensor | None = None
    ) -> RowTerms:
        """Place i adds `weights[i] * source[picks[i]]`, without that ever being materialised."""
        source = source.to(wide_dtype(source)).contiguous()
        return RowTerms(
            self.ids,
            self.starts,
            source,
            self.order if picks is None else picks.index_select(0, self.order),
            None if weights is None else weights.to(source).index_select(0, self.order),
        )


def sort_rows(ids: Tensor, rows: int) -> SortedRows:
    """All `ids` are below `rows`. It waits once, to learn how many are distinct."""
    if rows <= 2**31:
        ids = ids.int()  # which a radix sort takes in half the passes
    ids, order = ids.sort(stable=True)
    ids, counts = ids.unique_consecutive(return_counts=True)
    return SortedRows(ids.long(), counts.cumsum(0).sub_(counts), order)


def sum_by_row(ids: Tensor, values: Tensor, rows: int) -> RowGradient:
    return sort_rows(ids, rows).terms(values).summed()


def sum_each_by_row(gradients: Sequence[Tensor]) -> list[RowGradient]:
    """Sparse gradients of one width, device and dtype, with one sort and two waits for all."""
    ids, values = [g._indices() for g in gradients], [g._values() for g in gradients]
    if len(gradients) == 1:
        return [sum_by_row(ids[0][0], values[0], len(gradients[0]))]
    *starts, rows = accumulate((gradient.shape[0] for gradient in gradients), initial=0)
    first_rows, counts = upload([starts, [own.shape[0] for own in values]], values[0].device)
    joined = torch.cat(ids, dim=1)[0]
    joined += first_rows.repeat_interleave(counts, output_size=len(joined))
    summed = sum_by_row(joined, torch.cat(values), rows)
    ends = torch.searchsorted(summed.ids, first_rows[1:])
    own_ids = summed.ids - first_rows[torch.bucketize(summed.ids, first_rows[1:], right=True)]
    cuts = ends.tolist()
    return list(map(RowGradient, own_ids.tensor_split(cuts), summed.values.tensor_split(cuts)))


def mean_over_ranks(own: RowGradient, rows: int, ranks: dist.ProcessGroup) -> RowGradient:
    """It sends the rows that were looked up, and so costs by the batch rather than the table."""

    def gathered(mine: Tensor) -> list[Tensor]:
        everyones = [torch.empty_like(mine) for _ in range(ranks.size())]
        dist.all_gather(everyones, mine, ranks)
        return everyones

    counts = torch.cat(gathered(own.ids.new_full((1,), len(own.ids)))).tolist()
    if not any(counts):
        return own
    padding = max(counts) - len(own.ids)
    padded = functional.pad(own.ids, (0, padding)), functional.pad(own.values, (0, 0, 0, padding))
    ids, values = (
        torch.cat([part[:count] for part, count in zip(gathered(mine), counts, strict=True)])
        for mine in padded
    )
    return sum_by_row(ids, values.div_(ranks.size()), rows)
