"""The working parts of an optimizer, made from its Plan."""

from __future__ import annotations

import copy
import sys
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from tzopt.diagnostics import Report, mistake
from tzopt.model.shards import Spread, is_half, spread_of
from tzopt.plan.plan import Plan
from tzopt.plan.rounding import check_native_halves
from tzopt.plugins.trials import ClosureUse
from tzopt.runtime.averages import MovingAverage
from tzopt.runtime.bad_gradients import NormWatch, Skips
from tzopt.runtime.clock import Clock
from tzopt.runtime.dense import DenseInstance
from tzopt.runtime.dense_state import DenseState
from tzopt.runtime.groups import ParamGroup, RuleGroups, options_of
from tzopt.runtime.inventory import Inventory, facts_of
from tzopt.runtime.loss_scale import LossScale
from tzopt.runtime.loss_weights import LossWeights
from tzopt.runtime.master_weights import MasterWeights
from tzopt.runtime.metrics import LastUpdate
from tzopt.runtime.plateaus import Plateaus
from tzopt.runtime.replicas import Replicas
from tzopt.runtime.sparse_reduction import guard_sparse_gradients
from tzopt.runtime.state_sharding import StateSharding
from tzopt.runtime.tables import TableUpdaters
from tzopt.runtime.unsynced import UnsyncedSums
from tzopt.runtime.window import Window
from tzopt.stateful import Entry, Stateful
from tzopt.tables.pipelines import scale_in_pipelines
from tzopt.tables.sharders import check_sharders
from tzopt.tables.state import TableState

HALF_APPLIED = (
    "an exception ended the last `step()` in the middle of its update, so some weights and state "
    "may have had that update and others not: resume from an earlier checkpoint to undo it"
)


class Parts:
    """All that changes in training lives here, since some hosts copy an optimizer's attributes."""

    def __init__(self, plan: Plan, inventory: Inventory, report: Report) -> None:
        if not plan.groups:
            message = "there is nothing to train: no parameter, or only frozen ones"
            raise mistake("untrained", message, "unfreeze some", plan.recipe.written.span)
        self.plan, self.recipe, self.inventory = plan, plan.recipe, inventory
        recipe = plan.recipe
        self.clock, self.skips = Clock(), Skips(recipe.max_skipped_updates)
        self.loss_scale = LossScale(recipe.loss_scaling) if recipe.loss_scaling else None
        self.last, self.norm_watch = LastUpdate(), NormWatch()
        self.overflowed = False
        """Whether an outside scaler has found an overflow in this window."""
        self.is_half_applied = False
        """Whether an exception has ended an update that was under way."""
        self.has_just_resumed = False
        self.mode: str | None = None
        """`train` or `eval`, where we know it."""

        named = {names[0]: parameter for parameter, names in inventory.trainable.items()}
        trained = {name for group in plan.groups for name in group.parameters}
        self.dense = {name: parameter for name, parameter in named.items() if name in trained}
        self.frozen = [parameter for name, parameter in named.items() if name not in trained]
        named |= {table.facts.parameter: table.parameter for table in inventory.tables}
        self.names: dict[Tensor, str] = {p: name for name, p in named.items() if name in trained}

        self.replicas = Replicas(inventory, self.names)
        guard_sparse_gradients(inventory)
        self.loss_weights = LossWeights(recipe.window, self.replicas, self.names)
        self.window = None
        if recipe.window > 1:
            self.window = Window(list(self.dense.values()), inventory.fsdp_modules)

        by_rule = defaultdict(list)
        self.dense_shares: defaultdict[tuple[str, Spread], list[Tensor]] = defaultdict(list)
        for group in plan.groups:
            by_rule[group.rule.name].append(group)
            owner = group.rule.name if recipe.tracks_norms else "dense"
            for parameter in (self.dense[name] for name in group.parameters if name in self.dense):
                self.dense_shares[owner, spread_of(parameter)].append(parameter)
        self.rules = {name: RuleGroups(groups, named) for name, groups in by_rule.items()}
        self.masters = MasterWeights(self.names)
        self.instances = self._make_instances(report)
        self.averages = None
        if recipe.averaging:
            self.averages = MovingAverage(
                recipe.averaging, self.dense, self.masters.copies, inventory, self.clock
            )
        self.tables = TableUpdaters(plan, inventory, self.rules, self.gradient_scale)
        check_sharders(inventory.model, self.tables.assignments, report)
        if self.loss_scale and "torchrec" in sys.modules:
            scale_in_pipelines(inventory.model, self.loss_scale.scale_gradient)
        self.plateaus = Plateaus(recipe, self.rules, self.clock)
        for rule in self.rules.values():
            rule.start_varying()
        self.as_built = [copy.deepcopy(options_of(group)) for group in self.groups]
        """Each group's options as the config gave them, before any scheduler of the user's."""
        self._has_told_of_halves = any(map(is_half, self.dense.values()))
        self._check_closure_is_alone()
        self.plan = replace(plan, diagnostics=tuple(report.diagnostics))
        self.follow_clock()

    def _make_instances(self, report: Report) -> list[DenseInstance]:
        recipe, instances = self.recipe, []
        live = {
            id(planned): group for planned, group in zip(self.plan.groups, self.groups, strict=True)
        }
        wrappers = self.replicas.find_wrappers() if recipe.shards_state else []
        for planned in self.plan.instances:
            groups, sharding = [live[id(group)] for group in planned.groups], None
            if recipe.shards_state:
                ranks = wrappers[0].process_group if wrappers else None
                span = recipe.at("dense_optimizer", "enable_state_sharding")
                sharding = StateSharding(groups, ranks, span)
            instances.append(
                DenseInstance(planned, groups, recipe, self.names, self.masters, sharding)
            )
            instances[-1].check(report)
        return instances

    @property
    def groups(self) -> list[ParamGroup]:
        """In the order of the Plan's."""
        return [group for rule in self.rules.values() for group in rule.groups]

    @property
    def stateful(self) -> list[Stateful]:
        dense = (DenseState(instance, self.names) for instance in self.instances)
        optional: list[Stateful | None] = [self.averages, self.loss_scale]
        counts = [self.clock, self.skips, self.loss_weights, self.plateaus]
        tables = TableState(self.tables.updaters)
        return [*counts, tables, *dense, self.masters, *filter(None, optional)]

    def live_state(self) -> dict[Tensor, Entry]:
        """The state on this rank, as `optimizer.state` shows it."""
        state = {p: instance.moments[p] for instance in self.instances for p in instance.owned}
        tables = TableState(self.tables.updaters).entries()
        return state | {table.parameter: entry for table, entry in tables.items()}

    def gradient_scale(self) -> float:
        """How many times a window's summed gradient is too large."""
        return self.recipe.window * (self.loss_scale.scale if self.loss_scale else 1.0)

    def follow_clock(self) -> None:
        for rule in self.rules.values():
            rule.follow(self.clock)
        self.tables.push_rates()

    def learning_rates(self) -> dict[str, float]:
        return {name: rule.current_rate() for name, rule in self.rules.items()}

    def settings(self) -> dict[str, float | Tensor]:
        """Each rate of the next update, and each other setting that follows a curve."""
        found = {f"lr/{name}": rule.rate_to_log() for name, rule in self.rules.items()}
        for name, rule in self.rules.items():
            found |= {f"{setting}/{name}": value for setting, value in rule.scheduled.items()}
        if self.averages and self.averages.varies:
            found["decay/ema"] = self.averages.decay()
        return found

    def follow_model(self, anyway: bool = False) -> None:
        """Catch up with a host that has moved or converted it since the build."""
        have_changed = [instance.follow_model(anyway) for instance in self.instances]
        if any(have_changed) and not self._has_told_of_halves:
            report, facts = Report(), (facts_of(p, (name,)) for name, p in self.dense.items())
            report.allow(self.recipe.allowed)
            check_native_halves(self.recipe, facts, report)
            self._has_told_of_halves = bool(report.diagnostics)
            report.conclude()

    def watch_ddp(self) -> None:
        """Call once training has begun, and so any host has wrapped the model."""
        if self.window is None or self.window.unsynced:
            return
        for wrapper in self.replicas.wrappers:
            averaged = dict.fromkeys(self.replicas.averaged_by(wrapper))
            dense = [parameter for parameter in self.dense.values() if parameter in averaged]
            plain = (u for u in self.tables.updaters if not u.tables[0].is_in_kernel)
            updaters = [updater for updater in plain if updater.tables[0].parameter in averaged]
            self.window.unsynced.append(UnsyncedSums(wrapper, dense, updaters, self.window.sums))

    @property
    def has_modes(self) -> bool:
        return any(hasattr(instance.optimizer, "eval") for instance in self.instances)

    @property
    def closure_use(self) -> ClosureUse | None:
        return next(filter(None, (instance.closure_use for instance in self.instances)), None)

    def closure_obstacles(self) -> list[str]:
        """What an optimizer that computes its own gradients would bypass."""
        recipe = self.recipe
        obstacles = {
            "other optimizers or tables": len(self.instances) > 1 or self.tables.trained,
            "`gradient_accumulation_steps`": recipe.window > 1,
            "`grad_clipping`": recipe.clipping,
            "`grad_scaler`": recipe.loss_scaling,
            "`on_nonfinite`": recipe.on_nonfinite != "APPLY",
            "`track_grad_norms`": recipe.tracks_norms,
            "`half_precision`": recipe.widens,
            "`frozen_updates` or `frozen_epochs`": any(
                rule.frozen_updates or rule.frozen_epochs for rule in recipe.rules
            ),
        }
        return [name for name, is_there in obstacles.items() if is_there]

    def _check_closure_is_alone(self) -> None:
        for instance in self.instances:
            if instance.closure_use == "needed" and (obstacles := self.closure_obstacles()):
                raise mistake(
                    "conflict",
                    f"`{type(instance.optimizer).__name__}` computes its own gradients",
                    f"it cannot go with {' or '.join(obstacles)}",
                    self.recipe.at("dense_optimizer"),
                )


class MadeOfParts(torch.optim.Optimizer):
    """The base of `tzopt.Optimizer`, through which checkpoints and hosts get at its parts."""

    _parts: Parts


def publish_state(optimizer: torch.optim.Optimizer) -> None:
    """Bring `optimizer.state` up to date, after entries were replaced."""
    optimizer.state.update(parts_of(optimizer).live_state())


def parts_of(optimizer: object) -> Parts:
    if not isinstance(optimizer, MadeOfParts):
        kind = type(optimizer).__name__
        raise TypeError(f"expected the optimizer that `tzopt.build` returned, not a {kind}")
    return optimizer._parts  # noqa: SLF001 - of this module's own class
