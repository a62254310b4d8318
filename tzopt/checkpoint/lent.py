"""State dicts that the user still holds.

They share the live tensors, as torch's do. But torch's load replaces those, and ours writes into
them, so as to need no second copy of the state.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tzopt.model.shards import local
from tzopt.plugins.state import map_tensors
from tzopt.runtime.parts import Parts
from tzopt.stateful import CheckpointError, Entry
from tzopt.tables.internals import local_pieces

_LENT: weakref.WeakKeyDictionary[Parts, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def lend(parts: Parts, state: dict[str, Any]) -> dict[str, Any]:
    _LENT[parts] = [*(held for held in _LENT.get(parts, ()) if held()), weakref.ref(state)]
    return state


def spare_lent(parts: Parts, incoming: Mapping[str, Entry]) -> None:
    """Before a load of these entries, give each copies of what it would lose."""
    for state in filter(None, (reference() for reference in _LENT.get(parts, ()))):
        for name, entry in state.get("state", {}).items():
            lost = [
                key for key in entry if not _is_same(entry[key], incoming.get(name, {}).get(key))
            ]
            if name in parts.dense:
                entry |= {key: map_tensors(Tensor.clone, entry[key]) for key in lost}
            elif any(isinstance(entry[key], Tensor) for key in lost):  # too large to copy unasked
                state.is_overwritten = True


def _is_same(held: Any, incoming: Any) -> bool:
    """Each state dict has views of its own."""
    return held is incoming or _addresses(held) == _addresses(incoming) != []


def _addresses(value: Any) -> list[int]:
    if (pieces := local_pieces(value)) is not None:
        return [piece.data_ptr() for piece in pieces.values()]
    return [local(value).data_ptr()] if isinstance(value, Tensor) else []


def refuse_overwritten(state: Mapping[str, Any]) -> None:
    if getattr(state, "is_overwritten", False):
        raise CheckpointError(
            "this state dict shares the tables' live state, which a load has since overwritten: "
            "take a `copy.deepcopy` of one that is to be loaded later"
        )
