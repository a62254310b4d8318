"""The update of dense parameters: each optimizer instance, in its precision, on its rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tzopt.catalog.choices import HalfPrecision
from tzopt.dense import saved_state
from tzopt.dense.gradients import Correction
from tzopt.dense.instance import DenseInstance
from tzopt.dense.plugin import PluginInstance
from tzopt.dense.precision import MasterWeights, Native, Pending, Stochastic
from tzopt.dense.state_sharding import StateSharding
from tzopt.diagnostics import Report, config_error
from tzopt.groups import LiveGroup
from tzopt.inventory import Successors
from tzopt.model.copying import fill_over, fits
from tzopt.model.tensors import is_half
from tzopt.snapshot import Entry, Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update

_MASTER = "tzopt_master"
_PRECISIONS = {
    HalfPrecision.NATIVE: Native,
    HalfPrecision.MASTER_WEIGHTS: MasterWeights,
    HalfPrecision.STOCHASTIC: Stochastic,
}


class DenseUpdate(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.instances: list[DenseInstance] = []
        self.instance_of: dict[Tensor, DenseInstance] = {}
        self.precision = Native()
        self._owned: dict[Tensor, DenseInstance] = {}
        """The parameters whose state is on this rank."""
        self._parked = WeakIdKeyDictionary()
        """The class and state of each that has left the model, for as long as it may come back."""
        self._pending = Pending({}, None, 0)
        self.mode: str | None = None
        """The last of `train` and `eval` that the loop has asked for."""
        self._sharding = None
        if run.recipe.shards_state:
            span = run.recipe.at("dense_optimizer", "enable_state_sharding")
            self._sharding = StateSharding(span)

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.dense)

    @property
    def plugins(self) -> list[PluginInstance]:
        return [instance for instance in self.instances if isinstance(instance, PluginInstance)]

    def follow_model(self, successors: Successors) -> None:
        run, sharding = self.run, self._sharding
        moved = self._take_out_moved_state(successors)
        for plugin in self.plugins:
            plugin.follow_model(successors)
        groups = self._groups_by_instance()
        self.instances = list(groups)
        self.instance_of = {p: i for i in groups for group in groups[i] for p in group.parameters}
        if sharding:
            sharding.follow_model({p: new for p, new in successors.items() if new in run.names})
            for of_instance in groups.values():
                sharding.share_out(of_instance, run.layout, run.inventory.left_by_ddp)
        self._owned = {
            p: i for p, i in self.instance_of.items() if not sharding or sharding.is_mine(p)
        }
        self._has_all_masters = any(stage.needs_all_masters for stage in run.stages.values())
        kind = _PRECISIONS[run.recipe.half_precision] if any(map(is_half, run.dense)) else Native
        if type(self.precision) is not kind:
            self.precision = kind()
        with self._explaining_out_of_memory():
            self.precision.keep(run.dense if self._has_all_masters else self._owned, successors)
            for instance in self.instances:
                owned = [p for p, its in self._owned.items() if its is instance]
                instance.train(groups[instance], owned, self.precision.stand_ins(owned), run.names)
                self._pass_on_mode(instance)
                fitting = moved[instance.base.optimizer_class]
                entries = {p: fitting[p] for p in owned if p in fitting}
                if not instance.spec.is_plugin:  # a new group may need more, as for `amsgrad`
                    entries = {p: instance.state_of(p) | entry for p, entry in entries.items()}
                saved_state.adopt(instance, entries)
        self.closure_obstacle = None
        if len(self.instances) > 1:
            self.closure_obstacle = "other optimizers or tables"
        elif kind is not Native:
            self.closure_obstacle = "half-precision weights, but for `half_precision: NATIVE`"

    def _pass_on_mode(self, instance: DenseInstance) -> None:
        """To new groups, while they have no state, so that it moves no weight."""
        new = [group for group in instance.groups if group.configured is None]
        if new and self.mode and instance in self.with_mode(self.mode):
            for group in new:  # the mode is no setting of the config
                group.note_configured()
            self._call(instance, self.mode)

    def _take_out_moved_state(self, successors: Successors) -> dict[str, dict[Tensor, Entry]]:
        """By class, that of each parameter which was replaced, regrouped or put back."""
        group_of = {p: group for group in self.run.groups for p in group.parameters}
        moved: dict[str, dict[Tensor, Entry]] = defaultdict(dict)
        for old, instance in self._owned.items():
            new = successors.get(old)
            if new is not old or group_of.get(old) not in instance.groups:
                entry = instance.optimizer.state.pop(old, None)
                if entry and new is not None:
                    moved[instance.base.optimizer_class][new] = entry
                elif entry and old not in self.run.names:
                    self._parked[old] = instance.base.optimizer_class, entry
        for parameter in filter(self._parked.__contains__, self.run.dense):
            kind, entry = self._parked.pop(parameter)
            moved[kind][parameter] = entry
        return moved

    def _groups_by_instance(self) -> dict[DenseInstance, list[LiveGroup]]:
        """A group stays with its instance, and a new one joins those that the Plan puts it with."""
        run = self.run
        live = set(run.groups)
        found = {i: kept for i in self.instances if (kept := [g for g in i.groups if g in live])}
        for base, planned in run.plan.instances:
            groups = [group for group in run.groups if any(group.planned is p for p in planned)]
            known = {group: i for i in found for group in groups if group in found[i]}
            kind = PluginInstance if base.spec.is_plugin else DenseInstance
            instance = next(iter(known.values()), None) or kind(base, run.recipe)
            found.setdefault(instance, []).extend(group for group in groups if group not in known)
        return found

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # a CPU's allocator has no class of its own for it
            is_full = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
            if not (is_full and isinstance(self.precision, MasterWeights)):
                raise
            raise config_error(
                "too-large",
                "there is no memory for fp32 copies and state of the half-precision weights",
                "add `half_precision: STOCHASTIC` to `dense_optimizer`, which keeps no copy",
                self.run.recipe.at("dense_optimizer", "half_precision"),
            ) from error

    def review(self, report: Report) -> None:
        for instance in self.instances:
            instance.review(report)
        for plugin in self.plugins if self._sharding and self._sharding.is_shared_out else ():
            if plugin.couples_parameters:
                name = type(plugin.optimizer).__name__
                message = f"`{name}` looks at all its parameters together, but a rank has only some"
                span = self.run.recipe.at("dense_optimizer", "enable_state_sharding")
                report.add("changes-result", span, message, "remove `enable_state_sharding`")

    def check_step(self, batch: MicroBatch) -> None:
        if self._sharding:
            self._sharding.check_copies_are_equal(self.run.names)

    def gather(self, update: Update) -> None:
        if update.are_in_place:
            update.gradients = {p: g for p in self.run.dense if (g := p.grad) is not None}

    def prepare(self, update: Update) -> None:
        correction = update.clipped_dense
        if correction is None and update.divisor != 1:
            correction = Correction(1 / update.divisor)
        waiting = self.precision.prepare(update.gradients, correction, update.are_in_place)
        if waiting or any(instance.packed for instance in self.instances):
            self._pending = Pending(waiting, correction, self.run.clock.seed)

    def apply(self, update: Update) -> None:
        update.masters = self.precision.masters
        for instance in self.instances:
            if update.closure:
                with instance.starting(self._owned):
                    update.loss = self._call(instance, "step", update.closure)
            elif instance.placeholders:
                with instance.starting(update.gradients):
                    self.precision.step(instance, self._pending)
            else:
                self.precision.step(instance, self._pending)
        self._share_weights()

    def clear_window(self) -> None:
        if self._pending.gradients:
            self._pending = Pending({}, None, 0)

    def _call(self, instance: DenseInstance, method: str, *arguments: object) -> object:
        return instance.call(method, self.precision.stand_ins(instance.owned), *arguments)

    def _share_weights(self) -> None:
        """Give every rank the weights that another has updated."""
        if self._sharding and self._has_all_masters:
            self._sharding.broadcast(instead=self.precision.masters)
            self.precision.write_model(self.run.dense)
        elif self._sharding:
            self._sharding.broadcast(instead={})

    def with_mode(self, mode: str) -> list[DenseInstance]:
        """A schedule-free optimizer has other weights in the model for `train` than for `eval`."""
        return [i for i in self.instances if callable(getattr(i.optimizer, mode, None))]

    def needs_switch_to(self, mode: str) -> bool:
        return self.mode != mode and bool(self.with_mode(mode))

    @torch.no_grad()
    def switch_to(self, mode: str) -> None:
        self.precision.read_model(self._owned)
        for instance in self.with_mode(mode):
            self._call(instance, mode)
        self.precision.write_model(self._owned)
        self._share_weights()
        self.run.inventory.reshard()
        torch.clear_autocast_cache()

    def state_of(self, parameter: Tensor) -> Iterator[Entry]:
        if parameter in self.instance_of:
            yield self._owned[parameter].state_of(parameter) if parameter in self._owned else {}
        if (master := self.precision.masters.get(parameter)) is not None:
            yield {_MASTER: master.detach()}

    def states(self) -> dict[Tensor, Entry]:
        """The optimizers' own, where they have made any. It copies no tensor."""
        return {p: entry for p, i in self._owned.items() if (entry := i.optimizer.state.get(p))}

    @torch.no_grad()
    def replace_state(self, parameter: Tensor, entry: Entry) -> None:
        if (instance := self._owned.get(parameter)) and entry:
            saved_state.adopt(instance, {parameter: entry})
        elif instance:
            instance.reset(parameter)

    def save(self, snapshot: Snapshot) -> None:
        for instance in self.instances:
            saved_state.save(instance, snapshot)
        for parameter, master in self.precision.masters.items():
            snapshot.entries.setdefault(self.run.names[parameter], {})[_MASTER] = master.detach()
        for plugin in self.plugins:
            groups = [snapshot.groups[self.run.groups.index(group)] for group in plugin.groups]
            plugin.save_rest(snapshot, groups, self.precision.stand_ins(plugin.owned))

    def find_missing(self, snapshot: Snapshot) -> Iterator[str]:
        for instance in self.instances:
            yield from saved_state.find_missing(instance, snapshot)
        for plugin in self.plugins:
            plugin.check_rest(snapshot)
        for parameter, master in self._saved_masters(snapshot).items():
            if not fits(master, parameter, self.run.names[parameter] in snapshot.grown):
                yield f"{self.run.names[parameter]}.{_MASTER}"

    def load(self, snapshot: Snapshot) -> None:
        self.mode = None
        self._parked.clear()
        for instance in self.instances:
            saved_state.load(instance, snapshot)
        masters = self.precision.masters
        fill_over(masters, self._saved_masters(snapshot), {p: p for p in masters})
        for plugin in self.plugins:
            plugin.load_rest(snapshot, self.precision.stand_ins(plugin.owned))

    def _saved_masters(self, snapshot: Snapshot) -> dict[Tensor, Tensor]:
        """There are none from a run without master weights."""
        entries = {p: snapshot.entries.get(self.run.names[p], {}) for p in self.precision.masters}
        return {p: entry[_MASTER] for p, entry in entries.items() if _MASTER in entry}
