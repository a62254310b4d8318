"""AT_STEP for model-parallel shards, which have no `.grad`.

A hook swaps the kernel's output for a node of ours. That node gets the output's gradient, after
the all-to-all, and the kernel's own backward, which would update the rows, never runs.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.resolve.rule import Rule
from tzopt.tables.at_step import AtStep, GradientScale, first_bags, kernel_matrices
from tzopt.tables.row_gradient import AnyRowGradient, RowTerms, sort_by_row
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Kernel
from tzopt.tables.updater import Hook, Updater
from tzopt.tables.zero_grad_watch import ZeroGradWatch

_Keep = Callable[[list[tuple[RowMatrix, RowTerms]]], None]


class _Divert(torch.autograd.Function):
    """Passes `output` on, and hands its gradient to `receive`, which returns that of `weights`."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        weights: Tensor | None,
        output: list[Tensor],
        receive: Callable[[Tensor], Tensor | None],
    ) -> Tensor:
        ctx.receive = receive
        return output.pop()  # in a list, so that autograd does not take it for a view of an input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor | None, None, None]:
        return None, ctx.receive(gradients[0]), None, None


class _Hits(NamedTuple):
    """A matrix's part of a lookup: row `ids[i]` gets `shares[i] * gradients[picks[i]]`."""

    ids: Tensor
    gradients: Tensor
    picks: Tensor | None
    shares: Tensor | None
    """From mean pooling."""
    where: slice
    """Among the lookup's indices."""


class _Capture:
    """Reads a kernel's lookups in terms of its matrices."""

    def __init__(self, module: Any, matrices: list[RowMatrix]) -> None:
        self._module, self._matrices = module, matrices
        self._anchor = torch.zeros((), requires_grad=True)
        self._pooling = module.pooling_mode.name
        # Features are ordered by their shards, so each matrix has one run of them.
        shard_of = list(module.feature_table_map)
        first_shards = [0, *accumulate(len(matrix.members) for matrix in matrices)]
        self._first_features = [bisect_left(shard_of, shard) for shard in first_shards]
        first_rows = [row for matrix in matrices for row in matrix.first_rows]
        self._first_rows = torch.tensor(
            [first_rows[shard] for shard in shard_of], device=matrices[0].weight.device
        )
        dims = [matrix.weight.shape[1] for matrix in matrices for _ in matrix.members]
        self._dims = [dims[shard] for shard in shard_of]

    def divert(
        self,
        lookup: dict[str, Any],
        output: Tensor,
        keep: _Keep | None,
    ) -> Tensor:
        if lookup.get("vbe_output") is not None:
            raise NotImplementedError(
                "AT_STEP and `frozen` cannot follow variable-batch lookups that TorchRec merges "
                "across kernels: put these tables in collections of their own"
            )
        receive = partial(self._receive, lookup, keep)
        weights = lookup.get("per_sample_weights")
        diverted: Tensor = _Divert.apply(self._anchor, weights, [output.detach()], receive)
        return diverted

    def _receive(
        self,
        lookup: dict[str, Any],
        keep: _Keep | None,
        gradient: Tensor,
    ) -> Tensor | None:
        weights = lookup.get("per_sample_weights")
        result = (
            torch.zeros_like(weights) if weights is not None and weights.requires_grad else None
        )
        if (keep is None and result is None) or not len(lookup["indices"]):
            return result
        found = []
        for index, matrix in enumerate(self._matrices):
            ids, gradients, picks, shares, where = self._hits(index, lookup, gradient)
            if result is not None:
                products = (gradients[picks] * matrix.weight[ids]).sum(dim=1)
                result[where] = products if shares is None else products * shares
            if weights is not None:
                shares = weights[where] if shares is None else shares * weights[where]
            if keep:
                found.append((matrix, sort_by_row(ids, gradients, picks, shares)))
        if keep:
            keep(found)
        return result

    def _hits(self, index: int, lookup: dict[str, Any], gradient: Tensor) -> _Hits:
        first, last = self._first_features[index : index + 2]
        bags = first_bags(self._module, lookup)[first : last + 1]
        offsets = lookup["offsets"].long()
        where = slice(None)
        if len(self._matrices) > 1:
            where = slice(*offsets[[bags[0], bags[-1]]].tolist())
        ids = lookup["indices"][where].long()
        spread = partial(torch.repeat_interleave, output_size=len(ids))
        if len(self._matrices[index].members) > 1:
            ids = ids + spread(self._first_rows[first:last], offsets[bags].diff())
        if self._pooling == "NONE":
            return _Hits(ids, gradient[where], None, None, where)

        lengths = offsets[bags[0] : bags[-1] + 1].diff()
        row_of_bag = torch.arange(len(lengths), device=ids.device)
        if by_rank := lookup.get("batch_size_per_feature_per_rank"):
            gradients = self._by_feature(gradient, by_rank, first, last)
        else:  # the output is batch-major, where the bags are feature-major
            dim, column = self._dims[first], sum(self._dims[:first])
            gradients = gradient[:, column : column + (last - first) * dim].reshape(-1, dim)
            row_of_bag = row_of_bag.view(-1, last - first).t().flatten()
        shares = spread(1 / lengths, lengths) if self._pooling == "MEAN" else None
        return _Hits(ids, gradients, spread(row_of_bag, lengths), shares, where)

    def _by_feature(
        self, gradient: Tensor, by_rank: list[list[int]], first: int, last: int
    ) -> Tensor:
        """A variable-batch output is flat, rank by rank and within a rank feature by feature."""
        ranks, count = range(len(by_rank[0])), len(self._dims)
        sizes = [by_rank[f][rank] * self._dims[f] for rank in ranks for f in range(count)]
        parts = gradient.flatten().split(sizes)
        ordered = [parts[rank * count + f] for f in range(first, last) for rank in ranks]
        return torch.cat(ordered).view(-1, self._dims[first])


class CapturedKernel(AtStep):
    """Model-parallel shards that are updated in `step()`."""

    def __init__(self, rule: Rule, kernel: Kernel, gradient_scale: GradientScale) -> None:
        super().__init__(rule, kernel.tables, kernel_matrices(rule, kernel), gradient_scale)
        self._capture = _Capture(kernel.module, self.matrices)
        self._captured: list[tuple[RowMatrix, AnyRowGradient]] = []
        self._watch = ZeroGradWatch(self.tables, self.matrices[0].weight.device)
        self.scaler_proxy = torch.zeros(
            (), device=self.matrices[0].weight.device, requires_grad=True
        )
        self._own(
            kernel.module, kernel.module.register_forward_hook(Hook(self._hook), with_kwargs=True)
        )

    @torch.compiler.disable
    def _hook(self, module: Any, _: Any, lookup: dict[str, Any], output: Tensor) -> Tensor:
        if output.requires_grad:
            output = self._capture.divert(lookup, output, self._keep)
            self._clip_gradient_of(output)
        return output

    def _keep(self, found: list[tuple[RowMatrix, RowTerms]]) -> None:
        self._forget_if_zeroed()
        self._watch.set()
        if (scaler_proxy := self.scaler_proxy) is None:
            self._captured += [(matrix, terms.to_keep()) for matrix, terms in found]
            return
        for matrix, terms in found:
            self._captured.append((matrix, gradient := terms.summed()))
            # 1, or NaN after an overflow. A scaler's `unscale_` leaves its factor here.
            one = 1 + 0 * gradient.values.sum().float()
            scaler_proxy.grad = one if scaler_proxy.grad is None else scaler_proxy.grad * one

    def _forget_if_zeroed(self) -> None:
        """`model.zero_grad()` knows nothing of us, but it takes our marks off the tables."""
        if not self._captured:
            return
        if len(zeroed := self._watch.zeroed()) == len(self.tables):
            self.zero_grad()
        elif zeroed:
            self._captured = [(matrix, matrix.without(zeroed, g)) for matrix, g in self._captured]

    def _take(self) -> Iterator[tuple[RowMatrix, AnyRowGradient]]:
        self._forget_if_zeroed()
        for matrix, gradient in self._captured:
            if self.scaler_proxy is not None and self.scaler_proxy.grad is not None:
                gradient = gradient.summed()
                gradient.values.mul_(self.scaler_proxy.grad)
            yield matrix, gradient

    def zero_grad(self) -> None:
        self._captured = []
        self._watch.clear()
        if self.scaler_proxy is not None:
            self.scaler_proxy.grad = None


class FrozenKernel(Updater):
    """Model-parallel shards that never change. Per-sample weights still get their gradient."""

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        super().__init__(rule, kernel.tables)
        self._capture = _Capture(kernel.module, kernel_matrices(rule, kernel))
        self._own(
            kernel.module, kernel.module.register_forward_hook(Hook(self._hook), with_kwargs=True)
        )

    @torch.compiler.disable
    def _hook(self, module: Any, _: Any, lookup: dict[str, Any], output: Tensor) -> Tensor:
        return self._capture.divert(lookup, output, None) if output.requires_grad else output
