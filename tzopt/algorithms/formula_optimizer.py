"""The base of our own dense optimizers: the step loop, and state in full precision."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tzopt.algorithms.compiled import Formula, Scalars
from tzopt.algorithms.executor import Operands, State, apply_elementwise, apply_to_stacks
from tzopt.model.batches import wide_dtype
from tzopt.model.param_groups import ParamGroup
from tzopt.model.tensors import is_dtensor


class FormulaOptimizer(torch.optim.Optimizer):
    """A subclass names its options and state, and has a formula for `executor.py` to apply."""

    formula: ClassVar[Formula]
    is_elementwise: ClassVar[bool] = True
    option_names: ClassVar[tuple[str, ...]]
    """Its keyword arguments. All are needed, since their defaults and limits are the schema's."""
    moment_names: ClassVar[tuple[str, ...]]
    """State that has the weight's shape and starts at 0. For any other, override `_moments`."""
    takes_complex: ClassVar[bool] = True
    """As two real weights, which means nothing to a formula that looks at rows and columns."""
    is_compiled = False
    """Not an option of the groups, so that a checkpoint is the same either way."""

    def __init__(self, params: ParamsT, **options: Any) -> None:
        if wrong := sorted(options.keys() ^ set(self.option_names)):
            problem = "has no argument" if wrong[0] in options else "needs the argument"
            raise TypeError(f"{type(self).__name__} {problem} {wrong[0]!r}")
        super().__init__(params, {name: options[name] for name in self.option_names})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"is_compiled": self.is_compiled}

    def initial_state(self, param: Tensor, group: ParamGroup) -> State:
        """Return the state of `param` before its first update, without storing it."""
        step = torch.zeros((), dtype=torch.int64, device="cpu")
        return {"step": step, **self._moments(param, group)}

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        """Return the running averages that `param` needs, at their start."""
        return {name: zeros_like(param) for name in self.moment_names}

    def _scalars(self, step: int, group: ParamGroup) -> Scalars:
        """Return the formula's `k` for update number `step`, counted from 1."""
        k = Scalars(**{name: group.get(name) for name in self.option_names})
        k.lr = float(k.lr)
        if "betas" in self.option_names:
            # Formulas fold the bias corrections into scalars, which saves passes over the data.
            k.beta1, k.beta2 = k.betas
            k.correction1, k.root_correction2 = 1 - k.beta1**step, math.sqrt(1 - k.beta2**step)
        return k

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        apply = apply_elementwise if self.is_elementwise else apply_to_stacks
        apply(type(self).formula, members, self._scalars(step, group), self.is_compiled)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update_all()
        return loss

    def _update_all(self) -> None:
        # Every gradient is checked first, so that a refused step changes nothing.
        gradients = {
            param: self._checked_gradient(param, param.grad)
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
        }
        torch.autograd.graph.increment_version(list(gradients))  # we may write only to shards
        for group in self.param_groups:
            by_step = defaultdict(list)
            for param in (param for param in group["params"] if param in gradients):
                if not (state := self.state[param]):
                    state.update(self.initial_state(param, group))
                step = int(state["step"]) + 1
                state["step"].fill_(step)
                if param.numel() > 0:
                    moments = {name: value for name, value in state.items() if name != "step"}
                    by_step[step].append(Operands(param, gradients[param], moments))
            for step, members in by_step.items():
                self._update(members, step, group)

    def _checked_gradient(self, param: Tensor, grad: Tensor) -> Tensor:
        name, shape = type(self).__name__, tuple(param.shape)
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{name} cannot use the sparse gradient of the parameter of shape {shape}: "
                "build its embedding with sparse=False, or give it a sparse optimizer"
            )
        if grad.is_complex() and not self.takes_complex:
            raise RuntimeError(
                f"{name} cannot update the complex parameter of shape {shape}: "
                "give it another optimizer"
            )
        if is_dtensor(param) and is_dtensor(grad) and grad.placements != param.placements:
            # Tensor parallelism can leave a gradient as partial sums.
            grad = grad.redistribute(placements=param.placements)
        return grad.resolve_conj() if grad.is_conj() else grad

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state at full precision; torch's would round it to the weights'."""
        saved: dict[Tensor, State] = {}

        def withhold(_: torch.optim.Optimizer, loading: dict[str, Any]) -> dict[str, Any]:
            keys = chain.from_iterable(group["params"] for group in loading["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            # If the two differ in length, torch says so next.
            for key, param in zip(keys, params, strict=False):
                if key in loading["state"]:
                    saved[param] = loading["state"][key]
            return {**loading, "state": {}}

        def restore(_: torch.optim.Optimizer) -> None:
            for param, state in saved.items():
                self.state[param] = {
                    name: value.to("cpu", torch.int64, copy=True)
                    if name == "step"
                    else value.to(param.device, wide_dtype(param), copy=True)
                    for name, value in state.items()
                }

        # As the innermost hooks, so that the user's own see the state on both sides.
        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)


def zeros_like(param: Tensor) -> Tensor:
    """Return zeros that are shaped and sharded as `param`, in fp32 at least."""
    return torch.zeros_like(param, dtype=wide_dtype(param))
