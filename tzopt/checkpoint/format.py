"""A snapshot as a state dict, and back. `docs/checkpoints.md` states the format."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from tzopt.checkpoint import older_formats
from tzopt.checkpoint.fit import describe_parameters, untrained_names
from tzopt.distributed.ranks import is_first_rank, let_gloo_finish_at_exit, own_rank, rank_count
from tzopt.model.param_groups import options_of
from tzopt.model.tensors import is_dtensor, map_tensors
from tzopt.snapshot import CheckpointError, Entry, SavedGroup, Snapshot, plain
from tzopt.step.run import Run

VERSION = 3


def to_state_dict(snapshot: Snapshot, run: Run) -> dict[str, Any]:
    # The manifest is the same on every rank, since a distributed checkpoint keeps only one rank's.
    manifest = {"format": VERSION, **snapshot.values, **_describe(run)}
    manifest["groups"] = [group.values for group in snapshot.groups]
    groups = [
        {"params": list(saved.parameters), "name": live.options.get("name"), **saved.options}
        | {"param_names": list(saved.parameters)}
        for saved, live in zip(snapshot.groups, run.groups, strict=True)
    ]
    # Inside a group, since torch's state-dict helpers keep only `state` and `param_groups`.
    groups[0]["manifest"] = json.dumps(manifest)
    if snapshot.tensors:
        groups[0]["tensors"] = snapshot.tensors
    # A distributed checkpoint stores a tuple whole, so it loads whatever the groups are now.
    state: dict[str, Any] = OrderedDict(state=snapshot.entries, param_groups=tuple(groups))
    state["format"] = torch.tensor(VERSION)
    if share := share_of(run):
        vars(state)["share"] = share  # `torch.save` keeps an attribute; a distributed one does not
        # On a rank that lacks a shard, torch's loader trips over any mapping with no tensor in it.
        if not snapshot.entries and any(table.pieces for table in run.inventory.tables):
            del state["state"]
    return state


def _describe(run: Run) -> dict[str, Any]:
    added = (group for group in run.given if group.is_added)
    return {
        "parameters": describe_parameters(run),
        "untrained": untrained_names(run),
        "settings": plain(dict(run.recipe.settings)),
        "added_groups": [
            [[run.names[p] for p in group.parameters if p in run.names], plain(group.options)]
            for group in added
        ],
    }


def from_state_dict(state: Mapping[str, Any], run: Run) -> Snapshot:
    manifest, groups = _manifest_of(state), state["param_groups"]
    # torch's state-dict helpers put numbers in place of the names.
    names = {
        key: name
        for group in groups
        for key, name in zip(group["params"], group["param_names"], strict=True)
    }
    entries = {names.get(key, key): entry for key, entry in state.get("state", {}).items()}
    saved_groups = [SavedGroup(list(group["param_names"]), options_of(group)) for group in groups]
    share = getattr(state, "share", None)
    snapshot = Snapshot(manifest, entries, saved_groups, groups[0].get("tensors", {}), share)
    if manifest["format"] < VERSION:
        older_formats.migrate(snapshot, [group["name"] for group in groups], run)
    for group, values in zip(saved_groups, manifest.pop("groups"), strict=True):
        group.values = values
    return snapshot


def _manifest_of(state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(state["param_groups"][0]["manifest"])
        version = max(int(manifest["format"]), int(state.get("format", 0)))
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(
            "this is not the state of an optimizer from `tzopt.build`: it has no manifest. "
            "To go on from another optimizer, use `optimizer.import_state`, or for a folder "
            "`tzopt.import_checkpoint`"
        ) from None
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format {version}, and this tzopt reads up to {VERSION}: upgrade it"
        )
    return manifest


def is_ours(state: Mapping[str, Any]) -> bool:
    return any("manifest" in group for group in state.get("param_groups", ()))


def share_of(run: Run) -> tuple[int, int] | None:
    """The rank and the number of ranks, where this rank has only a part of the state."""
    is_split = (
        run.recipe.shards_state
        or any(table.pieces for table in run.inventory.tables)
        or any(map(is_dtensor, run.dense))
    )
    return (own_rank(), rank_count()) if is_split and rank_count() > 1 else None


def with_every_share(state: dict[str, Any]) -> dict[str, Any]:
    """On every rank, with `enable_state_sharding`. The first gets a state dict that is whole."""
    mine = map_tensors(torch.Tensor.cpu, state.get("state", {}))
    shares: list[Any] = [{}] * rank_count()
    dist.gather_object(mine, shares if is_first_rank() else None)
    let_gloo_finish_at_exit()
    entries: dict[str, Entry] = {}
    for name, entry in (pair for share in shares for pair in share.items()):
        entries.setdefault(name, {}).update(entry)
    return {**state, "state": entries} if is_first_rank() else state
