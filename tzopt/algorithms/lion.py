"""Lion: every weight moves by the rate, in the direction of a momentum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tzopt.algorithms.compiled import is_on
from tzopt.algorithms.executor import Operands, State, apply_elementwise
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup


class Lion(FormulaOptimizer):
    """An update moves weights w with gradient g by::

        w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023, arXiv:2302.06675.
    """

    option_names = ("lr", "betas", "weight_decay")
    moment_names = ("exp_avg",)

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        scalars = _Scalars(beta1, beta2, lr, lr * group["weight_decay"])
        apply_elementwise(_lion, members, scalars, self.is_compiled)


class _Scalars(NamedTuple):
    beta1: float
    beta2: float
    rate: float
    decay: float


def _lion(w: Tensor, g: Tensor, state: State, k: _Scalars) -> None:
    m = state["exp_avg"]
    direction = m.lerp(g, 1 - k.beta1).sign_()
    m.lerp_(g, 1 - k.beta2)
    if is_on(k.decay):
        w.mul_(1 - k.decay)
    w.add_(direction, alpha=-k.rate)
