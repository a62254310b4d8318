"""AT_STEP for model-parallel shards, which have no `.grad`.

A hook swaps the kernel's output for a node of ours. That node gets the output's gradient, after
the all-to-all, and the kernel's own backward, which would update the rows, never runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from tzopt.model.batches import upload
from tzopt.model.hooks import Hook
from tzopt.resolve.rule import Rule
from tzopt.tables.at_step import GradientScale, KernelAtStep
from tzopt.tables.kernel_rows import Bags, KernelRows, Lookup
from tzopt.tables.row_gradient import AnyRowGradient, RowTerms, sort_rows
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater, refuse_merged_lookups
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


class _Capture:
    """Turns the gradient of a kernel's output into those of its matrices, with one sort for all."""

    def __init__(self, module: Any, rows: KernelRows) -> None:
        self._rows, self._pooling = rows, module.pooling_mode.name
        self._anchor = torch.zeros((), requires_grad=True)
        self._bounds = upload([*accumulate(rows.sizes[:-1], initial=0)], rows.device)
        self._features_by_matrix = upload([*chain(*rows.features)], rows.device)

    def divert(self, lookup: Lookup, output: Tensor, keep: _Keep | None) -> Tensor:
        receive = partial(self._receive, lookup, keep)
        weights = lookup.get("per_sample_weights")
        diverted: Tensor = _Divert.apply(self._anchor, weights, [output.detach()], receive)
        return diverted

    def _receive(self, lookup: Lookup, keep: _Keep | None, gradient: Tensor) -> Tensor | None:
        weights, result = lookup.get("per_sample_weights"), None
        if weights is not None and weights.requires_grad:
            result = torch.zeros_like(weights)
        if (keep is None and result is None) or not len(lookup["indices"]):
            return result
        bags, sizes = self._rows.bags(lookup), self._rows.sizes
        rows, picks = self._rows.rows(lookup, bags), self._picks(bags)
        shares = bags.by_index(1 / bags.lengths) if self._pooling == "MEAN" else None
        factors = shares if weights is None else weights if shares is None else shares * weights
        parts = sort_rows(rows, sum(sizes)).split(sizes, self._bounds)
        found, first_row, first_pick = [], 0, 0
        sources = self._sources(lookup, gradient)
        for matrix, part, source in zip(self._rows.matrices, parts, sources, strict=True):
            terms = part.terms(source, picks, factors)
            if picks is not None:
                terms.picks.sub_(first_pick)
            if result is not None:
                looked_up = matrix.storage.read(rows[part.order] - first_row)
                result[part.order] = (source[terms.picks] * looked_up).sum(dim=1).to(result.dtype)
            if len(part.ids):
                found.append((matrix, terms))
            first_row, first_pick = first_row + matrix.storage.rows, first_pick + len(source)
        if keep:
            keep(found)
        return result if result is None or shares is None else result.mul_(shares)

    def _sources(self, lookup: Lookup, gradient: Tensor) -> list[Tensor]:
        """For each matrix, a copy of the gradients of its bags, feature by feature.

        Sequences have no bags, and one width: theirs is the gradient itself, a row for each index.
        """
        widths, features = self._rows.widths, self._rows.features
        if self._pooling == "NONE":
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
        if self._pooling == "NONE":
            return None
        if len(self._rows.matrices) == 1:
            return bags.bag_of_index
        order, ends = self._features_by_matrix, bags.counts.cumsum(0)
        shifts = torch.empty_like(ends).index_copy_(0, order, bags.counts[order].cumsum(0)) - ends
        return bags.by_index(shifts.index_select(0, bags.feature_of_bag)).add_(bags.bag_of_index)


class CapturedKernel(KernelAtStep):
    """Model-parallel shards that are updated in `step()`."""

    def __init__(self, rule: Rule, kernel: Kernel, gradient_scale: GradientScale) -> None:
        super().__init__(rule, kernel, gradient_scale)
        self._capture = _Capture(kernel.module, self._rows)
        self._captured: list[tuple[RowMatrix, AnyRowGradient]] = []
        self._watch = ZeroGradWatch(self.tables, self._rows.device)
        self._is_pooled = kernel.module.pooling_mode.name != "NONE"
        self.scaler_proxy = torch.zeros((), device=self._rows.device, requires_grad=True)

    def _follow(self, lookup: Lookup, output: Tensor) -> Tensor:
        return self._capture.divert(lookup, output, self._keep)

    def _keep(self, found: list[tuple[RowMatrix, RowTerms]]) -> None:
        self._forget_if_zeroed()
        self._watch.set()
        if (scaler_proxy := self.scaler_proxy) is None:
            for matrix, terms in found:
                # The smaller form. A sequence's source is not ours, and may be written to again.
                is_smaller = self._is_pooled and len(terms.source) < len(terms.ids)
                self._captured.append((matrix, terms if is_smaller else terms.summed()))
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

    def evict(self, table: Table, rows: Tensor) -> None:
        super().evict(table, rows)
        self._captured = [(m, m.without_rows(table, rows, g)) for m, g in self._captured]

    def zero_grad(self) -> None:
        self._captured = []
        self._watch.clear()
        if self.scaler_proxy is not None:
            self.scaler_proxy.grad = None


class FrozenKernel(Updater):
    """Model-parallel shards that never change. Per-sample weights still get their gradient."""

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        super().__init__(rule, kernel.tables)
        self._capture = _Capture(kernel.module, KernelRows(rule, kernel))
        self._keep_hook(kernel.module, refuse_merged_lookups(kernel.module))
        self._keep_hook(
            kernel.module, kernel.module.register_forward_hook(Hook(self._hook), with_kwargs=True)
        )

    @torch.compiler.disable
    def _hook(self, module: Any, _: Any, lookup: Lookup, output: Tensor) -> Tensor:
        return self._capture.divert(lookup, output, None) if output.requires_grad else output
