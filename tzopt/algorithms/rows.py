"""Updates of the rows that a batch looked up, by FBGEMM's formulas, in torch on any device.

Each function gets the gathered rows `w`, their summed gradient `g` and their state, all contiguous
and of one dtype, and changes `w` and the state in place; it may use `g` as scratch. Its keyword
arguments are its group's options, and `step`, which counts from 1, where it has a count. One that
serves two optimizers tells them apart by the state's shape: one column holds a mean over the row.

On a CPU, Adagrad and Adam call torch's fused kernels, which compute the same in one pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tzopt.algorithms import ftrl as dense_ftrl
from tzopt.algorithms.stack import row_norms, trust_ratio

Step = int | Tensor


def sgd(w: Tensor, g: Tensor, *, lr: float) -> None:
    w.add_(g, alpha=-lr)


def adagrad(w: Tensor, g: Tensor, total: Tensor, *, lr: float, eps: float) -> None:
    if w.is_cpu:
        torch._fused_adagrad_(
            [w], [g], [total], [w.new_ones(())],
            lr=lr, lr_decay=0.0, eps=_at_least_tiny(eps, w), weight_decay=0.0, maximize=False,
        )  # fmt: skip
        return
    total.addcmul_(g, g)
    w.addcdiv_(g, _root(total, eps), value=-lr)


def rowwise_adagrad(
    w: Tensor,
    g: Tensor,
    total: Tensor,
    *,
    lr: float,
    eps: float,
    weight_decay: float,
    weight_decay_mode: str,
) -> None:
    if weight_decay_mode == "L2":
        g.add_(w, alpha=weight_decay)
    elif weight_decay_mode == "DECOUPLE":
        w.mul_(1 - lr * weight_decay)
    total.add_(_mean_square(g))
    w.addcdiv_(g, _root(total, eps), value=-lr)


def adam(
    w: Tensor,
    g: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    lr: float,
    weight_decay: float,
    step: Step,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    if w.is_cpu and square.shape == g.shape and isinstance(step, int):
        torch._fused_adamw_(
            [w], [g], [mean], [square], [], [torch.scalar_tensor(step, dtype=torch.float32)],
            lr=lr, beta1=beta1, beta2=beta2, eps=_at_least_tiny(eps, w), weight_decay=weight_decay,
            amsgrad=False, maximize=False,
        )  # fmt: skip
        return
    denominator = _advance_moments(g, mean, square, step, beta1, beta2, eps)
    if weight_decay:
        w.mul_(1 - lr * weight_decay)
    w.addcdiv_(mean, denominator, value=-lr)


def lamb(
    w: Tensor,
    g: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    lr: float,
    weight_decay: float,
    step: Step,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    direction = mean / _advance_moments(g, mean, square, step, beta1, beta2, eps)
    direction.add_(w, alpha=weight_decay)
    w.addcmul_(direction, trust_ratio(row_norms(w), row_norms(direction)), value=-lr)


partial_rowwise_adam = adam
partial_rowwise_lamb = lamb


def lars_sgd(
    w: Tensor,
    g: Tensor,
    velocity: Tensor,
    *,
    lr: float,
    momentum: float,
    eta: float,
    weight_decay: float,
) -> None:
    size = row_norms(w)
    trust = trust_ratio(eta * size, row_norms(g) + weight_decay * size)
    velocity.mul_(momentum).addcmul_(g.add_(w, alpha=weight_decay), trust, value=lr)
    w.sub_(velocity)


def rmsprop(
    w: Tensor,
    g: Tensor,
    square: Tensor,
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
) -> None:
    g.add_(w, alpha=weight_decay)
    square.mul_(alpha).addcmul_(g, g, value=1 - alpha)
    w.addcdiv_(g, _root(square, eps), value=-lr)


def adadelta(
    w: Tensor,
    g: Tensor,
    square: Tensor,
    square_delta: Tensor,
    *,
    lr: float,
    rho: float,
    eps: float,
    weight_decay: float,
) -> None:
    g.add_(w, alpha=weight_decay)
    square.mul_(rho).addcmul_(g, g, value=1 - rho)
    delta = g.mul_((square_delta + eps).sqrt_()).div_(_root(square + eps, 0))
    square_delta.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    w.add_(delta, alpha=-lr)


def ftrl(
    w: Tensor,
    g: Tensor,
    total: Tensor,
    linear: Tensor,
    *,
    lr: float,
    learning_rate_power: float,
    ftrl_beta: float,
    l1_reg: float,
    l2_reg: float,
) -> None:
    if lr:
        scalars = dense_ftrl.Scalars.of(lr, learning_rate_power, ftrl_beta, l1_reg, l2_reg)
        dense_ftrl.ftrl(w, g, {"sum": total, "linear": linear}, scalars)


def _advance_moments(
    g: Tensor, mean: Tensor, square: Tensor, step: Step, beta1: float, beta2: float, eps: float
) -> Tensor:
    """Update Adam's moments. Returns what to divide the first by, with both bias corrections."""
    mean.lerp_(g, 1 - beta1)
    if square.shape == g.shape:
        square.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    else:
        square.lerp_(_mean_square(g), 1 - beta2)
    first, second = 1 - beta1**step, 1 - beta2**step
    root = torch.sqrt(square, out=g if square.shape == g.shape else None)
    return root.mul_(first / second**0.5).add_(first * _at_least_tiny(eps, root))


def _root(square: Tensor, eps: float) -> Tensor:
    return square.sqrt().add_(_at_least_tiny(eps, square))


def _at_least_tiny(eps: float, like: Tensor) -> float:
    """With `eps: 0`, a zero gradient must still give no update rather than 0 / 0."""
    return max(eps, torch.finfo(like.dtype).tiny)


def _mean_square(rows: Tensor) -> Tensor:
    return row_norms(rows).square_().div_(rows.shape[1])
