"""Adafactor: second moments kept per row and per column instead of per weight."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup, zeros_like
from tzopt.algorithms.stack import Stack, row_norms, zeros_along
from tzopt.catalog.dense import RelativeStep


class Adafactor(FormulaOptimizer):
    """Adafactor, equal to `transformers.optimization.Adafactor`, which torch's own is not.

    Update t, counted from 1 for each parameter, moves weights w with gradient g by::

        b = 1 - t**decay_rate
        r = b * r + (1 - b) * (mean of g**2 in each row + eps1)
        c = b * c + (1 - b) * (mean of g**2 in each column + eps1)
        u = g / sqrt(outer(r, c) / mean(r))
        a = lr * max(eps2, rms(w)) if scale_parameter else lr
        m = beta1 * m + (1 - beta1) * a * u / max(1, rms(u) / clip_threshold)
        w = w - m - a * weight_decay * w

    Rows and columns are the last two axes; with fewer axes, each weight has its own average of
    g**2 + eps1. `beta1=None` computes as 0 does, but stores no m. A sharded parameter's means and
    rms are those of the whole tensor.

    With `relative_step`, lr is `lr_scale * min(1e-6 * t if warmup_init else 1e-2, 1 / sqrt(t))`.
    A group's "lr" is then never read: it reports the next update's rate, for loggers.

    One departure from transformers: a rate of 0 holds the weights still, even while m is not 0.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018,
    arXiv:1804.04235.

    >>> w = torch.nn.Parameter(torch.ones(1, 2))
    >>> optimizer = Adafactor(
    ...     [w], scale_parameter=True, relative_step=True, warmup_init=False,
    ...     clip_threshold=1, decay_rate=-0.8, eps1=1e-30, eps2=1e-3, weight_decay=0,
    ... )
    >>> w.grad = torch.tensor([[3.0, -4.0]])
    >>> optimizer.step()
    >>> w.data, optimizer.param_groups[0]["lr"]
    (tensor([[0.9900, 1.0100]]), 0.01)
    """

    option_names = (
        *("lr", "scale_parameter", "relative_step", "warmup_init", "beta1", "clip_threshold"),
        *("decay_rate", "eps1", "eps2", "weight_decay", "lr_scale"),
    )
    is_elementwise = takes_complex = False

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, **{"lr": None, "beta1": None, "lr_scale": 1.0} | options)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group, which needs either an `lr` or `relative_step`."""
        settings = self.defaults | param_group
        if not settings["relative_step"]:
            if settings["lr"] is None:
                raise ValueError("Adafactor has no rate: give lr, or set relative_step")
            if settings["warmup_init"]:
                raise ValueError("warmup_init needs relative_step: set it, or warm lr up instead")
        super().add_param_group(param_group)
        self._report_next_rate(self.param_groups[-1])

    def _update_all(self) -> None:
        super()._update_all()
        for group in self.param_groups:
            self._report_next_rate(group)

    def _report_next_rate(self, group: ParamGroup) -> None:
        if group["relative_step"]:
            # Counts differ where gradients were missing; the furthest speaks for the group.
            steps = (int(self.state.get(param, {}).get("step", 0)) for param in group["params"])
            group["lr"] = _rate(group, max(steps, default=0) + 1)

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        moments = {} if group["beta1"] is None else {"exp_avg": zeros_like(param)}
        if param.ndim >= 2:
            *outer, rows, columns = range(param.ndim)
            moments["exp_avg_sq_row"] = zeros_along(param, [*outer, rows])
            moments["exp_avg_sq_col"] = zeros_along(param, [*outer, columns])
        else:
            moments["exp_avg_sq"] = zeros_like(param)
        return moments

    def _scalars(self, step: int, group: ParamGroup) -> Scalars:
        k = super()._scalars(step, group | {"lr": _rate(group, step)})
        k.beta2 = 1 - step**k.decay_rate
        k.moves = 1.0 if k.lr else 0.0  # a rate of 0 holds back the momentum too
        return k

    @staticmethod
    def formula(stack: Stack, w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        # The update is g * column_scale * row_scale, and is never stored. Clipping and
        # `scale_parameter` go into row_scale: one number a row instead of one a weight.
        advance = _advance_factored if len(stack.shape) >= 2 else _advance_elementwise
        column_scale, row_scale = advance(stack, g, state, k)
        momentum = [] if k.beta1 is None else [state["exp_avg"]]
        if not is_on(k.lr):
            if k.beta1 is not None:
                state["exp_avg"].mul_(k.beta1)
            return

        root_count = math.sqrt(math.prod(stack.shape))
        of_blocks = []
        for gradient, by_column in stack.blocks(g, column_scale):
            scaled = stack.product(gradient, by_column)
            of_blocks.append(row_norms(scaled))
        rms = stack.norms(stack.joined(of_blocks) * row_scale) / root_count
        size = torch.ones_like(rms)
        if k.scale_parameter:
            size = (stack.norms(w) / root_count).clamp_(min=k.eps2)
        row_scale = row_scale * (size / (rms / k.clip_threshold).clamp_(min=1))

        blocks = stack.blocks(w, g, column_scale, row_scale, *momentum)
        for weights, gradient, by_column, by_row, *m in blocks:
            if len(of_blocks) > 1:  # a lone block's product is still there
                scaled = stack.product(gradient, by_column)
            if is_on(k.weight_decay):
                weights.addcmul_(weights, size, value=-k.lr * k.weight_decay)
            if k.beta1 is None:
                weights.addcmul_(scaled, by_row, value=-k.lr)
            else:
                m[0].mul_(k.beta1).addcmul_(scaled, by_row, value=k.lr * (1 - k.beta1))
                weights.add_(m[0], alpha=-k.moves)


def _rate(group: ParamGroup, step: int) -> float:
    """Return the rate of update number `step`, before `scale_parameter`."""
    if not group["relative_step"]:
        return float(group["lr"])
    return RelativeStep().rate(step - 1, 0, group["warmup_init"]) * float(group["lr_scale"])


def _advance_factored(stack: Stack, g: Tensor, state: State, k: Scalars) -> tuple[Tensor, Tensor]:
    """Fold `g` into the row and column averages, and return column_scale and row_scale."""
    row_sums, column_sums = [], []
    for (gradient,) in stack.blocks(g):
        squares = stack.product(gradient, gradient)
        row_sums.append(squares.sum(-1))
        column_sums.append(squares.sum(-2))
    if len(stack.shape) == 2:  # its blocks are runs of rows, so each has a part of every column
        column_sums = [reduce(Tensor.add_, column_sums)]

    rows, columns = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
    for average, sums, axis in (rows, row_sums, -1), (columns, column_sums, -2):
        total = stack.over_shards(stack.joined(sums), axis)
        average.lerp_(total.div_(stack.shape[axis]).add_(k.eps1), 1 - k.beta2)

    # Rows and columns have the same mean, and under FSDP each rank holds all the columns.
    mean = stack.over_shards(columns.sum(-1, keepdim=True), -1).div_(stack.shape[-1])
    # Roots come first: an idle row's eps divided by a large mean would underflow.
    row_scale = rows.rsqrt().div_(mean.rsqrt_())
    return columns.rsqrt().unsqueeze(-2), row_scale.unsqueeze(-1)


def _advance_elementwise(_: Stack, g: Tensor, state: State, k: Scalars) -> tuple[Tensor, Tensor]:
    """Fold `g` into each weight's average, and return the scales of a matrix of one row."""
    average = state["exp_avg_sq"].mul_(k.beta2).add_((g * g).add_(k.eps1), alpha=1 - k.beta2)
    return average.rsqrt(), g.new_ones(len(g), 1)
