"""A kernel's shards as one matrix for each width, and its lookups in terms of those matrices."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import upload
from tzopt.resolve.rule import Rule
from tzopt.tables.row_matrix import Member, RowMatrix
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

    def by_index(self, of_bags: Tensor) -> Tensor:
        return of_bags.index_select(0, self.bag_of_index)


class KernelRows:
    """It numbers the rows of all its matrices end to end. Nothing here waits for the device."""

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        # As the fused kernel's, our writes go unseen by autograd: a pipeline may look up ahead.
        weights = [weight.data for weight in kernel.module.split_embedding_weights()]
        alike = defaultdict(list)
        for shard, weight in enumerate(weights):
            # A kernel may have a buffer on the host too.
            alike[weight.shape[1], weight.untyped_storage().data_ptr()].append(shard)
        members = list(map(Member, kernel.tables, kernel.offsets, weights))
        self.matrices = [RowMatrix(rule, [members[s] for s in own]) for own in alike.values()]
        self.device = weights[0].device

        shards = [shard for own in alike.values() for shard in own]
        first_rows = accumulate((len(weights[shard]) for shard in shards), initial=0)
        first_row_of = dict(zip(shards, first_rows, strict=False))
        shard_of = [s for s, count in enumerate(kernel.feature_counts) for _ in range(count)]
        self._first_rows = upload([first_row_of[shard] for shard in shard_of], self.device)
        self.widths = [weights[shard].shape[1] for shard in shard_of]
        """Of each feature."""
        self.features = [
            [feature for feature, shard in enumerate(shard_of) if shard in own]
            for own in map(set, alike.values())
        ]
        """Of each matrix."""
        self.sizes = [matrix.storage.rows for matrix in self.matrices]

    def bags(self, lookup: Lookup) -> Bags:
        lengths, features = lookup["offsets"].long().diff(), len(self.widths)
        if by_rank := lookup.get("batch_size_per_feature_per_rank"):
            counts = upload([sum(sizes) for sizes in by_rank], self.device)
        else:
            counts = lengths.new_full((features,), len(lengths) // features)
        return Bags(
            counts,
            lengths,
            torch.repeat_interleave(counts, output_size=len(lengths)),
            torch.repeat_interleave(lengths, output_size=len(lookup["indices"])),
        )

    def rows(self, lookup: Lookup, bags: Bags) -> Tensor:
        """The row that each index names."""
        first_rows = self._first_rows.index_select(0, bags.feature_of_bag)
        return bags.by_index(first_rows).add_(lookup["indices"])
