"""Adam as TensorFlow has it, with eps added before the bias correction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tzopt.algorithms.compiled import is_on
from tzopt.algorithms.executor import Operands, State, apply_elementwise
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup, zeros_like


class TensorFlowAdam(FormulaOptimizer):
    """torch's Adam, with its state, but update t acts as if `eps` were `eps / sqrt(1 - beta2**t)`.

    t is each parameter's own count, so no one value in a group of torch's class could stand for it.
    """

    _decouples_decay = False
    option_names = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        return {key: zeros_like(param) for key in keys}

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        (beta1, beta2), lr, decay = group["betas"], float(group["lr"]), group["weight_decay"]
        scalars = _Scalars(
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            rate=lr * math.sqrt(1 - beta2**step) / (1 - beta1**step),
            penalty=None if self._decouples_decay else decay,
            decay=lr * decay if self._decouples_decay else None,
        )
        apply_elementwise(_adam, members, scalars, self.is_compiled)


class TensorFlowAdamW(TensorFlowAdam):
    """The same, with decoupled decay."""

    _decouples_decay = True


class _Scalars(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    rate: float
    penalty: float | None
    decay: float | None


def _adam(w: Tensor, g: Tensor, state: State, k: _Scalars) -> None:
    m, v = state["exp_avg"], state["exp_avg_sq"]
    if k.penalty is not None and is_on(k.penalty):
        g = g.add(w, alpha=k.penalty)
    m.lerp_(g, 1 - k.beta1)
    v.mul_(k.beta2).addcmul_(g, g, value=1 - k.beta2)
    if "max_exp_avg_sq" in state:
        v = state["max_exp_avg_sq"].clamp_min_(v)
    if k.decay is not None and is_on(k.decay):
        w.mul_(1 - k.decay)
    w.addcdiv_(m, v.sqrt().add_(k.eps), value=-k.rate)
