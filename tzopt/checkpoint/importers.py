"""Coming in with a run under way: from live optimizers, their state dicts, or their folders."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import reader
from tzopt.checkpoint.files import has_our_optimizer, load_checkpoint
from tzopt.checkpoint.folder import local_folder
from tzopt.checkpoint.foreign import Names, Source, kept_by_name
from tzopt.checkpoint.format import share_of
from tzopt.checkpoint.manifest import refuse_mismatches
from tzopt.checkpoint.scattered import share_sharded
from tzopt.checkpoint.takeover import Takeover
from tzopt.checkpoint.together import together
from tzopt.checkpoint.weights import Weights
from tzopt.model.shards import has_ranks
from tzopt.runtime.averages import refuse_load_among_averages
from tzopt.runtime.parts import Parts, parts_of, publish_state
from tzopt.stateful import NOTHING_LOADED, PARTLY_LOADED, CheckpointError


def import_state(
    parts: Parts,
    source: Source | Sequence[Source],
    updates: int | None,
    names: Names,
    reset_mismatched: bool,
) -> None:
    inventory = parts.inventory
    is_collective = has_ranks() and bool(
        inventory.tables or inventory.ddp_wrappers or share_of(parts)
    )
    with together(NOTHING_LOADED, is_collective):
        refuse_load_among_averages(parts.inventory.model)
        kept = kept_by_name(source, parts.inventory, names)
    if is_collective:
        with together(NOTHING_LOADED):
            share_sharded(kept)
    with together(NOTHING_LOADED, is_collective):
        takeover = Takeover(parts, kept, updates)
        if not reset_mismatched:
            refuse_mismatches(takeover.misfits)
    with together(PARTLY_LOADED, is_collective):
        takeover.apply(averages={})


def import_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    updates: int | None = None,
    *,
    names: Names = None,
    reset_mismatched: bool = False,
) -> None:
    """Go on from a run that did not use `tzopt.build`, weights and all. Call it on every rank.

    `path` is a torch.distributed.checkpoint with a model and its optimizers, or one of
    TorchEasyRec's `model.ckpt-N`. The other arguments are those of `Optimizer.import_state`.
    One with tzopt's own state is simply resumed.
    """
    parts = parts_of(optimizer)
    with reader.opened(path) as tree:
        if has_our_optimizer(tree) and updates is None and names is None:
            load_checkpoint(path, model, optimizer, reset_mismatched)
            return
        reader.verify(tree)
        with together(NOTHING_LOADED):
            refuse_load_among_averages(model)
            weights = Weights(tree, model)
            if not (states := reader.with_small_values(list(_optimizers_in(tree)))):
                states = [{"state": {}}]  # plain SGD's leaves no trace
            reads: reader.Reads = []
            for state in states:  # a plugin may keep tensors there
                state["param_groups"] = reader.make_room(state.get("param_groups", []), None, reads)
            reader.read(reads)
            takeover = Takeover(parts, kept_by_name(states, parts.inventory, names), updates)
            if any("grow_rows" in reason for reason in weights.misfits.values()):
                raise CheckpointError(
                    "an embedding has more rows than were saved: import into a model of the old "
                    "size, save that, and load it with `grow_rows=True`"
                )
            if not reset_mismatched:
                refuse_mismatches(takeover.misfits | weights.misfits)
            averages, epoch = _torcheasyrecs_averages(tree), _torcheasyrecs_epoch(path)
        with together(PARTLY_LOADED):
            weights.load()
            parts.clock.epoch = max(parts.clock.epoch, epoch)
            takeover.apply(averages)
    publish_state(optimizer)


def _optimizers_in(tree: Any) -> Iterator[reader.Tree]:
    """Whatever has the form of an optimizer's state dict."""
    if isinstance(tree, dict):
        state = tree.get("state")
        has_entries = isinstance(state, dict) and all(
            isinstance(entry, dict) and not {"state", "param_groups"} & entry.keys()
            for entry in state.values()
        )
        if has_entries or "param_groups" in tree:
            yield tree
            return
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _optimizers_in(branch)


def _torcheasyrecs_averages(tree: reader.Tree) -> dict[str, Any]:
    averages = reader.with_small_values(tree.get("dense_ema", {}))
    return averages if averages.get("__n_averaged__") else {}


def _torcheasyrecs_epoch(path: str | os.PathLike[str]) -> int:
    file = local_folder(path) / "dataloader_state.json"
    return int(json.loads(file.read_bytes()).get("__epochs_completed__", 0)) if file.exists() else 0
