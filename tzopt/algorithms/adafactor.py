"""Adafactor: second moments kept per row and per column instead of per weight."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tzopt.algorithms.parameterwise import (
    Chunks,
    Group,
    ParameterwiseOptimizer,
    State,
    Workspace,
    cast,
    norm_over_shards,
    sum_over_shards,
    widened,
    working_dtype,
    zeros_like,
)
from tzopt.model.shards import local


class Adafactor(ParameterwiseOptimizer):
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

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float | None = None,
        scale_parameter: bool,
        relative_step: bool,
        warmup_init: bool,
        beta1: float | None = None,
        clip_threshold: float,
        decay_rate: float,
        eps1: float,
        eps2: float,
        weight_decay: float,
        lr_scale: float = 1.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
            "beta1": beta1,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "eps1": eps1,
            "eps2": eps2,
            "weight_decay": weight_decay,
            "lr_scale": lr_scale,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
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

    def _report_next_rate(self, group: Group) -> None:
        if group["relative_step"]:
            # Counts differ where gradients were missing; the furthest speaks for the group.
            steps = (int(self.state.get(param, {}).get("step", 0)) for param in group["params"])
            group["lr"] = _rate(group, max(steps, default=0) + 1)

    def _moments(self, param: Tensor, group: Group) -> State:
        moments = {} if group["beta1"] is None else {"exp_avg": zeros_like(param)}
        if param.ndim >= 2:
            moments["exp_avg_sq_row"] = zeros_like(param, without=-1)
            moments["exp_avg_sq_col"] = zeros_like(param, without=-2)
        else:
            moments["exp_avg_sq"] = zeros_like(param)
        return moments

    def _update(
        self,
        param: Tensor,
        grad: Tensor,
        moments: State,
        step: int,
        group: Group,
        workspace: Workspace,
    ) -> None:
        # The update is grad * column_scale * row_scale, and is never stored. Clipping and
        # `scale_parameter` go into row_scale: one number a row instead of one a weight.
        grad = cast(grad, working_dtype(param))
        chunks = Chunks(grad, workspace)
        beta2, eps = 1 - step ** group["decay_rate"], group["eps1"]
        if param.ndim >= 2:
            column_scale, row_scale = _advance_factored(param, grad, chunks, moments, beta2, eps)
        else:
            column_scale, row_scale = _advance_elementwise(grad, chunks, moments, beta2, eps)

        lr, beta1 = _rate(group, step), group["beta1"]
        decay = lr * group["weight_decay"]
        if lr == 0:
            if beta1 is not None:
                moments["exp_avg"].mul_(beta1)
            return

        norms = [
            _row_norms(torch.mul(gradient, by_column, out=scratch))
            for scratch, gradient, by_column in chunks.of(grad, column_scale)
        ]
        # Norms stay tensors, because reading one back as a float would stall an accelerator.
        root_count = math.sqrt(param.numel())
        norm = norm_over_shards(_join(norms).mul_(row_scale), param)
        limit = chunks.constant(group["clip_threshold"] * root_count)
        row_scale.div_(norm.div_(limit).clamp_(min=1))

        with widened(local(param)) as wide:
            if group["scale_parameter"]:
                size = norm_over_shards(_row_norms(wide), param).div_(root_count)
                row_scale.mul_(size.clamp_(min=group["eps2"]))

            tensors = [wide, grad, column_scale, row_scale]
            if beta1 is not None:
                tensors.append(moments["exp_avg"])
            for scratch, weights, gradient, by_column, by_row, *momentum in chunks.of(*tensors):
                if not chunks.whole:  # Otherwise this product is still there from the norms.
                    torch.mul(gradient, by_column, out=scratch)
                if decay and group["scale_parameter"]:
                    weights.addcmul_(weights, size, value=-decay)
                elif decay:
                    weights.add_(weights, alpha=-decay)
                if beta1 is None:
                    weights.addcmul_(scratch, by_row, value=-lr)
                else:
                    momentum[0].mul_(beta1).addcmul_(scratch, by_row, value=lr * (1 - beta1))
                    weights.sub_(momentum[0])


def _rate(group: Group, step: int) -> float:
    """Return the rate of update number `step`, before `scale_parameter`."""
    if not group["relative_step"]:
        return float(group["lr"])
    ceiling = 1e-6 * step if group["warmup_init"] else 1e-2
    return float(group["lr_scale"]) * min(ceiling, 1 / math.sqrt(step))


def _advance_factored(
    param: Tensor, grad: Tensor, chunks: Chunks, moments: State, beta2: float, eps: float
) -> tuple[Tensor, Tensor]:
    """Fold `grad` into the row and column averages, and return column_scale and row_scale."""
    row_sums, column_sums = [], []
    for scratch, gradient in chunks.of(grad):
        squares = torch.mul(gradient, gradient, out=scratch)
        row_sums.append(squares.sum(-1))
        column_sums.append(_column_sums(squares))
    if grad.ndim == 2:  # Its chunks are runs of rows, so each has a part of every column.
        column_sums = [reduce(Tensor.add_, column_sums)]

    rows, columns = moments["exp_avg_sq_row"], moments["exp_avg_sq_col"]
    floor, width = chunks.constant(eps), chunks.constant(param.shape[-1])
    for average, sums, axis in (rows, row_sums, -1), (columns, column_sums, -2):
        total = sum_over_shards(_join(sums), param, axis=axis)
        average.lerp_(torch.add(floor, total, alpha=1 / param.shape[axis]), 1 - beta2)

    # Rows and columns have the same mean, and under FSDP each rank holds all the columns.
    mean = sum_over_shards(columns.sum(-1, keepdim=True), param, axis=-1).div_(width)
    # Roots come first: an idle row's eps divided by a large mean would underflow.
    row_scale = rows.rsqrt().div_(mean.rsqrt_())
    return columns.rsqrt().unsqueeze(-2), row_scale.unsqueeze(-1)


def _advance_elementwise(
    grad: Tensor, chunks: Chunks, moments: State, beta2: float, eps: float
) -> tuple[Tensor, Tensor]:
    """Fold `grad` into each weight's average, and return the scales of a matrix of one row."""
    average, squares = moments["exp_avg_sq"], torch.addcmul(chunks.constant(eps), grad, grad)
    average.mul_(chunks.constant(beta2)).add_(squares, alpha=1 - beta2)
    return torch.rsqrt(average, out=squares), grad.new_ones(())


def _column_sums(chunk: Tensor) -> Tensor:
    """Return `chunk.sum(-2)`. Each thread sums the rows that it wrote, which are in its cache."""
    threads = torch.get_num_threads() if chunk.is_cpu and chunk.ndim == 2 else 1
    if threads > 1 and len(chunk) % threads == 0:
        chunk = chunk.unflatten(0, (threads, -1)).sum(1)
    return chunk.sum(-2)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _row_norms(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return norms
