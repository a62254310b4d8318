"""Muon: momentum, made nearly orthogonal for each matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.algorithms.compiled import is_on
from tzopt.algorithms.executor import Operands, State, apply_to_stacks
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup
from tzopt.algorithms.stack import Stack

_COEFFICIENTS, _LEAST_NORM = (3.4445, -4.7750, 2.0315), 1e-7


class Muon(FormulaOptimizer):
    """Equal to `torch.optim.Muon`, but it takes matrices of one shape together, and sharded ones.

    An update moves a matrix w with gradient g by::

        m = momentum * m + (1 - momentum) * g
        u = newton_schulz(momentum * m + (1 - momentum) * g if nesterov else m)
        w = (1 - lr * weight_decay) * w - lr * adjustment * u

    `adjust_lr` is "ORIGINAL", for `sqrt(max(1, rows / columns))`, or "MATCH_RMS_ADAMW", for
    `0.2 * sqrt(max(rows, columns))`.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    option_names = ("lr", "momentum", "nesterov", "ns_steps", "adjust_lr", "weight_decay")
    moment_names = ("momentum_buffer",)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.ndim != 2:
                raise ValueError(
                    f"Muon takes only matrices, and not a parameter of shape {tuple(param.shape)}: "
                    "give that another optimizer"
                )

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        lr = float(group["lr"])
        scalars = _Scalars(
            momentum=group["momentum"],
            nesterov=group["nesterov"],
            iterations=group["ns_steps"],
            matches_adamw=group["adjust_lr"] == "MATCH_RMS_ADAMW",
            rate=lr,
            decay=lr * group["weight_decay"],
        )
        apply_to_stacks(_muon, members, scalars, self.is_compiled)


class _Scalars(NamedTuple):
    momentum: float
    nesterov: bool
    iterations: int
    matches_adamw: bool
    rate: float
    decay: float


def _muon(stack: Stack, w: Tensor, g: Tensor, state: State, k: _Scalars) -> None:
    m, (rows, columns) = state["momentum_buffer"].lerp_(g, 1 - k.momentum), stack.shape
    direction = (g.lerp(m, k.momentum) if k.nesterov else m).bfloat16()
    update = stack.own_part(_newton_schulz(stack.whole(direction), k.iterations))
    if k.matches_adamw:
        adjustment = 0.2 * math.sqrt(max(rows, columns))
    else:
        adjustment = math.sqrt(max(1, rows / columns))
    if is_on(k.decay):
        w.mul_(1 - k.decay)
    w.add_(update.to(w.dtype), alpha=-k.rate * adjustment)


def _newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    """It brings the singular values near 1. Its rounding in bf16 is part of the algorithm."""
    (a, b, c), is_tall = _COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=_LEAST_NORM))
    # A CPU is slower on a batch of one than on its matrix.
    x, add_product = (x[0], torch.addmm) if len(x) == 1 else (x, torch.baddbmm)
    for _ in range(iterations):
        gram = x @ x.mT
        factor = add_product(gram, gram, gram, beta=b, alpha=c)
        if is_tall:  # the same product, but laid out as the weights are
            x = add_product(x.mT, x.mT, factor.mT, beta=a).mT
        else:
            x = add_product(x, factor, x, beta=a)
    return (x.mT if is_tall else x).expand_as(matrices)
