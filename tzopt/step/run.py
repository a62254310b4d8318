"""What all stages share: the Plan, the model that it is for, and the clock."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tzopt.diagnostics import Report, config_error
from tzopt.distributed.ddp import DdpFinder
from tzopt.distributed.declaration import Declaration
from tzopt.distributed.layout import Layout, Ranks
from tzopt.groups import LiveGroup
from tzopt.inventory import Inventory, Successors
from tzopt.model.param_groups import ParamGroup
from tzopt.plan.assignment import Group
from tzopt.plan.plan import Plan
from tzopt.planning import GivenGroup, facts_of_stages, plan_for
from tzopt.resolve.recipe import Recipe
from tzopt.step.clock import Clock
from tzopt.torch_internals import fsdp_rank_count

S = TypeVar("S")


class Run:
    """Stages only read it. The runner moves its clock, and has it follow the model."""

    def __init__(
        self,
        recipe: Recipe,
        inventory: Inventory,
        given: list[GivenGroup],
        declaration: Declaration,
        report: Report,
    ) -> None:
        self._recipe_as_written, self.declaration = recipe, declaration
        self._stage_facts = facts_of_stages(inventory, declaration)
        self.clock = Clock()
        self.ddp = DdpFinder(inventory.model, inventory.ddp_wrappers)
        self.stages: dict[type, Any] = {}
        self.groups: list[LiveGroup] = []
        self.param_groups: list[ParamGroup] = []
        """The options of `groups`, as the optimizer shows them."""
        self.late_joiners: list[Tensor] = []
        """The parameters that were thawed, added or replaced after the build."""
        self._warned: set[str] = set()
        plan = plan_for(recipe, given, inventory, self._stage_facts, report)
        if not plan.groups:
            message = "there is nothing to train: no parameter, or only frozen ones"
            raise config_error("untrained", message, "unfreeze some", recipe.written.span)
        self._adopt(plan, inventory, given)

    def replan(
        self, report: Report, added: Sequence[GivenGroup] = (), thawed: Collection[str] = ()
    ) -> Successors:
        """For the model as it is now. If that does not fit the config, nothing changes."""
        inventory = Inventory(self.inventory.model, self.inventory, thawed)
        successors, trained = inventory.successors, self.names
        given = [
            group._replace(parameters=[successors.get(p, p) for p in group.parameters])
            for group in (*self.given, *added)
        ]
        plan = plan_for(self._recipe_as_written, given, inventory, self._stage_facts, report)
        self._adopt(plan, inventory, given)
        joiners = {*self.late_joiners, *(p for p in self.names if p not in trained)}
        self.late_joiners = [parameter for parameter in self.names if parameter in joiners]
        return successors

    def _adopt(self, plan: Plan, inventory: Inventory, given: list[GivenGroup]) -> None:
        self.plan, self.recipe, self.inventory, self.given = plan, plan.recipe, inventory, given
        tensors = {names[0]: parameter for parameter, names in inventory.trainable.items()}
        tensors |= {table.facts.parameter: table.parameter for table in inventory.tables}
        self._regroup({_key(group): group for group in plan.groups}, tensors)
        trained = {parameter for group in self.groups for parameter in group.parameters}
        self.names: dict[Tensor, str] = {
            parameter: inventory.names[parameter][0] if parameter in inventory.trainable else name
            for name, parameter in tensors.items()
            if parameter in trained
        }
        """Of all that trains, as in the model's state dict."""
        self.dense = [parameter for parameter in inventory.trainable if parameter in trained]
        self.frozen = [parameter for parameter in inventory.trainable if parameter not in trained]
        """Those that get a gradient, but whose rule is frozen."""
        of_tables = [
            Ranks(table.ranks, torch.device(table.facts.device))
            for table in inventory.tables
            if table.is_in_kernel and table.ranks
        ]
        self.layout = Layout(
            self.ddp, self.declaration, [*inventory.trainable, *inventory.untrainable], of_tables
        )

    def _regroup(self, planned: dict[object, Group], tensors: dict[str, Tensor]) -> None:
        """Schedulers know a group by its place, so new ones come last, and empty ones stay."""
        for group in self.groups:
            emptied = group.planned._replace(parameters=())
            group.planned = planned.pop(_key(group.planned), emptied)
        for new in planned.values():
            rate: Any = new.rule.curve()(0) * new.lr_factor
            like = self._given_rate(tensors[new.parameters[0]]) if new.parameters else None
            if isinstance(like, Tensor):
                rate = torch.full_like(like, rate)  # compiled code reads it without recompiling
            self.groups.append(LiveGroup(new, {"params": [], "name": new.name, "lr": rate}, []))
            self.param_groups.append(self.groups[-1].options)
        for group in self.groups:
            group.parameters = [tensors[name] for name in group.planned.parameters]
            group.options["params"] = list(group.parameters)

    def _given_rate(self, parameter: Tensor) -> object:
        holders = (g for g in self.given if any(parameter is other for other in g.parameters))
        return next((group.options.get("lr") for group in holders), None)

    def stage(self, kind: type[S]) -> S | None:
        """For the few stages that need another."""
        return self.stages.get(kind)

    def count_readers(self) -> int:
        """How many ranks of this pipeline stage have batches of their own."""
        return self.layout.count_readers(fsdp_rank_count(self.inventory.fsdp_modules))

    def names_in(self, group: LiveGroup) -> list[str]:
        return [self.names[parameter] for parameter in group.parameters]

    def groups_by_rule(self) -> dict[str, list[LiveGroup]]:
        found: dict[str, list[LiveGroup]] = {}
        for group in self.groups:
            found.setdefault(group.planned.rule.name, []).append(group)
        return found

    def warn_once(self, code: str, message: str, help: str) -> None:
        if message not in self._warned:
            self.recipe.warn(code, message, help)
            self._warned.add(message)


def _key(group: Group) -> object:
    return group.rule.name, group.no_decay, group.lr_factor, group.kind
