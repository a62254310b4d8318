"""What a plugin's state looks like, learnt from one step of a scratch instance."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.catalog.optimizer import Shape
from tzopt.stateful import Entry

Make = Callable[[nn.Parameter], torch.optim.Optimizer]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A plugin may nest its tensors in containers."""
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def sketch(make: Make, shape: Shape, dtype: torch.dtype, may_allocate: bool = True) -> Entry | None:
    """The state that `make(parameter)` would keep, on the meta device; None if no step works."""
    for device in ("meta", "cpu") if may_allocate else ("meta",):
        scratch = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        scratch.grad = torch.ones_like(scratch)
        try:
            with torch.random.fork_rng(devices=[]):
                optimizer = make(scratch)
                optimizer.step()
        except Exception:  # it may read a value, need a closure or a GPU, or refuse the shape
            continue
        entry: Entry = map_tensors(lambda tensor: tensor.to("meta"), optimizer.state[scratch])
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
    sketched = sketch(make, shape, dtype, may_allocate=math.prod(shape) <= 2**24)
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.nbytes), sketched)
    return None if sketched is None else sum(sizes)
