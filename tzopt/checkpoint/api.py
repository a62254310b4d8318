"""Saving, loading and importing a model and its optimizer: checked first, and never half done."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import format
from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.fit import refuse_misfits
from tzopt.checkpoint.importing import folders
from tzopt.checkpoint.importing.foreign import ForeignOptimizer, Names, states_by_name
from tzopt.checkpoint.importing.reshard import share_sharded
from tzopt.checkpoint.importing.state_import import StateImport
from tzopt.checkpoint.restore import check, refuse_load_among_averages, restore, snapshot_of
from tzopt.checkpoint.storage import reader
from tzopt.checkpoint.storage.writer import write
from tzopt.checkpoint.weights import Weights
from tzopt.diagnostics import listing
from tzopt.distributed.failure import NOTHING_LOADED, PARTLY_LOADED, fail_on_all_ranks
from tzopt.distributed.ranks import has_ranks
from tzopt.model.copying import materialised
from tzopt.model.tensors import local
from tzopt.model.wrappers import plain_name, unwrappings
from tzopt.snapshot import CheckpointError, Snapshot
from tzopt.step.run import Run
from tzopt.torch_internals import state_dict_hooks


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
    run = runner_of(optimizer).run
    with fail_on_all_ranks(f"nothing was saved in {os.fspath(path)}"):
        _warn_of_ruined_weights(run)
        state = {
            "model": unwrappings(model)[-1].state_dict(),
            "optimizer": optimizer.state_dict(),
            "extra": (dict(extra or {}),),  # a tuple is stored whole
        }
    write(path, state)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None,
    reset_mismatched: bool = False,
    restart_schedules: bool = False,
    grow_rows: bool = False,
) -> dict[str, Any]:
    """Load a checkpoint into a freshly built pair, and return its `extra`. Call it on every rank.

    If it is damaged, or names, shapes or optimizers differ, it raises `CheckpointError` before
    anything is written. With `None` for the optimizer, it loads the weights alone.

    `reset_mismatched` leaves the weights that differ as they are, and starts their state afresh.
    `restart_schedules` keeps all state, but counts updates and epochs from 0 again.
    `grow_rows` lets tables and embeddings have more rows than were saved.
    """
    if optimizer is not None:
        runner_of(optimizer)
    grow_rows, snapshot = grow_rows or reset_mismatched, None
    with reader.opened(path) as tree:
        with fail_on_all_ranks(NOTHING_LOADED):
            refuse_load_among_averages(model)
            weights = Weights(tree, model, grow_rows)
            rest = {"extra": tree.get("extra", ({},))}
            if optimizer is not None:
                rest["optimizer"] = _our_optimizer(tree, path)
        reader.verify([weights.saved, rest])

        with fail_on_all_ranks(NOTHING_LOADED):
            rest = reader.with_small_values(rest)
            if optimizer is not None:
                snapshot = _snapshot_of_stored(optimizer, rest["optimizer"], weights, grow_rows)
                snapshot.restarts_schedules = restart_schedules
                check(optimizer, snapshot, reset_mismatched, weights.misfits)
            elif not reset_mismatched:
                refuse_misfits(weights.misfits)
        with fail_on_all_ranks(PARTLY_LOADED):
            weights.load()
            if optimizer is not None and snapshot:
                restore(optimizer, snapshot)
    return rest["extra"][0] if isinstance(rest["extra"], tuple) else {}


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
    runner = runner_of(optimizer)
    with reader.opened(path) as tree:
        if _has_our_optimizer(tree) and updates is None and names is None:
            load_checkpoint(path, model, optimizer, reset_mismatched)
            return
        reader.verify(tree)
        with fail_on_all_ranks(NOTHING_LOADED):
            refuse_load_among_averages(model)
            runner.follow_model()
            weights = Weights(tree, model, grow_rows=False)
            states = states_by_name(folders.optimizers_in(tree), runner.run.inventory, names)
            if any(misfit.has_grown for misfit in weights.misfits.values()):
                raise CheckpointError(
                    "an embedding has more rows than were saved: import into a model of the old "
                    "size, save that, and load it with `grow_rows=True`"
                )
            importing = StateImport(runner.run, states, updates)
            snapshot = importing.snapshot(folders.averages_in(tree), folders.epoch_in(path))
            check(optimizer, snapshot, reset_mismatched, weights.misfits)
        with fail_on_all_ranks(PARTLY_LOADED):
            weights.load()
            restore(optimizer, snapshot, importing.notes)


def import_state(
    optimizer: Optimizer,
    source: ForeignOptimizer | Sequence[ForeignOptimizer],
    updates: int | None,
    names: Names,
    reset_mismatched: bool,
) -> None:
    runner = runner_of(optimizer)
    runner.follow_model()
    run, inventory = runner.run, runner.run.inventory
    is_shared = bool(inventory.tables or inventory.ddp_wrappers or format.share_of(run))
    is_collective = has_ranks() and is_shared
    with fail_on_all_ranks(NOTHING_LOADED, is_collective):
        refuse_load_among_averages(inventory.model)
        states = states_by_name(source, inventory, names)
    if is_collective:
        with fail_on_all_ranks(NOTHING_LOADED):
            share_sharded(states, inventory)
    with fail_on_all_ranks(NOTHING_LOADED, is_collective):
        importing = StateImport(run, states, updates)
        snapshot = importing.snapshot(averages={}, epoch=0)
        check(optimizer, snapshot, reset_mismatched, of_weights={})
    with fail_on_all_ranks(PARTLY_LOADED, is_collective):
        restore(optimizer, snapshot, importing.notes)


def _has_our_optimizer(tree: reader.Tree) -> bool:
    """Only we store the groups as one value."""
    saved = tree.get("optimizer")
    return isinstance(saved, dict) and isinstance(saved.get("param_groups"), reader.Stored)


def _our_optimizer(tree: reader.Tree, path: str | os.PathLike[str]) -> Any:
    if not _has_our_optimizer(tree):
        raise CheckpointError(
            f'{os.fspath(path)} has no optimizer from `tzopt.build` under "optimizer". To go on '
            "from another optimizer, use `tzopt.import_checkpoint`; to load the weights alone, "
            "give `None` for the optimizer"
        )
    return tree["optimizer"]


def _snapshot_of_stored(
    optimizer: Optimizer, state: reader.Tree, weights: Weights, grow_rows: bool
) -> Snapshot:
    """Its large tensors stay on the disk until a stage reads them into its own."""
    if state_dict_hooks(optimizer, "load_state_dict_pre"):  # which may look at any of them
        state = materialised(state)
    return snapshot_of(optimizer, state, grow_rows, in_model=set(map(plain_name, weights.saved)))


@torch.no_grad()
def _warn_of_ruined_weights(run: Run) -> None:
    # A sum needs no memory, and is NaN if any of its terms is.
    suspects = (weight for weight in run.dense if local(weight).sum().isnan())
    if ruined := [run.names[weight] for weight in suspects if local(weight).isnan().any()]:
        message = f"this checkpoint has NaN in {listing(ruined, 4)}"
        run.recipe.warn("nonfinite", message, "keep an earlier one")
