"""AdaBelief: Adam with the gradient's variance in place of its second moment."""

from __future__ import annotations

from torch import Tensor

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer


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

    @staticmethod
    def formula(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        m, s = state["exp_avg"], state["exp_avg_var"]
        surprise = g.sub(m)  # the new m will be nearer to g, by a factor of beta1
        m.add_(surprise, alpha=1 - k.beta1)
        s.mul_(k.beta2).addcmul_(surprise, surprise, value=(1 - k.beta2) * k.beta1**2)
        s.add_(k.eps_root)
        del surprise  # so that the root can have its memory, which is in the cache
        if is_on(decay := k.lr * k.weight_decay):
            w.add_(w, alpha=-decay)
        if is_on(rate := k.lr * k.root_correction2 / k.correction1):
            w.addcdiv_(m, s.sqrt().add_(k.eps * k.root_correction2), value=-rate)
