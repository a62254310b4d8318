"""What a plugin's state looks like, learnt from one step of a scratch instance."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.optimizer import Shape
from tzopt.model.tensors import map_tensors
from tzopt.plugins.attributes import places
from tzopt.plugins.objects import Classes, Flattened
from tzopt.plugins.trials import Make, closure_for, on_trial, requires_closure, scratch
from tzopt.snapshot import Entry


def plain_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def sketch(
    make: Make, shape: Shape, dtype: torch.dtype, classes: Classes, may_allocate: bool = True
) -> Entry | None:
    """The state that it would keep for a parameter, on the meta device; None if no step works.

    It is flattened, and `classes` gains those of the objects that the step has made.
    """
    for device in ("meta", "cpu") if may_allocate else ("meta",):
        for has_closure in (False, True):
            weight = scratch(shape, dtype, device)
            try:
                with on_trial(make, [weight]) as optimizer:
                    if requires_closure(optimizer):  # LBFGS keeps it all under its first parameter
                        return None
                    optimizer.step(*[closure_for(weight, [])] if has_closure else [])  # type: ignore[arg-type]
            except Exception:  # it may read a value, need a closure or a GPU, or refuse the shape
                continue
            held = [holder[key] for _, holder, key in places(optimizer)]
            Flattened([held, optimizer.param_groups], classes, learns=True)
            state = optimizer.state[weight].items()
            flat = {key: Flattened(value, classes, learns=True).value for key, value in state}
            entry: Entry = map_tensors(lambda tensor: tensor.to("meta"), flat)
            return entry
    return None


def placeholder(sketched: Entry, parameter: Tensor) -> Entry:
    """Zeros in the form of the state."""

    def zeros(like: Tensor) -> Tensor:
        if like.shape == parameter.shape and like.dim():
            return torch.zeros_like(parameter, dtype=like.dtype)
        return torch.zeros_like(like, device=parameter.device if like.dim() else "cpu")

    entry: Entry = map_tensors(zeros, sketched)
    return entry


def measure(make: Make, shape: Shape, dtype: torch.dtype) -> int | None:
    # A plan may be for a model that fits in no memory.
    sketched = sketch(make, shape, dtype, {}, may_allocate=math.prod(shape) <= 2**24)
    sizes: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    map_tensors(note, sketched)
    return None if sketched is None else sum(sizes)
