"""AT_STEP for model-parallel shards, which have no `.grad`.

A hook swaps the kernel's output for a node of ours. That node gets the output's gradient, after
the all-to-all, and the kernel's own backward, which would update the rows, never runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tzopt.resolve.rule import Rule
from tzopt.tables.at_step import GradientScale, KernelAtStep
from tzopt.tables.kernel_rows import KernelRows, Lookup, learns_weights
from tzopt.tables.row_gradient import AnyRowGradient
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater
from tzopt.torch_internals import version_of

_Receiver = Callable[[Lookup, Tensor], Tensor | None]
"""Takes the gradient of a lookup's output, and returns that of its per-sample weights."""


class _Divert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Any, output: list[Tensor], receive: Any) -> Any:
        ctx.receive = receive
        return output.pop()  # in a list, so that autograd does not take it for a view of an input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor | None, None, None]:
        return None, ctx.receive(gradients[0]), None, None


def _divert(lookup: Lookup, output: Tensor, receive: _Receiver) -> Tensor:
    anchor = torch.empty(0, requires_grad=True)  # so that the result needs a gradient too
    weights = lookup.get("per_sample_weights")
    diverted: Tensor = _Divert.apply(anchor, weights, [output.detach()], partial(receive, lookup))
    return diverted


class CapturedKernel(KernelAtStep):
    """Model-parallel shards that are updated in `step()`.

    To notice `model.zero_grad()`, it gives each table a mark as its `.grad`. A mark is -0.0, which
    adds nothing to a host's norm, and keeps its sign when clipped or unscaled, but not when zeroed.
    """

    def __init__(self, rule: Rule, kernel: Kernel, gradient_scale: GradientScale) -> None:
        super().__init__(rule, kernel, gradient_scale)
        self._captured: list[tuple[RowMatrix, AnyRowGradient]] = []
        self._marks = torch.zeros(len(self.tables), dtype=torch.float32, device=self._rows.device)
        self._marks_version = 0
        self.scaler_proxy = torch.zeros((), device=self._rows.device, requires_grad=True)

    def _follow(self, lookup: Lookup, output: Tensor) -> Tensor:
        return _divert(lookup, output, self._receive)

    def _receive(self, lookup: Lookup, gradient: Tensor) -> Tensor | None:
        of_matrices, of_weights = self._rows.backward(lookup, gradient)
        if of_matrices:
            self._forget_zeroed()
            self._set_marks()
        for matrix, terms in of_matrices:
            # Keep the smaller form. A sequence's source is not ours, and may be written to again.
            is_smaller = self._rows.pooling != "NONE" and len(terms.source) < len(terms.ids)
            proxy = self.scaler_proxy
            kept = terms if is_smaller and proxy is None else terms.summed()
            self._captured.append((matrix, kept))
            if proxy is not None:
                # 1, or NaN after an overflow. A scaler's `unscale_` leaves its factor here.
                one = 1 + 0 * kept.summed().values.sum().float()
                proxy.grad = one if proxy.grad is None else proxy.grad * one
        return of_weights

    def _set_marks(self) -> None:
        self._marks.fill_(-0.0)  # each time, since a host's NaN norm may have spoilt them
        for table, mark in zip(self.tables, self._marks, strict=True):
            table.parameter.grad = mark  # TorchRec's parameter takes one of any shape
        self._marks_version = version_of(self._marks)

    def _forget_zeroed(self) -> None:
        if not self._captured:
            return
        overwritten = [False] * len(self.tables)
        # Off the CPU a look would wait, so there we look only if something has written to them.
        if self._marks.is_cpu or version_of(self._marks) != self._marks_version:
            overwritten = (self._marks.view(torch.int32) == 0).tolist()
        pairs = zip(self.tables, overwritten, strict=True)
        zeroed = [table for table, is_zero in pairs if is_zero or table.parameter.grad is None]
        if len(zeroed) == len(self.tables):
            self.zero_grad()
        elif zeroed:
            self._captured = [(matrix, matrix.without(g, zeroed)) for matrix, g in self._captured]

    def _take(self) -> Iterator[tuple[RowMatrix, AnyRowGradient]]:
        self._forget_zeroed()
        for matrix, gradient in self._captured:
            if self.scaler_proxy is not None and self.scaler_proxy.grad is not None:
                gradient = gradient.summed()
                gradient.values.mul_(self.scaler_proxy.grad)
            yield matrix, gradient

    def evict(self, table: Table, rows: Tensor) -> None:
        super().evict(table, rows)
        self._captured = [(m, m.without(gradient, [table], rows)) for m, gradient in self._captured]

    def zero_grad(self) -> None:
        self._captured = []
        for table in self.tables:
            table.parameter.grad = None
        if self.scaler_proxy is not None:
            self.scaler_proxy.grad = None


class FrozenKernel(Updater):
    """Model-parallel shards that never change. Per-sample weights still get their gradient."""

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        super().__init__(rule, kernel.tables)
        self._rows = KernelRows(rule, kernel)
        self._hook_lookups(kernel.module)

    @torch.compiler.disable
    def _after_lookup(self, module: Any, _: Any, lookup: Lookup, output: Tensor) -> Tensor:
        return _divert(lookup, output, self._receive) if output.requires_grad else output

    def _receive(self, lookup: Lookup, gradient: Tensor) -> Tensor | None:
        return self._rows.backward(lookup, gradient)[1] if learns_weights(lookup) else None
