"""Another optimizer's state as a snapshot, which the one restore then takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.optimizer import Shape
from tzopt.checkpoint.fit import describe_parameters
from tzopt.checkpoint.importing import conversion
from tzopt.checkpoint.importing.folders import AVERAGES_COUNT
from tzopt.checkpoint.importing.foreign import ForeignState
from tzopt.dense.plugin import PluginInstance
from tzopt.diagnostics import listing
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import KERNEL_OPTIONS, ParamGroup
from tzopt.resolve.rule import Rule
from tzopt.snapshot import CheckpointError, Entry, Misfit, SavedGroup, Snapshot, escaped
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run
from tzopt.step.saved_groups import settings_of

_NOT_SETTINGS = (*KERNEL_OPTIONS, "initial_lr")


class StateImport:
    def __init__(
        self, run: Run, states: Mapping[str, ForeignState] | None, updates: int | None
    ) -> None:
        """With None for `states`, every parameter is meant to start afresh."""
        self._run, self._states, self._expects_state = run, states or {}, states is not None
        self._described = describe_parameters(run)
        dense = run.stage(DenseUpdate)
        self._plugins = {
            g: plugin for plugin in (dense.plugins if dense else ()) for g in plugin.groups
        }
        steps = (conversion.step_of(foreign.state) for foreign in self._states.values())
        self._steps = [step for step in steps if step is not None]
        self._updates = _clock(updates, self._steps)
        self._has_averages = False

    def snapshot(
        self, averages: Mapping[str, Any], epoch: int, grown: Mapping[str, Shape]
    ) -> Snapshot:
        """`averages` are of dense weights. `grown` has the old shapes of embeddings."""
        run, snapshot = self._run, Snapshot(grown=grown)
        self._grown = grown
        steps = self._updates * run.recipe.accumulation_steps
        snapshot.values = {
            "updates": self._updates,
            "steps": steps,
            "epoch": max(epoch, run.clock.epoch),
        }
        for name, foreign in self._states.items():
            if (
                name not in self._described
                and foreign.state
                and conversion.step_of(foreign.state) != 0
            ):
                snapshot.misfits[name] = Misfit("has state, but is not trained here")
        for group in run.groups:
            for parameter, name in zip(group.parameters, run.names_in(group), strict=True):
                try:
                    snapshot.entries[name] = self._entry(group, parameter, name)
                except conversion.Unconvertible as error:
                    snapshot.misfits[name] = Misfit(str(error))
            if group in self._plugins:
                self._add_plugins_group(snapshot, group, self._plugins[group])
        tables = (table.facts.parameter for table in run.inventory.tables)
        snapshot.fresh = {name for name in tables if "started" in snapshot.entries.get(name, ())}
        self._add_averages(snapshot, averages)
        return snapshot

    def _entry(self, group: LiveGroup, parameter: Tensor, name: str) -> Entry:
        described, foreign = self._described[name], self._states.get(name)
        if foreign is None or not foreign.state:
            self._check_may_lack_state(name)
            return {"started": False}
        rule, shape = group.planned.rule, self._grown.get(name, tuple(described["shape"]))
        step = conversion.step_of(foreign.state)
        # A fused kernel saves none. Its moments are as old as the others, whatever the clock.
        step = max([self._updates, *self._steps]) if step is None else step
        if name in self._grown and (group in self._plugins or described["column_shards"] > 1):
            raise conversion.Unconvertible("has grown, which its state cannot")
        if rule.side == "sparse":
            entry = conversion.for_table(rule, shape, foreign.state, described["column_shards"])
            return entry | ({"step": step} if rule.sparse_spec.counts_steps else {})
        if plugin := self._plugins.get(group):
            sketch = plugin.sketch_like(parameter, foreign.state)
            entry = conversion.for_dense(rule, shape, foreign.state, parameter, sketch)
            return {escaped(key): value for key, value in entry.items()}
        entry = conversion.for_dense(rule, shape, foreign.state, parameter, None)
        return entry | ({"step": torch.tensor(step)} if rule.dense_spec.step_bytes else {})

    def _check_may_lack_state(self, name: str) -> None:
        if not (self._expects_state and self._described[name]["state"]):
            return
        if name not in self._states:
            raise conversion.Unconvertible("not in the imported state")
        # torch makes state at the first gradient. Plain SGD and fused kernels never do.
        options = self._states[name].options
        makes_state = len(options) > 1 and ("dampening" not in options or options["momentum"])
        if not (makes_state and any(foreign.state for foreign in self._states.values())):
            raise conversion.Unconvertible(
                "has no state, as under plain SGD or before the first step"
            )

    def _add_plugins_group(
        self, snapshot: Snapshot, group: LiveGroup, plugin: PluginInstance
    ) -> None:
        """Some keep state in their groups or attributes. What is no argument is not a setting."""
        settings = {*plugin.argument_names, *_NOT_SETTINGS, "lr"}
        fitting = (n for n in self._run.names_in(group) if n not in snapshot.misfits)
        names = [name for name in fitting if "started" not in snapshot.entries[name]]
        if not names:
            return
        foreign = self._states[names[0]]
        options = {key: value for key, value in foreign.options.items() if key not in settings}
        values = {"settings": settings_of(group), "scheduled": []}
        if foreign.class_name == type(plugin.optimizer).__name__:
            values["attributes"] = {
                k: v for k, v in foreign.attributes.items() if k not in settings
            }
        snapshot.groups.append(SavedGroup(names, options, values))

    def _add_averages(self, snapshot: Snapshot, averages: Mapping[str, Any]) -> None:
        shapes = {self._run.names[parameter]: parameter.shape for parameter in self._run.dense}
        taken = [
            n
            for n in shapes
            if n in averages and averages[n].shape == self._grown.get(n, shapes[n])
        ]
        for name in taken:
            snapshot.entries.setdefault(name, {})["ema"] = averages[name]
        snapshot.values["ema_unstarted"] = sorted(shapes.keys() - taken)
        snapshot.values["ema_updates"] = int(averages.get(AVERAGES_COUNT, bool(taken)))
        self._has_averages = bool(averages)

    def notes(self) -> Iterator[str]:
        """For the log, once the snapshot is loaded."""
        run = self._run
        for group in run.groups:
            rule = group.planned.rule
            for name in (name for name in run.names_in(group) if name in self._states):
                for change in _changes(self._states[name], group.options, rule):
                    yield f"with the config's `{rule.name}` {change}"
        sparse = (g.planned.rule for g in run.groups if g.planned.rule.side == "sparse")
        has_moments = self._states and any(rule.sparse_spec.counts_steps for rule in sparse)
        if has_moments and not (self._updates or self._steps):
            yield "tables' moments without their age: give `updates`, and restart the schedules"
        if run.recipe.plateaus:
            yield "no plateau's history: it starts from `lr`, with no cut"
        if run.recipe.averaging and not self._has_averages:
            yield "no averages: those of `ema` start at the next update"
        if not run.clock.epoch and run.recipe.needs_epochs:
            yield "in epoch 0: call `optimizer.end_epoch()` once for each epoch that is done"


def _clock(updates: int | None, steps: list[int]) -> int:
    if updates is None and not steps:
        raise CheckpointError(
            "the state has no step count, and the schedules need one: give `updates`, the number "
            "of updates so far"
        )
    if updates is not None and (updates != int(updates) or updates < 0):
        raise CheckpointError(f"`updates` is {updates}: give the number of updates so far")
    return max(steps) if updates is None else int(updates)


def _changes(foreign: ForeignState, group: ParamGroup, rule: Rule) -> Iterator[str]:
    ours, is_torchs = rule.optimizer_class.rpartition(".")[2], "torch.optim" in rule.optimizer_class
    if foreign.class_name and foreign.class_name.removeprefix("Sparse").lower() not in ours.lower():
        yield f"optimizer: {foreign.class_name} -> {ours}"
    elif is_torchs and len(foreign.options) > 1:
        lacking = rule.spec.options(rule.settings).keys() - {*foreign.options, *_NOT_SETTINGS}
        if lacking:
            yield f"optimizer: {ours}, where the old one had no {listing(sorted(lacking))}"
    if "beta1" in group and "beta2" in group:
        group = group | {"betas": (group["beta1"], group["beta2"])}
    for key, old in foreign.options.items():
        if key in _NOT_SETTINGS:
            continue
        if key in group and not _is_close(old, group[key]):
            yield f"{'next rate' if key == 'lr' else key}: {old} -> {group[key]}"
        elif key not in group and isinstance(old, int | float) and old:
            yield f"optimizer, which has no {key}: it was {old}"


def _is_close(old: Any, new: Any) -> bool:
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_is_close, old, new))
    try:
        return math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-15)
    except (TypeError, ValueError, RuntimeError):
        return repr(old) == repr(new)
