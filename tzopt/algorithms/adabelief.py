"""AdaBelief: Adam with the gradient's variance in place of its second moment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tzopt.algorithms.compiled import is_on
from tzopt.algorithms.executor import Operands, State, apply_elementwise
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup


class AdaBelief(FormulaOptimizer):
    """AdaBelief with decoupled weight decay, equal to `optax.adabelief`.

    Update t, counted from 1, moves weights w with gradient g by::

        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)**2 + eps_root
        u = (m / (1 - beta1**t)) / (sqrt(s / (1 - beta2**t)) + eps)
        w = w - lr * (u + weight_decay * w)

    The state holds t as "step", m as "exp_avg" and s as "exp_avg_var". The paper has one epsilon
    for both places: Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in
    Observed Gradients", 2020, arXiv:2010.07468.

    >>> import torch
    >>> w = torch.nn.Parameter(torch.ones(1))
    >>> optimizer = AdaBelief([w], lr=0.1, betas=(0.5, 0.9), eps=0, eps_root=0, weight_decay=0)
    >>> w.grad = torch.tensor([3.0])
    >>> optimizer.step()
    >>> w.data
    tensor([0.8000])
    """

    option_names = ("lr", "betas", "eps", "eps_root", "weight_decay")
    moment_names = ("exp_avg", "exp_avg_var")

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        # Both bias corrections are folded into scalars, which saves two passes over the data.
        root_correction = math.sqrt(1 - beta2**step)
        scalars = _Scalars(
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"] * root_correction,
            eps_root=group["eps_root"],
            rate=lr * root_correction / (1 - beta1**step),
            decay=lr * group["weight_decay"],
        )
        apply_elementwise(_adabelief, members, scalars, self.is_compiled)


class _Scalars(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    eps_root: float
    rate: float
    decay: float


def _adabelief(w: Tensor, g: Tensor, state: State, k: _Scalars) -> None:
    m, s = state["exp_avg"], state["exp_avg_var"]
    surprise = g.sub(m)  # the new m will be nearer to g, by a factor of beta1
    m.add_(surprise, alpha=1 - k.beta1)
    s.mul_(k.beta2).addcmul_(surprise, surprise, value=(1 - k.beta2) * k.beta1**2).add_(k.eps_root)
    del surprise  # so that the root can have its memory, which is in the cache
    if is_on(k.decay):
        w.add_(w, alpha=-k.decay)
    if is_on(k.rate):
        w.addcdiv_(m, s.sqrt().add_(k.eps), value=-k.rate)
