"""Matching a model's weights with those of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tzopt.checkpoint.manifest import Reasons, has_grown, other_shape
from tzopt.checkpoint.reader import Reads, Stored, Tree, make_room, read, with_small_values
from tzopt.model.wrappers import embedding_names, plain_name, unwrappings


class Weights:
    def __init__(self, tree: Tree, model: nn.Module, grow_rows: bool = False) -> None:
        self._model = unwrappings(model)[-1]
        self._live = self._model.state_dict()
        self._embeddings = embedding_names(model)
        self.saved = _find(tree, self._live)
        """By the model's names."""
        self.misfits: Reasons = {
            name: reason
            for name in {**self.saved, **self._live}
            if (reason := self._misfit(name, grow_rows))
        }

    def _misfit(self, name: str, grow_rows: bool) -> str | None:
        if name not in self._live:
            return "in the checkpoint, but not in the model"
        live, saved = self._live[name], self.saved.get(name)
        if saved is None:
            return None if isinstance(live, dict) and not live else "not in the checkpoint"
        if not (isinstance(live, Tensor) and isinstance(saved, Stored)) or saved.shape is None:
            return None  # a module's extra state, which may have any form
        old, new, may_grow = saved.shape, live.size(), plain_name(name) in self._embeddings
        if old == new or (grow_rows and may_grow and has_grown(old, new)):
            return None
        return other_shape(old, new, may_grow)

    def load(self) -> None:
        """All but the misfits."""
        fitting = {name: value for name, value in self.saved.items() if name not in self.misfits}
        reads: Reads = []
        for name, saved in with_small_values(fitting).items():
            live = self._live[name]
            room = make_room(saved, live, reads, may_grow=True)
            # An empty dict inside a module's extra state is not stored.
            self._live[name] = live | room if isinstance(live, dict) else room
        read(reads)
        for name in self.misfits:
            self._live.pop(name, None)
        self._model.load_state_dict(self._live, strict=False)


def _find(tree: Tree, live: dict[str, Any]) -> dict[str, Any]:
    """Whichever part has most of the model's names, with or without those of its wrappers."""
    ours = {plain_name(name): name for name in live}
    best = max(
        [tree.get("model", {}), *_branches(tree)],
        key=lambda branch: sum(plain_name(name) in ours for name in branch),
    )
    return {
        name if name in live else ours.get(plain_name(name), name): value
        for name, value in best.items()
    }


def _branches(tree: Tree) -> Iterator[Tree]:
    """Those with a value of their own, which an optimizer's `state` has not."""
    if any(isinstance(value, Stored) for value in tree.values()):
        yield tree
    for branch in tree.values():
        if isinstance(branch, dict):
            yield from _branches(branch)
