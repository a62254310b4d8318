"""Going on from another optimizer's state: all of it or none."""

from __future__ import annotations

import copy
import inspect
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tzopt.checkpoint import conversion, reader
from tzopt.checkpoint.foreign import Kept
from tzopt.checkpoint.lent import spare_lent
from tzopt.checkpoint.manifest import Reasons, describe_parameters, list_reasons
from tzopt.checkpoint.scattered import Scattered, copy_overlap
from tzopt.diagnostics import listing
from tzopt.model.shards import is_first_rank
from tzopt.resolve.rule import Rule
from tzopt.runtime.dense import DenseInstance
from tzopt.runtime.dense_state import DenseState
from tzopt.runtime.groups import ParamGroup
from tzopt.runtime.parts import Parts
from tzopt.runtime.step import forget_run
from tzopt.stateful import CheckpointError, Entry, Snapshot
from tzopt.tables.state import TableState

logger = logging.getLogger("tzopt")

_NOT_SETTINGS = ("fused", "foreach", "capturable", "differentiable", "initial_lr")


class Takeover:
    """Making it changes nothing."""

    def __init__(self, parts: Parts, kept: Mapping[str, Kept], updates: int | None) -> None:
        self._parts, self._kept = parts, kept
        self._entries: dict[str, Entry] = {}
        self.misfits: Reasons = {}
        self._convert()
        steps = (conversion.step_of(own.state) for own in kept.values())
        self._steps = [step for step in steps if step is not None]
        self.updates = _clock(updates, self._steps)

    def _convert(self) -> None:
        parts, described = self._parts, describe_parameters(self._parts)
        plugins = {p: i for i in parts.instances if i.spec.is_plugin for p in i.parameters}
        for name, own in self._kept.items():
            if name not in described and own.state and conversion.step_of(own.state) != 0:
                self.misfits[name] = "has state, but is not trained here"
        has_stepped = any(own.state for own in self._kept.values())
        for assignment in (a for a in parts.plan.assignments if a.name in described):
            name, needs_state = assignment.name, bool(described[assignment.name]["state"])
            state = self._kept[name].state if name in self._kept else None
            if needs_state and state is None:
                self.misfits[name] = "not in the imported state"
            elif needs_state and not state and not (has_stepped and self._may_be_unused(name)):
                self.misfits[name] = "has no state, as under plain SGD or before the first step"
            elif state:
                try:
                    if name in parts.dense:
                        weight = parts.dense[name]
                        sketch = (
                            plugins[weight].moments.sketch(weight) if weight in plugins else None
                        )
                        entry = conversion.for_dense(assignment, state, weight, sketch)
                    else:
                        shards = described[name]["column_shards"]
                        entry = conversion.for_table(assignment, state, shards)
                    self._entries[name] = entry
                except conversion.Misfit as misfit:
                    self.misfits[name] = str(misfit)

    def _may_be_unused(self, name: str) -> bool:
        """torch makes state at the first gradient. Plain SGD and fused kernels never do."""
        options = self._kept[name].options
        return len(options) > 1 and ("dampening" not in options or options["momentum"])

    @torch.no_grad()
    def apply(self, averages: Mapping[str, Any]) -> None:
        """`averages` are those of the dense weights that have one."""
        parts = self._parts
        spare_lent(parts, {})
        forget_run(parts)
        for part in parts.stateful:
            part.reset(set(parts.names.values()))
        parts.masters.load(Snapshot())
        parts.plateaus.restart()
        self._take_tables()
        for instance in parts.instances:
            self._take_dense(instance)
        if parts.averages:
            self._take_averages(averages)
        parts.clock.updates, parts.clock.steps = self.updates, self.updates * parts.recipe.window
        parts.follow_clock()
        parts.follow_model(anyway=True)
        if is_first_rank():
            for note in dict.fromkeys(self._notes(bool(averages))):
                logger.warning("importing %s", note)

    def _step_of(self, name: str) -> int:
        step = conversion.step_of(self._kept[name].state)
        # A fused kernel saves none. Its moments are as old as the others, whatever the clock.
        return max([self.updates, *self._steps]) if step is None else step

    def _take_tables(self) -> None:
        tables = self._parts.tables
        reads: reader.Reads = []
        state = TableState(tables.updaters)
        live = {2: state.entries(), 1: state.entries(flat_rows=True)}
        for table in tables.trained:
            for key, source in sorted(self._entries.get(table.facts.parameter, {}).items()):
                target = live[len(source.shape)].get(table, {}).get(key)
                if isinstance(source, Scattered):
                    source.copy_into(target, table.facts.device)
                elif target is not None and isinstance(source, Tensor):
                    copy_overlap(source, (0,) * source.dim(), target)
                elif target is not None:
                    reads.append((source, target))
        reader.read(reads)
        for updater in tables.updaters:
            updater.has_stale_state = False
            names = {table: table.facts.parameter for table in updater.tables}
            taken = {t: self._step_of(name) for t, name in names.items() if name in self._entries}
            if taken and updater.spec.counts_steps:
                updater.set_steps(taken)

    def _take_dense(self, instance: DenseInstance) -> None:
        names, entries = self._parts.names, {}
        reads: reader.Reads = []
        for parameter in (p for p in instance.owned if names[p] in self._entries):
            name, live = names[parameter], instance.moments[parameter]
            entries[parameter] = reader.make_room(self._entries[name], live, reads)
            if "step" in live and not instance.spec.is_plugin:
                entries[parameter]["step"] = torch.full_like(live["step"], self._step_of(name))
        reader.read(reads)
        for parameter, entry in entries.items():
            DenseState(instance, names).adopt(parameter, entry)
        if instance.spec.is_plugin:
            self._take_plugins_own(instance)

    def _take_plugins_own(self, instance: DenseInstance) -> None:
        """Some keep state in their groups or attributes. What is no argument is not a setting."""
        cls = type(instance.optimizer)
        settings = {*inspect.signature(cls).parameters, *_NOT_SETTINGS, "lr"}
        for planned, group in zip(instance.planned.groups, instance.groups, strict=True):
            if taken := [self._kept[name] for name in planned.parameters if name in self._entries]:
                options = taken[0].options
                group |= {key: copy.deepcopy(options[key]) for key in options.keys() - settings}
                if taken[0].class_name == cls.__name__:
                    counters = taken[0].attributes.items()
                    instance.set_attributes({k: v for k, v in counters if k not in settings})

    def _take_averages(self, saved: Mapping[str, Any]) -> None:
        averages, snapshot = self._parts.averages, Snapshot()
        assert averages
        averages.save(snapshot)
        live = {name: entry["ema"] for name, entry in snapshot.entries.items()}
        taken = [name for name in live if name in saved and saved[name].shape == live[name].shape]
        reader.read([(saved[name], live[name]) for name in taken])
        snapshot.manifest["ema_unstarted"] = sorted(live.keys() - taken)
        snapshot.manifest["ema_updates"] = int(saved.get("__n_averaged__", 0))
        averages.load(snapshot)

    def _notes(self, has_averages: bool) -> Iterator[str]:
        parts = self._parts
        for planned, group in zip(parts.plan.groups, parts.groups, strict=True):
            for name in (name for name in planned.parameters if name in self._kept):
                for change in _changes(self._kept[name], group, planned.rule):
                    yield f"with the config's `{planned.rule.name}` {change}"
        counting = any(updater.spec.counts_steps for updater in parts.tables.updaters)
        if counting and not (self.updates or self._steps):
            yield "tables' moments without their age: give `updates`, and restart the schedules"
        if parts.recipe.plateaus:
            yield "no plateau's history: it starts from `lr`, with no cut"
        if self.misfits:
            yield f"without the state of:\n{list_reasons(self.misfits)}"
        if parts.averages and not has_averages:
            yield "no averages: those of `ema` start at the next update"
        if not parts.clock.epoch and parts.recipe.needs_epochs:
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


def _changes(kept: Kept, group: ParamGroup, rule: Rule) -> Iterator[str]:
    ours, is_torchs = rule.optimizer_class.rpartition(".")[2], "torch.optim" in rule.optimizer_class
    if kept.class_name and kept.class_name.removeprefix("Sparse").lower() not in ours.lower():
        yield f"optimizer: {kept.class_name} -> {ours}"
    elif is_torchs and len(kept.options) > 1:
        lacking = rule.spec.options(rule.settings).keys() - {*kept.options, *_NOT_SETTINGS}
        if lacking:
            yield f"optimizer: {ours}, where the old one had no {listing(sorted(lacking))}"
    if "beta1" in group and "beta2" in group:
        group = group | {"betas": (group["beta1"], group["beta2"])}
    for key, old in kept.options.items():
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
