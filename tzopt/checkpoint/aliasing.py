"""State dicts that the user still holds.

They share the live tensors, as torch's do. But torch's load replaces those, and ours writes into
them, so as to need no second copy of the state.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from tzopt.model.copying import pieces_of
from tzopt.model.tensors import map_tensors
from tzopt.snapshot import CheckpointError, Entry


class HeldStates:
    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def add(self, state: dict[str, Any]) -> None:
        self._references = [*(held for held in self._references if held()), weakref.ref(state)]

    def spare(self, incoming: Mapping[str, Entry], tables: Collection[str]) -> None:
        """Before a load of these entries, give each copies of what it would lose."""
        for state in filter(None, (reference() for reference in self._references)):
            for name, entry in state.get("state", {}).items():
                new = incoming.get(name, {})
                lost = [key for key in entry if not _is_same(entry[key], new.get(key))]
                if name not in tables:
                    entry |= {key: map_tensors(Tensor.clone, entry[key]) for key in lost}
                elif any(isinstance(entry[key], Tensor) for key in lost):
                    state.is_overwritten = True  # a table's is too large to copy unasked

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldStates, ()


def _is_same(held: Any, incoming: Any) -> bool:
    """Each state dict has views of its own."""
    return held is incoming or _addresses(held) == _addresses(incoming) != []


def _addresses(value: Any) -> list[int]:
    pieces = pieces_of(value).values() if isinstance(value, Tensor) else ()
    return [piece.data_ptr() for piece in pieces]


def refuse_overwritten(state: Mapping[str, Any]) -> None:
    if getattr(state, "is_overwritten", False):
        raise CheckpointError(
            "this state dict shares the tables' live state, which a load has since overwritten: "
            "take a `copy.deepcopy` of one that is to be loaded later"
        )
