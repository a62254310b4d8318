"""What a plugin needs, learnt from steps of scratch instances, since no signature tells."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn

Make = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
ClosureUse = Literal["needed", "wanted"]


def make_alone(
    cls: type[torch.optim.Optimizer],
    arguments: dict[str, Any],
    options: dict[str, Any],
    parameters: list[nn.Parameter],
) -> torch.optim.Optimizer:
    return cls([copy.deepcopy(options) | {"params": parameters}], **arguments)


def twin(make: Make) -> torch.optim.Optimizer | None:
    """An instance as the constructor leaves it."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # a plugin may raise anything
        return make([scratch((4, 4), torch.float32)])
    return None


@contextmanager
def on_trial(make: Make, parameters: list[nn.Parameter]) -> Iterator[torch.optim.Optimizer]:
    """An instance that is ready to step, draws from no one's generator, and compiles nothing."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # they would be about a device that the run may not use
        optimizer = make(parameters)
        if callable(train := getattr(optimizer, "train", None)):
            train()
        yield optimizer


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: str = "cpu") -> nn.Parameter:
    parameter = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
    parameter.grad = torch.ones_like(parameter)
    return parameter


def closure_for(parameter: nn.Parameter, seen: list[Tensor]) -> Callable[[], Tensor]:
    def closure() -> Tensor:
        seen.append(parameter.detach().clone())
        parameter.grad = torch.ones_like(parameter)
        return parameter.sum()

    return closure


def requires_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def closure_use(make: Make) -> ClosureUse | None:
    """None where a closure is only a way to get the gradient, which we can as well do for it."""
    seen: list[Tensor] = []
    try:
        with on_trial(make, [weight := scratch((4, 4), torch.float32)]) as optimizer:
            if requires_closure(optimizer):
                return "needed"
            optimizer.step(closure_for(weight, seen))  # type: ignore[arg-type]
    except Exception:  # a plugin may raise anything
        return None
    try:
        with on_trial(make, [scratch((4, 4), torch.float32)]) as optimizer:
            optimizer.step()
    except Exception:
        return "needed"
    return "wanted" if any((weights != 1).any() for weights in seen) else None


def couples(make: Make) -> bool:
    """Whether one parameter's update depends on another's gradient, as under a global norm."""
    ends = []
    for growth in (1, 30):
        first, second = (scratch((4, 4), torch.float64) for _ in range(2))
        try:
            with on_trial(make, [first, second]) as optimizer:
                for step in range(4):
                    first.grad = torch.ones_like(first)
                    second.grad = torch.full_like(second, (-growth) ** step)
                    optimizer.step()
        except Exception:
            return False
        ends.append(first.detach().nan_to_num())
    return not torch.equal(*ends)
