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
from tzopt.checkpoint.importing.foreign import ForeignState
from tzopt.dense.plugin import PluginInstance
from tzopt.diagnostics import listing
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import KERNEL_OPTIONS, ParamGroup
from tzopt.resolve.rule import Rule
from tzopt.snapshot import CheckpointError, Entry, Misfit, SavedGroup, Snapshot
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run
from tzopt.step.saved_groups import settings_of

_NOT_SETTINGS = (*KERNEL_OPTIONS, "initial_lr")


class Imported(Snapshot):
    def __init__(
        self,
        run: Run,
        states: Mapping[str, ForeignState] | None,
        updates: int | None,
        grown: Mapping[str, Shape],
        averages: Mapping[str, Any],
    ) -> None:
        """With None for `states`, every parameter is meant to start afresh.

        `grown` has the old shapes of embeddings. `averages` are of dense weights.
        """
        super().__init__(grown=grown)
        self._run, self._states, self._expects_state = run, states or {}, states is not None
        self._described, self._old_shapes = describe_parameters(run), grown
        steps = {name: conversion.step_of(foreign.state) for name, foreign in self._states.items()}
        counts = [step for step in steps.values() if step is not None]
        updates = _clock(updates, counts)
        self.values["updates"], self.values["epoch"] = updates, run.clock.epoch
        self.values["steps"] = updates * run.recipe.accumulation_steps
        # A fused kernel saves no count. Its moments are as old as the others, whatever the clock.
        self._age, self._knows_age = max([updates, *counts]), bool(updates or counts)
        for name, foreign in self._states.items():
            if name not in self._described and foreign.state and steps[name] != 0:
                self.misfits[name] = Misfit("has state, but is not trained here")
        dense = run.stage(DenseUpdate)
        plugins = {g: plugin for plugin in (dense.plugins if dense else ()) for g in plugin.groups}
        for group in run.groups:
            for parameter in group.parameters:
                name = run.names[parameter]
                try:
                    self.entries[name] = self._entry(parameter, group, plugins.get(group))
                except conversion.Unconvertible as error:
                    self.misfits[name] = Misfit(str(error))
            if group in plugins:
                self._add_plugins_group(group, plugins[group])
        tables = (table.facts.parameter for table in run.inventory.tables)
        self.fresh = {name for name in tables if "started" in self.entries.get(name, ())}
        self._add_averages(averages)

    def _entry(self, parameter: Tensor, group: LiveGroup, plugin: PluginInstance | None) -> Entry:
        name, rule = self._run.names[parameter], group.planned.rule
        if name not in self._states or not (state := self._states[name].state):
            self._check_may_lack_state(name)
            return {"started": False}
        shape = self._old_shapes.get(name, tuple(self._described[name]["shape"]))
        column_shards = self._described[name]["column_shards"]
        if name in self.grown and (plugin or column_shards > 1):
            raise conversion.Unconvertible("has grown, which its state cannot")
        if plugin:
            sketch = plugin.sketch_like(parameter, state)
            return conversion.for_plugin(rule, shape, state, parameter, sketch)
        step = conversion.step_of(state)
        step = self._age if step is None else step
        if rule.side == "sparse":
            entry = conversion.for_table(rule, shape, state, column_shards)
            return entry | ({"step": step} if rule.sparse_spec.counts_steps else {})
        entry = conversion.for_dense(rule, shape, state, parameter)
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

    def _add_plugins_group(self, group: LiveGroup, plugin: PluginInstance) -> None:
        """Some keep state in their groups or attributes. What is no argument is not a setting."""
        settings = {*plugin.argument_names, *_NOT_SETTINGS, "lr"}
        fitting = (name for name in self._run.names_in(group) if name not in self.misfits)
        names = [name for name in fitting if "started" not in self.entries[name]]
        if not names:
            return
        foreign = self._states[names[0]]
        options = {key: value for key, value in foreign.options.items() if key not in settings}
        attributes = {k: value for k, value in foreign.attributes.items() if k not in settings}
        values = {"settings": settings_of(group), "scheduled": []}
        if foreign.class_name == type(plugin.optimizer).__name__:
            values["attributes"] = attributes
        self.groups.append(SavedGroup(names, options, values))

    def _add_averages(self, averages: Mapping[str, Any]) -> None:
        shapes = {self._run.names[parameter]: parameter.shape for parameter in self._run.dense}
        saved = shapes.keys() & averages.keys()
        taken = {n for n in saved if averages[n].shape == self._old_shapes.get(n, shapes[n])}
        for name in taken:
            self.entries.setdefault(name, {})["ema"] = averages[name]
        self.values["ema_unstarted"] = sorted(shapes.keys() - taken)
        self.values["ema_updates"] = int(bool(taken))
        self._has_averages = bool(averages)

    def differences(self) -> Iterator[str]:
        """From the old run, for the log, once the snapshot is loaded."""
        run = self._run
        for group in run.groups:
            rule = group.planned.rule
            for name in (name for name in run.names_in(group) if name in self._states):
                for change in _changes(self._states[name], group.options, rule):
                    yield f"with the config's `{rule.name}` {change}"
        sparse = (g.planned.rule for g in run.groups if g.planned.rule.side == "sparse")
        has_moments = self._states and any(rule.sparse_spec.counts_steps for rule in sparse)
        if has_moments and not self._knows_age:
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
