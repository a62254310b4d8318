"""Matching a model's weights with those of a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from itertools import chain, repeat, takewhile
from typing import Any

from torch import Tensor, nn

from tzopt.checkpoint.fit import list_misfits, other_shape, take_grown
from tzopt.checkpoint.renaming import with_new_names
from tzopt.checkpoint.restore import refuse_load_among_averages
from tzopt.checkpoint.storage.reader import Stored, StoredTensor, Tree, with_small_values
from tzopt.diagnostics import listing
from tzopt.distributed.failure import NOTHING_LOADED, fail_on_all_ranks
from tzopt.distributed.ranks import from_every_rank, is_first_rank
from tzopt.model.copying import Copy, fill, is_tensor, make_room
from tzopt.model.tensors import is_dtensor, is_packed, local, sharded_as, unpack, wrapped_values
from tzopt.model.wrappers import embedding_names, plain_name, unwrappings
from tzopt.snapshot import CheckpointError, Misfit

logger = logging.getLogger("tzopt")


def to_store(weights: dict[str, Any]) -> dict[str, Any]:
    """Without tensor subclasses, which a load would have to call."""
    return {name: _without_subclass(value) for name, value in weights.items()}


def _without_subclass(value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_packed(shard := local(value))):
        return value
    if (values := wrapped_values(shard)) is not None:
        return sharded_as(values, value)
    return value if is_dtensor(value) else to_store(unpack(value))


def _form(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _form(value[key]) for key in sorted(value)}
    return f"{value.dtype}{list(value.shape)}" if is_tensor(value) else None


class Weights:
    def __init__(
        self, tree: Tree, model: nn.Module, names: Mapping[str, str], grow_rows: bool
    ) -> None:
        """On every rank. `names` renames the saved ones."""
        with fail_on_all_ranks(NOTHING_LOADED):
            refuse_load_among_averages(model)
            # A bare `dcp.save` keeps a wrapper's prefix.
            keys = {name for branch in _branches(tree) for name in branch}
            inside_out = reversed(unwrappings(model))
            self._model = max(inside_out, key=lambda m: len(keys & m.state_dict().keys()))
            self._live, self._embeddings = self._model.state_dict(), embedding_names(model)
            found = _find(tree, self._live, names)
        mine = set(map(plain_name, self._live))
        self.elsewhere = set.union(*from_every_rank(mine)) - mine
        """The plain names that only other ranks have."""
        self.saved = {n: value for n, value in found.items() if plain_name(n) not in self.elsewhere}
        """By the model's names."""
        self.misfits = {n: misfit for n in self.saved | self._live if (misfit := self._misfit(n))}
        grown = take_grown(self.misfits) if grow_rows else ()
        self.grown = {name: tuple(self.saved[name].shape) for name in grown}
        """The saved shapes of the embeddings that have more rows now."""

    def _misfit(self, name: str) -> Misfit | None:
        if name not in self._live:
            return Misfit("in the checkpoint, but not in the model")
        live, saved = self._live[name], self.saved.get(name)
        if saved is None:
            return None if isinstance(live, dict) and not live else Misfit("not in the checkpoint")
        if isinstance(live, Tensor) and isinstance(saved, dict):
            old, new = _form(saved), _form(_without_subclass(live))
            return None if old == new else Misfit(f"saved quantized as {old}, now {new}")
        if not (isinstance(live, Tensor) and isinstance(saved, StoredTensor)):
            return None  # a module's extra state, which may have any form
        return other_shape(saved.shape, live.size(), plain_name(name) in self._embeddings)

    def load(self) -> None:
        """All but the misfits."""
        fitting = {name: value for name, value in self.saved.items() if name not in self.misfits}
        copies: list[Copy] = []
        for name, saved in with_small_values(fitting).items():
            live = self._live[name]
            if isinstance(saved, StoredTensor) and isinstance(live, Tensor):
                copies.append((saved, live))
            elif is_packed(live):
                make_room(saved, live, copies)
            else:
                self._live[name] = _with_empty_dicts(make_room(saved, None, copies), live)
        fill(copies)
        for name in self.misfits:
            self._live.pop(name, None)
        if unread := self._model.load_state_dict(self._live, strict=False).unexpected_keys:
            self._check_are_in_place(unread)
        if self.misfits and is_first_rank():
            logger.warning("resuming without the saved weights of:\n%s", list_misfits(self.misfits))

    def _check_are_in_place(self, names: list[str]) -> None:
        """A module may save what it cannot load, as bitsandbytes' 4-bit layers do."""
        now = self._model.state_dict()
        plain = (name for name in names if type(self._live.get(name)) is Tensor and name in now)
        if differing := [name for name in plain if not now[name].equal(self._live[name])]:
            raise CheckpointError(
                f"the model does not take back its {listing(differing, 3)}, which differ from the "
                "saved ones: make it from the same pretrained weights as the saved one"
            )


def _with_empty_dicts(saved: Any, live: Any) -> Any:
    """A module's extra state is stored value by value, so those inside it leave no trace."""
    if isinstance(saved, dict) and isinstance(live, dict):
        keys = {str(key): key for key in live}
        saved = {keys.get(key, key): value for key, value in saved.items()}
        return live | {key: _with_empty_dicts(value, live.get(key)) for key, value in saved.items()}
    if isinstance(saved, list) and isinstance(live, list):
        rest = takewhile(lambda item: isinstance(item, dict) and not item, live[len(saved) :])
        return [*map(_with_empty_dicts, saved, chain(live, repeat(None))), *rest]
    return live if saved is None and isinstance(live, dict) and not live else saved


def _find(tree: Tree, live: dict[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """Whichever part has most of the model's names, with or without those of its wrappers."""
    ours = {plain_name(name): name for name in live}

    def shared(branch: Tree) -> int:
        return sum(plain_name(renamed.get(name, name)) in ours for name in branch)

    best = tree.get("model", {})
    if (most := max(map(shared, _branches(tree)), default=0)) > shared(best):
        best = _the_one_that_trains(tree, [b for b in _branches(tree) if shared(b) == most])
        # It may share its dict with an optimizer and some counters.
        best = {n: v for n, v in best.items() if plain_name(n) in ours or getattr(v, "shape", None)}
    # An import's `names` may also say which parameter a numbered entry is for.
    if unknown := sorted(renamed.keys() - set(chain(*_dicts(tree)))):
        raise CheckpointError(f"`names` has {listing(unknown)}, which the checkpoint has not")
    return {
        name if name in live else ours.get(plain_name(name), name): value
        for name, value in with_new_names(best, renamed).items()
    }


def _the_one_that_trains(tree: Tree, rivals: list[Tree]) -> Tree:
    called_model = [r for parent in _dicts(tree) for r in rivals if parent.get("model") is r]
    if len(rivals) > 1 and not called_model:
        raise CheckpointError(
            "the checkpoint has several copies of the weights, such as an average: save the one "
            'that trains under "model", or load it yourself and use `optimizer.import_state`'
        )
    return (called_model or rivals)[0]


def _dicts(tree: Tree) -> Iterator[Tree]:
    yield tree
    for branch in tree.values():
        if isinstance(branch, dict):
            yield from _dicts(branch)


def _branches(tree: Tree) -> Iterator[Tree]:
    """Those with a value of their own, which an optimizer's `state` has not."""
    return (d for d in _dicts(tree) if any(isinstance(value, Stored) for value in d.values()))
