"""The one restore: a snapshot from any source is checked once, and then handed to the stages."""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import fit, format
from tzopt.checkpoint.aliasing import refuse_overwritten
from tzopt.checkpoint.base import held_states_of, runner_of
from tzopt.checkpoint.importing.conversion import take_back_keys
from tzopt.checkpoint.importing.state_import import Imported
from tzopt.diagnostics import listing
from tzopt.distributed.ranks import is_first_rank
from tzopt.model.wrappers import plain_name
from tzopt.planning import GivenGroup
from tzopt.snapshot import CheckpointError, Snapshot, plain
from tzopt.step.average import shows_averages
from tzopt.step.run import Run
from tzopt.step.runner import StepRunner
from tzopt.step.saved_groups import changes, settings_of
from tzopt.torch_internals import state_dict_hooks

logger = logging.getLogger("tzopt")

_USE_DCP = (
    "sharded state is saved and loaded on every rank, with `tzopt.save_checkpoint` and "
    "`tzopt.load_checkpoint` or with torch.distributed.checkpoint"
)


def refuse_load_among_averages(model: nn.Module) -> None:
    if shows_averages(model):
        raise CheckpointError("leaving `averaged_weights()` would undo this load: load outside it")


def snapshot_of(optimizer: Optimizer, state: Mapping[str, Any]) -> Snapshot:
    """That of one of our state dicts."""
    runner = runner_of(optimizer)
    refuse_overwritten(state := state.get(format.NESTED, state))
    state = copy.copy(state)
    for hook in state_dict_hooks(optimizer, "load_state_dict_pre"):
        state = hook(optimizer, state) or state
    runner.follow_model()
    snapshot = format.from_state_dict(state, runner.run)
    if (share := snapshot.share) and tuple(share) != format.share_of(runner.run):
        raise CheckpointError(f"this is only rank {share[0]}'s share of {share[1]}: {_USE_DCP}")
    take_back_keys(snapshot)
    return snapshot


def check(
    optimizer: Optimizer,
    snapshot: Snapshot,
    reset_mismatched: bool,
    grow_rows: bool,
    of_weights: fit.Misfits,
    elsewhere: Collection[str],
) -> None:
    """Raise unless `restore` will succeed. Other ranks have the parameters `elsewhere`.

    It may add the saved run's groups, so call it inside the runner's `tentatively()`.
    """
    runner = runner_of(optimizer)
    refuse_load_among_averages(runner.run.inventory.model)
    if not isinstance(snapshot, Imported):  # which was made to fit
        _fit_to_model(runner, snapshot, grow_rows, elsewhere)
    if not reset_mismatched:
        fit.refuse_misfits(snapshot.misfits | of_weights)
    snapshot.fresh.update(snapshot.misfits)
    wanted = set(runner.run.names.values()) - snapshot.fresh
    snapshot.entries = {name: entry for name, entry in snapshot.entries.items() if name in wanted}
    if missing := runner.find_missing(snapshot):
        raise CheckpointError(
            f"{listing(missing)} are missing or cut short. If this is one rank's share: {_USE_DCP}"
        )


def _fit_to_model(
    runner: StepRunner, snapshot: Snapshot, grow_rows: bool, elsewhere: Collection[str]
) -> None:
    """Find its misfits, and what starts afresh."""
    _catch_up_with(snapshot, runner)
    misfits = fit.find_misfits(runner.run, snapshot.values, elsewhere)
    snapshot.grown = fit.take_grown(misfits) if grow_rows else ()
    snapshot.misfits = misfits | snapshot.misfits
    described, trained = snapshot.values["parameters"], set(runner.run.names.values())
    # Another stage of a pipeline may have state under the name of a parameter that was frozen here.
    strays = snapshot.entries.keys() - {*described, *trained, *snapshot.values["untrained"]}
    if strays := {name for name in strays if plain_name(name) not in elsewhere}:
        raise CheckpointError(
            f"the checkpoint is damaged: {listing(strays)} are not in its manifest"
        )
    snapshot.fresh = trained - described.keys()
    _check_window(snapshot, runner.run)


def _check_window(snapshot: Snapshot, run: Run) -> None:
    if (window := snapshot.values.get("window")) is None:
        return
    gradients = f"the gradients of {window['micro_batches']} micro-batches"
    if not run.recipe.accumulates:
        snapshot.notes.append(f"without {gradients}, since the config no longer accumulates")
    elif not window["is_whole"]:
        message = f"the checkpoint has {gradients}, which this way of loading does not read"
        run.recipe.warn("lost-state", message, "use `tzopt.load_checkpoint`")
    else:
        return
    del snapshot.values["window"]


def _catch_up_with(snapshot: Snapshot, runner: StepRunner) -> None:
    """The saved run may have thawed parameters and added groups, which this one will do later."""
    run, values = runner.run, snapshot.values
    by_name = {names[0]: parameter for parameter, names in run.inventory.names.items()}
    saved = {name for name in values["parameters"] if snapshot.share or name in snapshot.entries}
    thawed = {n for n in fit.untrained_names(run) if n in saved and not by_name[n].requires_grad}
    grouped = {parameter for group in run.given if group.is_added for parameter in group.parameters}
    added = []
    for names, options in values["added_groups"]:
        if parameters := [by_name[n] for n in names if n in by_name and by_name[n] not in grouped]:
            as_given = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
            added.append(GivenGroup(parameters, as_given, is_added=True))
            thawed.update(names)
            grouped.update(parameters)  # the manifests of several ranks may each have it
    if thawed or added:
        runner.replan(added, thawed)


def restore(optimizer: Optimizer, snapshot: Snapshot) -> None:
    runner = runner_of(optimizer)
    run = runner.run
    tables = {table.facts.parameter for table in run.inventory.tables}
    held_states_of(optimizer).spare(snapshot.entries, tables)
    runner.load(snapshot)
    optimizer.param_groups = run.param_groups  # Lightning's finetuning puts copies there
    if isinstance(snapshot, Imported):
        verb, notes, hooks = "importing", [*snapshot.differences(), *snapshot.notes], []
    else:
        verb, notes = "resuming", [*_edits(snapshot, run), *snapshot.notes]
        hooks = state_dict_hooks(optimizer, "load_state_dict_post")
    if snapshot.misfits:
        notes.append(f"without the saved state of:\n{fit.list_misfits(snapshot.misfits)}")
    for note in dict.fromkeys(notes) if is_first_rank() else ():
        logger.warning("%s %s", verb, note)
    for hook in hooks:
        hook(optimizer)


def _edits(snapshot: Snapshot, run: Run) -> Iterator[str]:
    """How the config differs from the saved run's."""
    for change in changes(snapshot.values["settings"], plain(dict(run.recipe.settings))):
        yield f"with the config's {change}"
    if frozen := [n for n in fit.untrained_names(run) if n in snapshot.values["parameters"]]:
        yield f"without the saved state of {listing(frozen)}, which are frozen now"
    for group in run.groups:
        # By the rule's name, so that its groups do not each repeat a change.
        prefix, settings = f"with the config's `{group.planned.rule.name}`", settings_of(group)
        names = run.names_in(group)
        sources = {id(saved): saved for name in names if (saved := snapshot.group_of([name]))}
        for saved in sources.values():
            yield from (
                f"{prefix} {change}" for change in changes(saved.values["settings"], settings)
            )
        if snapshot.restarts_schedules or not (saved := snapshot.group_of(names)):
            continue
        old_rate, rate = float(saved.options["lr"]), float(group.options["lr"])
        if rate != old_rate:
            yield f"{prefix} next rate: {old_rate:g} -> {rate:g}"
        if saved.values["settings"]["lr"] == settings["lr"]:
            continue
        edit = f"the config has a new `lr` for `{group.planned.name}`"
        if "initial_lr" in saved.options:
            message = f"{edit}, but your scheduler's saved `base_lrs` would bring the old rate back"
            run.recipe.warn("no-effect", message, "change those too")
        elif rate == old_rate != 0:
            message = f"{edit}, but its schedule has a rate of its own here, {rate:g}"
            run.recipe.warn("no-effect", message, "edit that")
