"""A kernel's shards as one matrix for each width, and its lookups in terms of those matrices."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import upload
from tzopt.resolve.rule import Rule
from tzopt.tables.row_gradient import RowTerms, sort_rows
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Kernel

Lookup = dict[str, Any]
"""The arguments of a call to a kernel."""


class Bags(NamedTuple):
    """A lookup's bags, which come feature by feature."""

    counts: Tensor
    """How many each feature has."""
    lengths: Tensor
    feature_of_bag: Tensor
    bag_of_index: Tensor
    row_of_index: Tensor


class KernelRows:
    """It numbers the rows of all its matrices end to end."""

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        # Autograd must not see our writes, as it does not the kernel's: a pipeline looks up ahead.
        weights = [weight.data for weight in kernel.module.split_embedding_weights()]
        self.device, self.pooling = weights[0].device, kernel.module.pooling_mode.name
        alike = defaultdict(list)
        for shard, weight in enumerate(weights):
            # A kernel may have a buffer on the host too.
            alike[weight.shape[1], weight.untyped_storage().data_ptr()].append(shard)
        self.matrices = [
            RowMatrix(rule, [(kernel.tables[s], kernel.offsets[s], weights[s]) for s in shards])
            for shards in alike.values()
        ]
        self.sizes = [matrix.storage.rows for matrix in self.matrices]
        self._first_row_of_matrix = upload([*accumulate(self.sizes[:-1], initial=0)], self.device)

        shard_of = [s for s, count in enumerate(kernel.feature_counts) for _ in range(count)]
        in_order = [*chain(*alike.values())]
        first_rows = accumulate((len(weights[shard]) for shard in in_order), initial=0)
        first_row_of = dict(zip(in_order, first_rows, strict=False))
        self._first_row_of_feature = upload([first_row_of[s] for s in shard_of], self.device)
        self._width_of_feature = [weights[shard].shape[1] for shard in shard_of]
        self._features_of_matrix = [
            [feature for feature, shard in enumerate(shard_of) if shard in shards]
            for shards in map(set, alike.values())
        ]
        self._feature_order = upload([*chain(*self._features_of_matrix)], self.device)

    def bags(self, lookup: Lookup) -> Bags:
        """It does not wait for the device."""
        lengths, features = lookup["offsets"].long().diff(), len(self._width_of_feature)
        if by_rank := lookup.get("batch_size_per_feature_per_rank"):
            counts = upload([sum(sizes) for sizes in by_rank], self.device)
        else:
            counts = lengths.new_full((features,), len(lengths) // features)
        feature_of_bag = torch.repeat_interleave(counts, output_size=len(lengths))
        bag_of_index = torch.repeat_interleave(lengths, output_size=len(lookup["indices"]))
        first_rows = self._first_row_of_feature.index_select(0, feature_of_bag)
        rows = first_rows.index_select(0, bag_of_index).add_(lookup["indices"])
        return Bags(counts, lengths, feature_of_bag, bag_of_index, rows)

    def backward(
        self, lookup: Lookup, gradient: Tensor
    ) -> tuple[list[tuple[RowMatrix, RowTerms]], Tensor | None]:
        """From the output's gradient, those of the matrices and of the per-sample weights."""
        weights: Any = lookup.get("per_sample_weights")
        of_weights = torch.zeros_like(weights) if learns_weights(lookup) else None
        if not len(lookup["indices"]):
            return [], of_weights
        bags, factors = self.bags(lookup), weights
        if self.pooling == "MEAN":
            shares = (1 / bags.lengths).index_select(0, bags.bag_of_index)
            factors = shares if weights is None else shares * weights
        rows, picks = bags.row_of_index, self._picks(bags)
        parts = sort_rows(rows, sum(self.sizes)).split(self.sizes, self._first_row_of_matrix)
        sources = self._sources(lookup, gradient)
        of_matrices, first_row, first_pick = [], 0, 0
        for matrix, part, source in zip(self.matrices, parts, sources, strict=True):
            terms = part.terms(source, picks, factors)
            if picks is not None:
                terms.picks.sub_(first_pick)
            if of_weights is not None:
                looked_up = matrix.storage.read(rows[part.order] - first_row)
                of_weights[part.order] = (source[terms.picks] * looked_up).sum(dim=1).to(of_weights)
            if len(part.ids):
                of_matrices.append((matrix, terms))
            first_row, first_pick = first_row + matrix.storage.rows, first_pick + len(source)
        if of_weights is not None and self.pooling == "MEAN":
            of_weights.mul_(shares)
        return of_matrices, of_weights

    def _sources(self, lookup: Lookup, gradient: Tensor) -> list[Tensor]:
        """For each matrix, a copy of the gradients of its bags, feature by feature.

        Sequences have no bags, and one width: theirs is the gradient itself, a row for each index.
        """
        widths, features = self._width_of_feature, self._features_of_matrix
        if self.pooling == "NONE":
            return [gradient] * len(features)
        if not (by_rank := lookup.get("batch_size_per_feature_per_rank")):
            columns = gradient.split(widths, dim=1)
            return [torch.cat([columns[feature] for feature in own]) for own in features]
        # A variable-batch output is flat, rank by rank and within a rank feature by feature.
        ranks, count = range(len(by_rank[0])), len(widths)
        sizes = [by_rank[f][rank] * widths[f] for rank in ranks for f in range(count)]
        parts = gradient.flatten().split(sizes)
        return [
            torch.cat([parts[r * count + f] for f in own for r in ranks]).view(-1, widths[own[0]])
            for own in features
        ]

    def _picks(self, bags: Bags) -> Tensor | None:
        """Where each index's bag is among the rows of all sources, end to end."""
        if self.pooling == "NONE":
            return None
        if len(self.matrices) == 1:
            return bags.bag_of_index
        order, ends = self._feature_order, bags.counts.cumsum(0)
        shifts = torch.empty_like(ends).index_copy_(0, order, bags.counts[order].cumsum(0)) - ends
        shift_of_bag = shifts.index_select(0, bags.feature_of_bag)
        return shift_of_bag.index_select(0, bags.bag_of_index).add_(bags.bag_of_index)


def learns_weights(lookup: Lookup) -> bool:
    """Whether it has per-sample weights that need a gradient."""
    weights = lookup.get("per_sample_weights")
    return weights is not None and weights.requires_grad
