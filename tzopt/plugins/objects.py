"""The objects in a plugin's state as plain data, and back, so that a load unpickles none.

Each becomes a tuple: a mark, its kind and its contents. A distributed checkpoint stores a tuple
whole. Only classes that the plugin itself was seen to make are made again.
"""

from __future__ import annotations

import inspect
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tzopt.snapshot import CheckpointError

Classes = dict[str, Any]

_MARK = "tzopt_object"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_NOT_DATA = (type, partial, ModuleType, nn.Module, torch.optim.Optimizer, io.IOBase)


class Flattened:
    """`value` is plain data, or is left as it was if there are `obstacles`: names of types."""

    def __init__(
        self,
        value: Any,
        classes: Classes,
        learns: bool = False,
        is_obstacle: Callable[[Tensor], bool] = lambda tensor: isinstance(tensor, nn.Parameter),
    ) -> None:
        """With `learns`, it adds to `classes` those that it meets."""
        self._classes, self._learns, self._is_obstacle = classes, learns, is_obstacle
        self.obstacles: set[str] = set()
        self.tensors: list[Tensor] = []
        flat = self._flatten(value, ())
        self.value = value if self.obstacles else flat

    def _flatten(self, value: Any, parents: tuple[int, ...]) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return self._refuse(value) if self._is_obstacle(value) else value
        if id(value) in parents:
            return self._refuse(value)
        parents = (*parents, id(value))
        if isinstance(value, dict):
            return {self._flatten(k, parents): self._flatten(v, parents) for k, v in value.items()}
        if cls in (list, tuple):
            return cls(self._flatten(item, parents) for item in value)
        if (parts := self._taken_apart(value)) is None:
            return self._refuse(value)
        return _MARK, *self._flatten(parts, parents)

    def _taken_apart(self, value: Any) -> tuple[Any, ...] | None:
        cls = type(value)
        name = f"{cls.__module__}.{cls.__qualname__}"
        if cls is deque:
            return "deque", list(value), value.maxlen
        if cls in (set, frozenset):
            return cls.__name__, list(value)
        if cls is torch.Generator:
            return "generator", value.get_state(), value.device
        if isinstance(value, numpy.generic | numpy.ndarray) and value.dtype.kind in "biufc":
            return "numpy", value.tolist(), value.dtype.str, cls is numpy.ndarray and value.shape
        if isinstance(value, Enum):
            contents = value.value
        elif isinstance(value, tuple) and hasattr(cls, "_fields"):
            contents = list(value)
        elif _is_only_its_attributes(value):
            contents = vars(value)
        else:
            return None
        if self._learns:
            self._classes[name] = cls
        return (name, contents) if name in self._classes else None

    def _refuse(self, value: Any) -> None:
        self.obstacles.add(type(value).__name__)


def _is_only_its_attributes(value: Any) -> bool:
    cls: Any = type(value)
    has_more = hasattr(cls, "__setstate__") or any(vars(c).get("__slots__") for c in cls.__mro__)
    return cls.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_more


def contents_of(value: Any, skipped: set[int]) -> tuple[list[Any], list[Tensor]]:
    """The numbers and texts, and the tensors, that pickle finds in it. `skipped` holds ids."""
    data: list[Any] = []
    tensors: list[Tensor] = []

    class Reader(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            """None has it look inside."""
            if isinstance(item, _NOT_DATA) or inspect.isroutine(item) or id(item) in skipped:
                return ""
            if isinstance(item, Tensor):
                tensors.append(item)
            elif isinstance(item, int | float | str | bytes):
                data.append(item)
            elif isinstance(item, Iterator):  # few can be read, so each counts as changed
                data.append(object())
            else:
                return None
            return ""

    with suppress(Exception):  # as for a lock or a process group
        Reader(io.BytesIO()).dump(value)
    return data, tensors


def restored(value: Any, classes: Classes) -> Any:
    """The reverse of `Flattened`. What has nothing flattened in it stays the same object."""
    if type(value) is dict:
        items = restored(old := list(value.items()), classes)
        return value if items is old else dict(items)
    if type(value) not in (list, tuple):
        return value
    items = [restored(item, classes) for item in value]
    if len(items) > 2 and isinstance(items[0], str) and items[0] == _MARK:
        return _put_together(classes, *items[1:])
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else type(value)(items)


def _put_together(classes: Classes, kind: str, contents: Any, *details: Any) -> Any:
    if container := {"deque": deque, "set": set, "frozenset": frozenset}.get(kind):
        return container(contents, *details)
    if kind == "generator":
        return torch.Generator(*details).set_state(contents.cpu())
    if kind == "numpy":
        array = numpy.array(contents, details[0])
        return array[()] if details[1] is False else array.reshape(details[1])
    if (cls := classes.get(kind)) is None:
        raise CheckpointError(
            f"the saved state has a `{kind}`, which this custom optimizer does not make: resume "
            "with the class and the `params` that saved it"
        )
    if issubclass(cls, Enum):
        return cls(contents)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, contents)
    vars(made := object.__new__(cls)).update(contents)
    return made
