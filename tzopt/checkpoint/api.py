"""Saving, loading and importing a model and its optimizer: checked first, and never half done."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import by_rank, fit, format, renaming, restore
from tzopt.checkpoint.base import background_save_of, runner_of
from tzopt.checkpoint.importing import folders
from tzopt.checkpoint.importing.foreign import ForeignOptimizer, Names, states_by_name
from tzopt.checkpoint.importing.reshard import share_sharded
from tzopt.checkpoint.importing.state_import import Imported
from tzopt.checkpoint.soundness import check_is_sound
from tzopt.checkpoint.storage import reader
from tzopt.checkpoint.storage.writer import Writer
from tzopt.checkpoint.weights import Weights, to_store
from tzopt.distributed.failure import NOTHING_LOADED, PARTLY_LOADED, fail_on_all_ranks
from tzopt.distributed.ranks import has_ranks, is_first_rank
from tzopt.model.copying import materialised
from tzopt.model.stages import Model, as_one_model
from tzopt.model.wrappers import plain_name, unwrappings
from tzopt.snapshot import CheckpointError, Snapshot
from tzopt.step.average import Average
from tzopt.torch_internals import state_dict_hooks

logger = logging.getLogger("tzopt")


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer,
    extra: Mapping[str, Any] | None = None,
    *,
    wait: bool = True,
    weights_only: bool = True,
) -> Future[None] | None:
    """Save into the folder or fsspec URL `path`, at any moment. Call it on every rank.

    Whenever the process dies, `path` is the old checkpoint or the new one. `extra` is anything
    else that a resume needs, such as the position in the data; each rank gets its own back. It may
    hold plain data, tensors and numpy's arrays, or with `weights_only=False` anything.

    With `wait=False` it returns a `Future` once the state is copied. The next save, and the end of
    the process, wait for it.
    """
    runner, model = runner_of(optimizer), as_one_model(model)
    _finish_last_save(optimizer)
    writer, average = Writer(path), runner.run.stage(Average)
    with average.swapped_out() if average else nullcontext():
        with writer.failing_together():
            check_is_sound(runner, writer.would_replace)
        with writer.failing_together():
            runner.share_window()
            state: dict[str, Any] = {
                "model": to_store(unwrappings(model)[-1].state_dict()),
                "optimizer": optimizer.state_dict(),
                "extra": (dict(extra or {}),),  # a tuple is stored whole
            }
        with writer.failing_together():
            by_rank.set_apart(state, runner.run)
        if wait:
            writer.write(state, weights_only)
            return None
        return background_save_of(optimizer).start(writer.prepare(state, weights_only))


def load_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | None,
    reset_mismatched: bool = False,
    restart_schedules: bool = False,
    grow_rows: bool = False,
    *,
    names: Mapping[str, str] | None = None,
    weights_only: bool = True,
) -> dict[str, Any]:
    """Load a checkpoint into a freshly built pair, and return its `extra`. Call it on every rank.

    If it is damaged, or names, shapes or optimizers differ, it raises `CheckpointError` before
    anything is written. With `None` for the optimizer, it loads the weights alone.

    `reset_mismatched` leaves the weights that differ as they are, and starts their state afresh.
    `restart_schedules` keeps all state, but counts updates and epochs from 0 again.
    `grow_rows` lets tables and embeddings have more rows than were saved, as does the first.
    `names` gives saved weights, with their state, the names that they have now.
    `weights_only=False` lets the checkpoint call any code, and so is only for one that you trust.
    """
    model, names, grow_rows = as_one_model(model), names or {}, grow_rows or reset_mismatched
    if optimizer is not None:
        _finish_last_save(optimizer)
    with reader.opened(path, weights_only) as tree:
        with fail_on_all_ranks(NOTHING_LOADED):
            apart = by_rank.take_own(tree)
            state = _our_optimizer(tree, path) if optimizer else {}
        weights = Weights(tree, model, names, grow_rows)
        weights.misfits |= {n: m for n, m in apart.misfits.items() if n in weights.misfits}
        reader.verify([weights.saved, tree.get("extra"), state, apart.groups if optimizer else []])
        snapshot = None
        with fail_on_all_ranks(NOTHING_LOADED):
            extra, state = reader.with_small_values([tree.get("extra"), state])
            if optimizer:
                snapshot = _snapshot_of_stored(optimizer, state, apart.groups, weights, names)
                snapshot.misfits |= apart.misfits
                snapshot.restarts_schedules = restart_schedules
        _check_and_load(weights, optimizer, snapshot, reset_mismatched, grow_rows)
    if apart.lost_extras and is_first_rank():
        logger.warning("resuming with rank 0's `extra` everywhere, as the number of ranks differs")
    return extra[0] if isinstance(extra, tuple) else {}


def import_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer,
    updates: int | None = None,
    *,
    names: Names = None,
    reset_mismatched: bool = False,
    restart_schedules: bool = False,
    grow_rows: bool = False,
    weights_only: bool = True,
) -> None:
    """Go on from a run that did not use `tzopt.build`, weights and all. Call it on every rank.

    `path` is a torch.distributed.checkpoint with a model and its optimizers, or one of
    TorchEasyRec's `model.ckpt-N`. `updates` and `names` are as for `Optimizer.import_state`, and
    the others as for `load_checkpoint`. One with tzopt's own state is simply resumed.
    """
    renamed = _renamed(names)
    options = reset_mismatched, restart_schedules, grow_rows
    _finish_last_save(optimizer)
    with reader.opened(path, weights_only) as tree:
        if _our_optimizers(tree) and updates is None and (renamed or not names):
            load_checkpoint(
                path, model, optimizer, *options, names=renamed, weights_only=weights_only
            )
        else:
            import_tree(tree, path, as_one_model(model), optimizer, updates, names, *options)


def import_tree(
    tree: reader.Tree,
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    updates: int | None,
    names: Names,
    reset_mismatched: bool,
    restart_schedules: bool,
    grow_rows: bool,
    takes_state: bool = True,
) -> None:
    """`tree` is the open folder. Without `takes_state`, only weights, averages and counts load."""
    runner, renamed, states = runner_of(optimizer), _renamed(names), None
    reader.verify(tree)
    weights = Weights(tree, model, renamed, grow_rows or reset_mismatched)
    with fail_on_all_ranks(NOTHING_LOADED):
        runner.follow_model()
        run, recipe = runner.run, runner.run.recipe
        if takes_state:
            states = states_by_name(folders.optimizers_in(tree), run.inventory, names)
            states = {n: s for n, s in states.items() if plain_name(n) not in weights.elsewhere}
        steps = folders.steps_in(path) if updates is None else None
        # A fused kernel saves no count, so the age of its moments has to be given.
        rules = (rule for rule in recipe.rules_of("sparse") if rule.optimizer)
        needs_age = any(rule.sparse_spec.counts_steps for rule in rules)
        if updates is None and (steps or not takes_state or (restart_schedules and not needs_age)):
            updates = (steps or 0) // recipe.accumulation_steps
        averages = folders.averages_in(tree, renamed)
        snapshot = Imported(run, states, updates, weights.grown, averages)
        if folders.AVERAGES_COUNT in averages:
            snapshot.values["ema_updates"] = int(averages[folders.AVERAGES_COUNT])
        snapshot.values["steps"] = steps or snapshot.values["steps"]
        snapshot.values["epoch"] = max(folders.epoch_in(path), run.clock.epoch)
        snapshot.restarts_schedules = restart_schedules
    _check_and_load(weights, optimizer, snapshot, reset_mismatched)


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
        restore.refuse_load_among_averages(inventory.model)
        states = states_by_name(source, inventory, names)
    with fail_on_all_ranks(NOTHING_LOADED, is_collective):
        if is_collective:
            share_sharded(states, inventory)
        snapshot = Imported(run, states, updates, grown={}, averages={})
    _check_and_load(None, optimizer, snapshot, reset_mismatched, is_collective=is_collective)


def _check_and_load(
    weights: Weights | None,
    optimizer: Optimizer | None,
    snapshot: Snapshot | None,
    reset_mismatched: bool,
    grow_rows: bool = False,
    is_collective: bool = True,
) -> None:
    """No rank changes anything until all have found that everything fits."""
    of_weights, elsewhere = (weights.misfits, weights.elsewhere) if weights else ({}, set())
    tentatively = runner_of(optimizer).tentatively() if optimizer else nullcontext()
    with tentatively, fail_on_all_ranks(NOTHING_LOADED, is_collective):
        if optimizer and snapshot:
            restore.check(optimizer, snapshot, reset_mismatched, grow_rows, of_weights, elsewhere)
        elif not reset_mismatched:
            fit.refuse_misfits(of_weights)
    with fail_on_all_ranks(PARTLY_LOADED, is_collective):
        if weights:
            weights.load()
        if optimizer and snapshot:
            restore.restore(optimizer, snapshot)


def _finish_last_save(optimizer: Optimizer) -> None:
    background = background_save_of(optimizer)
    with fail_on_all_ranks("the last save has failed"):
        background.finish()


def _renamed(names: Names) -> dict[str, str]:
    return {str(old): new for old, new in names.items()} if isinstance(names, Mapping) else {}


def _our_optimizers(tree: reader.Tree) -> dict[str, reader.Tree]:
    """By key. We store the groups as one value, but torch's helpers make a list of them."""
    found = {}
    for key, branch in tree.items():
        groups = branch.get("param_groups") if isinstance(branch, dict) else None
        is_from_helpers = isinstance(groups, list) and groups and "manifest" in groups[0]
        if is_from_helpers or isinstance(groups, reader.Stored):
            found[key] = branch
    return found


def _our_optimizer(tree: reader.Tree, path: str | os.PathLike[str]) -> reader.Tree:
    found = _our_optimizers(tree)
    if len(found) != 1 and "optimizer" not in found:
        raise CheckpointError(
            f'{os.fspath(path)} has no optimizer from `tzopt.build` under "optimizer". To go on '
            "from another optimizer, use `tzopt.import_checkpoint`; to load the weights alone, "
            "give `None` for the optimizer"
        )
    return found.get("optimizer") or next(iter(found.values()))


def _snapshot_of_stored(
    optimizer: Optimizer,
    state: reader.Tree,
    groups_by_rank: list[reader.Stored],
    weights: Weights,
    names: Mapping[str, str],
) -> Snapshot:
    """Its large tensors stay on the disk until a stage reads them into its own."""
    if state_dict_hooks(optimizer, "load_state_dict_pre"):  # which may look at any of them
        state = materialised(state)
    elif isinstance(state["param_groups"], list):
        state["param_groups"] = materialised(state["param_groups"])
    snapshot, run = restore.snapshot_of(optimizer, state), runner_of(optimizer).run
    renaming.rename(snapshot, names)
    values, trained = snapshot.values, run.names.values()
    with_state = (name for name in snapshot.entries if plain_name(name) not in weights.elsewhere)
    needed = {*trained, *fit.untrained_names(run), *with_state}
    for groups in groups_by_rank:  # pipeline stages may have had other layers than now
        if needed - {*values["parameters"], *values["untrained"]}:
            other = format.from_state_dict(reader.with_small_values({"param_groups": groups}), run)
            renaming.rename(other, names)
            renaming.join(snapshot, other)
    # One that it has the weight of, but no state for, was frozen then.
    saved = set(map(plain_name, weights.saved))
    values["untrained"] += [name for name in trained if plain_name(name) in saved]
    return snapshot
