"""The saved form of an optimizer. `docs/checkpoints.md` states the format."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from tzopt.checkpoint.manifest import describe_groups, describe_parameters, describe_run
from tzopt.diagnostics import warn
from tzopt.model.shards import is_dtensor, is_first_rank, pause_at_exit
from tzopt.plugins.state import map_tensors
from tzopt.runtime.parts import HALF_APPLIED, Parts
from tzopt.stateful import CheckpointError, Entry, Snapshot

VERSION = 2


def save(parts: Parts) -> dict[str, Any]:
    # The manifest is the same on every rank, since a distributed checkpoint keeps only one rank's.
    snapshot = Snapshot(manifest={"format": VERSION, "loss_scale": None, "ema_unstarted": None})
    parts.follow_model()
    for part in parts.stateful:
        part.save(snapshot)
    snapshot.manifest["parameters"] = describe_parameters(parts)
    snapshot.manifest["group_settings"] = describe_groups(parts)
    snapshot.manifest["run_settings"] = describe_run(parts.recipe)
    groups = []
    for group, planned in zip(parts.groups, parts.plan.groups, strict=True):
        groups.append(group | {key: list(planned.parameters) for key in ("params", "param_names")})
    # Inside a group, since torch's state-dict helpers keep only these two keys.
    groups[0]["manifest"] = json.dumps(snapshot.manifest)
    if snapshot.buffer_averages:
        groups[0]["buffer_averages"] = snapshot.buffer_averages
    # A distributed checkpoint stores a tuple whole, so it loads whatever the groups are now.
    saved: dict[str, Any] = OrderedDict(state=snapshot.entries, param_groups=tuple(groups))
    saved["format"] = torch.tensor(VERSION)
    if share := share_of(parts):
        vars(saved)["share"] = share  # `torch.save` keeps an attribute; a distributed one does not
        # On a rank that lacks a shard, torch's loader trips over any mapping with no tensor in it.
        if not snapshot.entries and any(table.pieces for table in parts.inventory.tables):
            del saved["state"]
    return saved


def share_of(parts: Parts) -> tuple[int, int] | None:
    """The rank and the number of ranks, where this rank has only a part of the state."""
    is_split = (
        parts.recipe.shards_state
        or any(table.pieces for table in parts.inventory.tables)
        or any(map(is_dtensor, parts.dense.values()))
    )
    size = dist.get_world_size() if is_split else 1
    return (dist.get_rank(), size) if size > 1 else None


def with_every_share(saved: dict[str, Any]) -> dict[str, Any]:
    """On every rank, with `enable_state_sharding`. The first gets a state dict that is whole."""
    own = map_tensors(torch.Tensor.cpu, saved.get("state", {}))
    shares: list[Any] = [{}] * dist.get_world_size()
    dist.gather_object(own, shares if is_first_rank() else None)
    pause_at_exit()
    entries: dict[str, Entry] = {}
    for name, entry in (pair for share in shares for pair in share.items()):
        entries.setdefault(name, {}).update(entry)
    return {**saved, "state": entries} if is_first_rank() else saved


def is_ours(saved: Mapping[str, Any]) -> bool:
    return any("manifest" in group for group in saved.get("param_groups", ()))


def warn_of_losses(parts: Parts) -> None:
    """Of what a state that is taken now would not bring back."""
    if taken := parts.clock.micro_batches:
        warn(
            f"the state is taken after {taken} of the {parts.recipe.window} micro-batches of an "
            "update, and their gradients are not in it: save just after an update"
        )
    if parts.averages and parts.averages.is_swapped_in:
        warn("inside `averaged_weights()` the model has the averages: it will not resume exactly")
    if parts.is_half_applied:
        warn(HALF_APPLIED)
    parts.norm_watch.look()
    for optimizer in (instance.optimizer for instance in parts.instances):
        inner = (held for held in vars(optimizer).values() if isinstance(held, Optimizer))
        has_inner_state = any(other.state and other.state is not optimizer.state for other in inner)
        if has_inner_state or any(isinstance(key, str) for key in optimizer.state):
            name = type(optimizer).__name__
            warn(f"`{name}` keeps state that belongs to no parameter, and that is not saved")


def read_manifest(saved: Mapping[str, Any]) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(saved["param_groups"][0]["manifest"])
        version = max(int(manifest["format"]), int(saved.get("format", 0)))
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
    if manifest["format"] == 1:
        settings = manifest["run_settings"]
        manifest["steps"] = manifest["updates"] * int(settings["gradient_accumulation_steps"])
    return manifest
