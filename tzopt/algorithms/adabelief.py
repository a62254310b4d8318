"""AdaBelief: Adam with the gradient's variance in place of its second moment."""

from __future__ import annotations

import math
from typing import NamedTuple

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
    widened,
    zeros_like,
)
from tzopt.model.shards import local

_INFINITE_STEP = torch.tensor(math.inf, dtype=torch.float32, device="cpu")
# The kernel is given 1 - gain, in which a smaller gain would lose its digits.
_LEAST_FUSED_GAIN = 1e-6


class AdaBelief(ParameterwiseOptimizer):
    """AdaBelief with decoupled weight decay, equal to `optax.adabelief`.

    Update t, counted from 1, moves weights w with gradient g by::

        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)**2 + eps_root
        u = (m / (1 - beta1**t)) / (sqrt(s / (1 - beta2**t)) + eps)
        w = w - lr * (u + weight_decay * w)

    The state holds t as "step", m as "exp_avg" and s as "exp_avg_var". The paper has one epsilon
    for both places: Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in
    Observed Gradients", 2020, arXiv:2010.07468.

    >>> w = torch.nn.Parameter(torch.ones(1))
    >>> optimizer = AdaBelief([w], lr=0.1, betas=(0.5, 0.9), eps=0, eps_root=0, weight_decay=0)
    >>> w.grad = torch.tensor([3.0])
    >>> optimizer.step()
    >>> w.data
    tensor([0.8000])
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        eps_root: float,
        weight_decay: float,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "eps_root": eps_root,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    def _moments(self, param: Tensor, group: Group) -> State:
        return {"exp_avg": zeros_like(param), "exp_avg_var": zeros_like(param)}

    def _update(
        self,
        param: Tensor,
        grad: Tensor,
        moments: State,
        step: int,
        group: Group,
        workspace: Workspace,
    ) -> None:
        beta1, beta2 = group["betas"]
        # Both bias corrections are folded into scalars, which saves two passes over the data.
        root_correction = math.sqrt(1 - beta2**step)
        scalars = _Scalars(
            beta1=beta1,
            beta2=beta2,
            gain=(1 - beta2) * beta1**2,
            eps=group["eps"] * root_correction,
            eps_root=group["eps_root"],
            lr=float(group["lr"]),
            correction=root_correction / (1 - beta1**step),
            weight_decay=group["weight_decay"],
        )
        tensors = local(param), grad, moments["exp_avg"], moments["exp_avg_var"]
        fuses = grad.is_cpu and scalars.gain > _LEAST_FUSED_GAIN
        fuses = fuses and all(tensor.is_contiguous() for tensor in tensors)
        torch.autograd.graph.increment_version(param)
        update = _by_fused_kernels if fuses else _by_plain_operations
        for scratch, weights, gradient, mean, variance in Chunks(grad, workspace).of(*tensors):
            with widened(weights) as wide:
                update(scratch, wide, cast(gradient, wide.dtype), mean, variance, scalars)


class _Scalars(NamedTuple):
    beta1: float
    beta2: float
    gain: float
    """What s takes of (g - m)**2 for the old m, which spares a pass: the new m is nearer to g."""
    eps: float
    eps_root: float
    lr: float
    correction: float
    weight_decay: float


def _by_plain_operations(
    scratch: Tensor, w: Tensor, g: Tensor, m: Tensor, s: Tensor, k: _Scalars
) -> None:
    surprise = torch.sub(g, m, out=scratch)
    m.add_(surprise, alpha=1 - k.beta1)
    torch.add(s.new_full((), k.eps_root), s, alpha=k.beta2, out=s)
    s.addcmul_(surprise, surprise, value=k.gain)
    if k.lr == 0:
        return
    if k.weight_decay:
        w.add_(w, alpha=-k.lr * k.weight_decay)
    w.addcdiv_(m, torch.sqrt(s, out=scratch).add_(k.eps), value=-k.lr * k.correction)


def _by_fused_kernels(
    scratch: Tensor, w: Tensor, g: Tensor, m: Tensor, s: Tensor, k: _Scalars
) -> None:
    """The same in three passes, for contiguous tensors on a CPU."""
    # SGD on m, with a weight decay of -1, moves m towards g and leaves g - m as its momentum.
    torch._fused_sgd_(
        [m], [g], [scratch],
        lr=k.beta1 - 1, weight_decay=-1.0, momentum=1.0, is_first_step=True,
        dampening=0.0, nesterov=False, maximize=False,
    )  # fmt: skip
    # Adam will multiply s by 1 - gain, so that is divided out first.
    kept = 1 - k.gain
    torch.add(s.new_full((), k.eps_root / kept), s, alpha=k.beta2 / kept, out=s)
    # With a beta1 next to 1 it leaves m alone, and at an infinite step it corrects no bias.
    torch._fused_adamw_(
        [w if k.lr else w.clone()], [scratch], [m], [s], [], [_INFINITE_STEP],
        lr=k.lr * k.correction, weight_decay=k.weight_decay / k.correction,
        beta1=math.nextafter(1, 0), beta2=kept, eps=k.eps, amsgrad=False, maximize=False,
    )  # fmt: skip
