"""Saving and loading through torch.distributed.checkpoint, checked first and never half done."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import format
from tzopt.checkpoint.folder import commit, prepare, read_metadata
from tzopt.checkpoint.manifest import Reasons, list_reasons, mismatches, refuse_mismatches
from tzopt.diagnostics import listing, warn
from tzopt.model.shards import local
from tzopt.model.wrappers import unwrappings
from tzopt.runtime.parts import Parts, parts_of
from tzopt.stateful import RESERVED_KEYS, CheckpointError

logger = logging.getLogger("tzopt")

_OUR_KEYS = ("state", "param_groups", "format")


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save into the folder `path`. Call it on every rank.

    Whenever the process dies, `path` is the old checkpoint or the new one. `extra` is anything
    else that a resume needs, such as the position in the data; it should be equal on all ranks.
    """
    _warn_of_ruined_weights(parts_of(optimizer))
    folder = Path(path).resolve()
    staging = folder.with_name(f"{folder.name}.partial")
    state = {
        "model": unwrappings(model)[-1].state_dict(),
        "optimizer": optimizer.state_dict(),
        "extra": (dict(extra or {}),),  # a tuple is stored whole, so loading needs no template
    }
    _on_rank_0(lambda: prepare(folder, staging))
    with _quiet():
        dcp.save(state, checkpoint_id=staging)
    _on_rank_0(lambda: commit(staging, folder))


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    reset_mismatched: bool = False,
) -> dict[str, Any]:
    """Load a checkpoint into a freshly built pair, and return its `extra`. Call it on every rank.

    If names, shapes or optimizers differ, it raises `CheckpointError` before anything is written,
    unless `reset_mismatched` leaves those weights as they are and starts their state afresh.
    """
    folder, parts = Path(path), parts_of(optimizer)
    metadata = read_metadata(folder)
    stored = metadata.state_dict_metadata
    head: dict[str, Any] = {"optimizer": {"param_groups": ()}}
    if "optimizer.param_groups" not in stored:
        raise CheckpointError(f'{folder} has no optimizer from `tzopt.build` under "optimizer"')
    if "extra" in stored:
        head["extra"] = ()
    with _quiet():
        dcp.load(head, checkpoint_id=folder)
    fresh = mismatches(parts, format.read_manifest(head["optimizer"]))
    # Bare `dcp.save` keeps a wrapper's prefix.
    model = max(
        unwrappings(model), key=lambda m: sum(f"model.{k}" in stored for k in m.state_dict())
    )
    weights = model.state_dict()
    with _quiet():
        unloadable = _weight_mismatches(weights, stored)
    if not reset_mismatched:
        refuse_mismatches(unloadable | fresh)
    elif unloadable:
        logger.warning("resuming without the saved weights of:\n%s", list_reasons(unloadable))

    for name in unloadable:
        weights.pop(name, None)
    state = format.save(parts)
    live = {name: entry for name, entry in state.pop("state", {}).items() if name not in fresh}
    if template := _template(metadata, live):
        state["state"] = template
    for key, place in metadata.planner_data.items():
        if place[0] == "optimizer" and place[1] not in _OUR_KEYS and key in stored:  # a hook's
            _put(state, place[1:], _room_for(stored[key]))
    with _quiet():
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    model.load_state_dict(weights, strict=False)
    optimizer.load_state_dict(state, reset_mismatched)  # type: ignore[call-arg]
    extra: dict[str, Any] = head["extra"][0] if "extra" in head else {}
    return extra


def _template(metadata: dcp.Metadata, live: dict[str, Any]) -> dict[str, Any]:
    """Room for all that is stored of these parameters. It is the live state wherever that fits."""
    template: dict[str, Any] = {}
    for key, path in metadata.planner_data.items():
        item = metadata.state_dict_metadata.get(key)
        if item is None or tuple(path[:2]) != ("optimizer", "state") or path[2] not in live:
            continue
        entry, name = live[path[2]], path[3]
        may_have_grown = "keys" in entry and name not in RESERVED_KEYS
        if name not in entry and not may_have_grown:  # it is another rank's, or no longer wanted
            continue
        room = entry.get(name) if len(path) == 4 else None
        _put(template, path[2:], _room_for(item, room))
    return template


def _room_for(item: Any, live: Any = None) -> Any:
    if not isinstance(item, dcp.TensorStorageMetadata):
        return None
    if isinstance(live, torch.Tensor) and live.size() == item.size:
        return live
    return torch.empty(item.size, dtype=item.properties.dtype)


@torch.no_grad()
def _warn_of_ruined_weights(parts: Parts) -> None:
    if ruined := [name for name, weight in parts.dense.items() if local(weight).isnan().any()]:
        warn(
            f"this checkpoint has NaN in {listing(ruined, 4)}: keep an earlier one, and add "
            "`on_nonfinite: SKIP` or RAISE to keep bad gradients from the weights"
        )


def _put(tree: Any, path: tuple[str | int, ...], value: Any) -> None:
    """A number in the path is a place in a list."""
    step, *rest = path
    if isinstance(step, int):
        tree += [None] * (step + 1 - len(tree))
    if not rest:
        tree[step] = value
        return
    if (tree[step] if isinstance(step, int) else tree.get(step)) is None:
        tree[step] = [] if isinstance(rest[0], int) else {}
    _put(tree[step], tuple(rest), value)


def _weight_mismatches(weights: Mapping[str, Any], stored: dict[str, Any]) -> Reasons:
    saved = {key[len("model.") :]: item for key, item in stored.items() if key.startswith("model.")}
    nested = tuple(f"{name}." for name, value in weights.items() if isinstance(value, dict | list))
    found = {
        name: "in the checkpoint, but not in the model"
        for name in saved.keys() - weights.keys()
        if not name.startswith(nested)
    }
    for name, value in weights.items():
        if f"{name}." in nested:  # a module's extra state, which is stored piece by piece
            continue
        if name not in saved:
            found[name] = "not in the checkpoint"
        elif hasattr(saved[name], "size") and saved[name].size != value.size():
            found[name] = f"saved with shape {list(saved[name].size)}, now {list(value.size())}"
    return found


def _on_rank_0(action: Callable[[], None]) -> None:
    """The other ranks wait for it, and fail with it."""
    if not dist.is_initialized():
        return action()
    failure: list[Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            action()
        except (OSError, CheckpointError) as error:
            failure[0] = error
    dist.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise failure[0]
    return None


@contextmanager
def _quiet() -> Iterator[None]:
    """torch warns that one process is one process, and of its own `ShardedTensor`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|Please use DTensor")
        yield
