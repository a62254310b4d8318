"""AdaBelief: Adam with the gradient's variance in place of its second moment."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tzopt.algorithms.parameterwise import (
    Blocks,
    Group,
    ParameterwiseOptimizer,
    State,
    Workspace,
    local,
    widened,
    zeros_like,
)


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
        lr = float(group["lr"])
        beta1, beta2 = group["betas"]
        # Both bias corrections are folded into scalars, which saves two passes over the data.
        root_correction = math.sqrt(1 - beta2**step)
        step_size = lr * root_correction / (1 - beta1**step)
        eps = group["eps"] * root_correction
        eps_root = moments["exp_avg_var"].new_full((), group["eps_root"])
        # Beside the root of eps_root, the usual eps is lost to rounding: no pass need add it.
        eps_counts = eps > math.sqrt(group["eps_root"]) * torch.finfo(eps_root.dtype).eps / 4

        tensors = local(param), grad, moments["exp_avg"], moments["exp_avg_var"]
        for scratch, weights, gradient, mean, variance in Blocks(grad, workspace).of(*tensors):
            # Against the old mean. Against the new one, as the formula has it, it is beta1 of this.
            surprise = torch.sub(gradient, mean, out=scratch)
            mean.add_(surprise, alpha=1 - beta1)
            torch.add(eps_root, variance, alpha=beta2, out=variance)
            variance.addcmul_(surprise, surprise, value=(1 - beta2) * beta1**2)
            if lr == 0:
                continue

            spread = torch.sqrt(variance, out=scratch)
            if eps_counts:
                spread.add_(eps)
            with widened(weights) as wide:
                if group["weight_decay"]:
                    wide.add_(wide, alpha=-lr * group["weight_decay"])
                wide.addcdiv_(mean, spread, value=-step_size)
