"""Lion: every weight moves by the rate, in the direction of a momentum."""

from __future__ import annotations

from torch import Tensor

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer


class Lion(FormulaOptimizer):
    """An update moves weights w with gradient g by::

        w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023, arXiv:2302.06675.
    """

    option_names = ("lr", "betas", "weight_decay")
    moment_names = ("exp_avg",)

    @staticmethod
    def formula(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        m = state["exp_avg"]
        direction = m.lerp(g, 1 - k.beta1).sign_()
        m.lerp_(g, 1 - k.beta2)
        if is_on(k.weight_decay):
            w.mul_(1 - k.lr * k.weight_decay)
        w.add_(direction, alpha=-k.lr)
