"""Adam as TensorFlow has it, with eps added before the bias correction."""

from __future__ import annotations

from torch import Tensor

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup, zeros_like


class TensorFlowAdam(FormulaOptimizer):
    """torch's Adam, with its state, but update t acts as if `eps` were `eps / sqrt(1 - beta2**t)`.

    t is each parameter's own count, so no one value in a group of torch's class could stand for it.
    """

    option_names = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        return {key: zeros_like(param) for key in keys}

    @staticmethod
    def formula(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        if is_on(k.weight_decay):
            g = g.add(w, alpha=k.weight_decay)
        _adam(w, g, state, k)


class TensorFlowAdamW(TensorFlowAdam):
    """The same, with decoupled decay."""

    @staticmethod
    def formula(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        if is_on(k.weight_decay):
            w.mul_(1 - k.lr * k.weight_decay)
        _adam(w, g, state, k)


def _adam(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
    m, v = state["exp_avg"], state["exp_avg_sq"]
    m.lerp_(g, 1 - k.beta1)
    v.mul_(k.beta2).addcmul_(g, g, value=1 - k.beta2)
    if "max_exp_avg_sq" in state:
        v = state["max_exp_avg_sq"].clamp_min_(v)
    w.addcdiv_(m, v.sqrt().add_(k.eps), value=-k.lr * k.root_correction2 / k.correction1)
