"""FTRL-Proximal, whose L1 term holds weights at exactly 0."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

from torch import Tensor

from tzopt.algorithms.executor import Operands, State, apply_elementwise
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup, zeros_like

_TINY = 1e-37  # about the least normal number of fp32
_OPTIONS = ("learning_rate_power", "ftrl_beta", "l1_reg", "l2_reg")


class FTRL(FormulaOptimizer):
    """With s(n) = n ** -learning_rate_power, an update moves weights w with gradient g by::

        z = z + g - (s(n + g**2) - s(n)) * w / lr
        n = n + g**2
        w = (clamp(z, -l1_reg, l1_reg) - z) / ((ftrl_beta + s(n)) / lr + l2_reg)

    A rate of 0 changes nothing, and a weight whose n is still 0 stays. The state holds n as "sum"
    and z as "linear". keras's `l2_regularization_strength` is half of `l2_reg`.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013.
    """

    option_names = ("lr", "initial_accumulator_value", *_OPTIONS)

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        start = group["initial_accumulator_value"] * (1 + 1j if param.is_complex() else 1)
        return {"sum": zeros_like(param).fill_(start), "linear": zeros_like(param)}

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        if lr := float(group["lr"]):
            scalars = Scalars.of(lr, *(group[name] for name in _OPTIONS))
            apply_elementwise(ftrl, members, scalars, self.is_compiled)


class Scalars(SimpleNamespace):
    rate: float
    power: float | None
    """None for the usual square root."""
    offset: float
    l1: float

    @classmethod
    def of(cls, lr: float, power: float, beta: float, l1: float, l2: float) -> Scalars:
        offset = max(beta + lr * l2, _TINY)
        return cls(rate=lr, power=None if power == -0.5 else -power, offset=offset, l1=l1)


def ftrl(w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
    n, z = state["sum"], state["linear"]
    before = n.sqrt() if k.power is None else n.pow(k.power)
    n.addcmul_(g, g)
    after = n.sqrt() if k.power is None else n.pow(k.power)
    z.add_(g).addcmul_(before.sub_(after), w, value=1 / k.rate)
    solved = z.clamp_max(k.l1).clamp_min_(-k.l1).sub_(z).mul_(k.rate).div_(after.add_(k.offset))
    w.lerp_(solved, n.sign())
