"""What a plugin's state looks like, learnt from one step of a scratch instance."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.optimizer import Shape
from tzopt.model.tensors import is_dtensor, is_packed, map_tensors
from tzopt.plugins.trials import Make, closure_for, on_trial, requires_closure, scratch
from tzopt.snapshot import Entry


def plain_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)}


def sketch(make: Make, shape: Shape, dtype: torch.dtype, may_allocate: bool = True) -> Entry | None:
    """The state that it would keep for a parameter, on the meta device; None if no step works."""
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
            entry: Entry = map_tensors(lambda tensor: tensor.to("meta"), optimizer.state[weight])
            return entry
    return None


def classes_in(sketches: Iterable[Entry]) -> list[str]:
    """Those that a load would have to call to make such state again."""
    values = [value for entry in sketches for value in entry.values() if not is_packed(value)]
    try:
        torch.save(values, stream := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError):  # a save will say what it is
        return []
    stream.seek(0)
    found = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
    plain = ("numpy.", "collections.deque", "builtins.frozenset")
    return sorted(name for name in found if not name.startswith(plain))


def placeholder(sketched: Entry, parameter: Tensor) -> Entry:
    """Zeros in the form of the state."""

    def zeros(like: Tensor) -> Tensor:
        if like.shape == parameter.shape and like.dim():
            return torch.zeros_like(parameter, dtype=like.dtype)
        return torch.zeros_like(like, device=parameter.device if like.dim() else "cpu")

    if is_dtensor(parameter):  # the class packs each shard, where the sketch is of the whole
        sketched = {
            key: torch.empty(value.shape, dtype=value.dtype, device="meta")
            if is_packed(value)
            else value
            for key, value in sketched.items()
        }
    entry: Entry = map_tensors(zeros, sketched)
    return entry


def measure(make: Make, shape: Shape, dtype: torch.dtype) -> int | None:
    # A plan may be for a model that fits in no memory.
    sketched = sketch(make, shape, dtype, may_allocate=math.prod(shape) <= 2**24)
    sizes: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    map_tensors(note, sketched)
    return None if sketched is None else sum(sizes)
