"""The working parts of an optimizer, made from its Plan."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn

from tzopt.diagnostics import Report, mistake
from tzopt.model.shards import Spread, spread_of
from tzopt.plan.plan import Plan
from tzopt.runtime.accumulation import Accumulator
from tzopt.runtime.averages import MovingAverage
from tzopt.runtime.clock import Clock
from tzopt.runtime.dense import DenseInstance
from tzopt.runtime.dense_state import DenseState
from tzopt.runtime.groups import ParamGroup, RuleGroups, options_of
from tzopt.runtime.inventory import Inventory
from tzopt.runtime.loss_scale import LossScale
from tzopt.runtime.tables import TableUpdaters
from tzopt.stateful import Entry, Stateful
from tzopt.tables.state import TableState


class Parts:
    """All that changes in training lives here, since some hosts copy an optimizer's attributes."""

    def __init__(self, plan: Plan, inventory: Inventory, report: Report) -> None:
        if not plan.groups:
            message = "there is nothing to train: no parameter, or only frozen ones"
            raise mistake("untrained", message, "unfreeze some", plan.recipe.written.span)
        self.plan, self.recipe, self.inventory = plan, plan.recipe, inventory
        self.clock, self.accumulator, self.overflowed = Clock(), Accumulator(), False
        self.loss_scale = LossScale(scaling) if (scaling := plan.recipe.loss_scaling) else None

        named = {names[0]: parameter for parameter, names in inventory.trainable.items()}
        trained = {name for group in plan.groups for name in group.parameters}
        self.dense = {name: parameter for name, parameter in named.items() if name in trained}
        self.frozen = [parameter for name, parameter in named.items() if name not in trained]
        self.dense_by_spread: defaultdict[Spread, list[nn.Parameter]] = defaultdict(list)
        for parameter in self.dense.values():
            self.dense_by_spread[spread_of(parameter)].append(parameter)
        named |= {table.facts.parameter: table.parameter for table in inventory.tables}
        self.names: dict[Tensor, str] = {p: name for name, p in named.items() if name in trained}

        by_rule = defaultdict(list)
        for group in plan.groups:
            by_rule[group.rule.name].append(group)
        self.rules = {name: RuleGroups(groups, named) for name, groups in by_rule.items()}
        live = {id(planned): group for planned, group in zip(plan.groups, self.groups, strict=True)}
        self.instances = [
            DenseInstance(instance, [live[id(g)] for g in instance.groups], plan.recipe, report)
            for instance in plan.instances
        ]
        self.closure_instance = self._find_closure_instance()
        self.averages = None
        if plan.recipe.averaging:
            self.averages = MovingAverage(plan.recipe.averaging, self.dense, inventory.fsdp_modules)
        self.tables = TableUpdaters(plan, inventory, self.rules, self.gradient_scale)
        self.as_built = [options_of(group) for group in self.groups]
        """Each group's options as the config gave them, before any scheduler of the user's."""
        self.follow_clock()

    @property
    def groups(self) -> list[ParamGroup]:
        """In the order of the Plan's."""
        return [group for rule in self.rules.values() for group in rule.groups]

    @property
    def stateful(self) -> list[Stateful]:
        dense = (DenseState(instance, self.names) for instance in self.instances)
        optional: list[Stateful | None] = [self.averages, self.loss_scale]
        return [self.clock, TableState(self.tables.updaters), *dense, *filter(None, optional)]

    def live_state(self) -> dict[Tensor, Entry]:
        """The state on this rank, as `optimizer.state` shows it."""
        state: dict[Tensor, Entry] = {
            p: i.local.state[p] for i in self.instances for p in i.owned()
        }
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

    def reach_epoch(self, epoch: int) -> None:
        self.learning_rates()  # reports a write before it is overwritten
        self.clock.epoch, self.clock.epochs_are_driven = max(self.clock.epoch, epoch), True
        self.follow_clock()

    def _find_closure_instance(self) -> DenseInstance | None:
        found, recipe = next((i for i in self.instances if i.needs_closure), None), self.recipe
        is_alone = found and len(found.groups) == len(self.plan.groups)
        if found and (not is_alone or recipe.window > 1 or recipe.loss_scaling or recipe.clipping):
            raise mistake(
                "conflict",
                f"`{type(found.local).__name__}` computes its own gradients",
                "it cannot go with other rules, tables, clipping, accumulation or loss scaling",
                recipe.at("dense_optimizer"),
            )
        return found


class MadeOfParts(torch.optim.Optimizer):
    """The base of `tzopt.Optimizer`, through which checkpoints and hosts get at its parts."""

    _parts: Parts


def parts_of(optimizer: object) -> Parts:
    if not isinstance(optimizer, MadeOfParts):
        kind = type(optimizer).__name__
        raise TypeError(f"expected the optimizer that `tzopt.build` returned, not a {kind}")
    return optimizer._parts  # noqa: SLF001 - of this module's own class
