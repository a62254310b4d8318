"""An updater for each kernel and module that holds tables, and the options that they read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tzopt.diagnostics import listing, warn
from tzopt.model.shards import Spread
from tzopt.plan.plan import Plan
from tzopt.runtime.groups import RuleGroups, options_of
from tzopt.runtime.inventory import Inventory
from tzopt.runtime.norms import Share
from tzopt.tables.at_step import (
    DataParallelKernel,
    FrozenTables,
    GradientScale,
    ModuleTable,
    gather_together,
)
from tzopt.tables.captured import CapturedKernel, FrozenKernel
from tzopt.tables.evictions import follow_evictions
from tzopt.tables.fused import FusedKernel, verify
from tzopt.tables.table import Table
from tzopt.tables.updater import Updater

# What a loop may write into every group, expecting it to count.
_USUAL_OPTIONS = (
    *("weight_decay", "momentum", "betas", "beta1", "beta2", "eps", "maximize", "lr_scale"),
    *("gradient_clipping", "max_gradient", "initial_accumulator_value"),
)


class TableUpdaters:
    def __init__(
        self,
        plan: Plan,
        inventory: Inventory,
        rules: Mapping[str, RuleGroups],
        scale: GradientScale,
    ) -> None:
        self._rules = {name: own for name, own in rules.items() if own.rule.side == "sparse"}
        self._reported: set[str] = set()
        self._rounds_at_random = plan.recipe.rounds_tables_at_random is not False
        self._options = {
            name: own.rule.spec.options(own.rule.settings) for name, own in self._rules.items()
        }
        for name, own in self._rules.items():
            own.groups[0].update(self._options[name])
        by_name = {assignment.name: assignment for assignment in plan.assignments}
        self.assignments = {table: by_name[table.facts.parameter] for table in inventory.tables}
        self.trained = [table for table in inventory.tables if self.assignments[table].update]
        self._in_backward = {a.rule.name for a in plan.assignments if a.update == "IN_BACKWARD"}
        for kernel in inventory.kernels:
            verify(kernel, [self.assignments[table] for table in kernel.tables], plan.recipe)

        self.updaters: list[Updater] = []
        for kernel in inventory.kernels:
            assignment = self.assignments[kernel.tables[0]]
            rule, is_sharded = assignment.rule, bool(kernel.tables[0].pieces)
            if rule.frozen and is_sharded:
                self.updaters.append(FrozenKernel(rule, kernel))
            elif rule.frozen:
                self.updaters.append(FrozenTables(rule, kernel.tables))
            elif assignment.update == "IN_BACKWARD":
                self.updaters.append(FusedKernel(rule, kernel, rules[rule.name].current_rate))
            else:
                cls = CapturedKernel if is_sharded else DataParallelKernel
                self.updaters.append(cls(rule, kernel, scale))
        for table in (table for table in inventory.tables if not table.is_in_kernel):
            if (rule := self.assignments[table].rule).frozen:
                self.updaters.append(FrozenTables(rule, [table]))
            else:
                self.updaters.append(ModuleTable(rule, table, scale, inventory.model))
        follow_evictions(self.updaters, inventory.kernels)
        for updater in self.updaters:
            if updater.scaler_proxy is not None:
                rules[updater.rule.name].groups[0]["params"].append(updater.scaler_proxy)

    @property
    def updates_in_backward(self) -> bool:
        return bool(self._in_backward)

    @property
    def clips_in_backward(self) -> bool:
        return any(own.rule.settings["gradient_clipping"] for own in self._rules.values())

    def shares(self, by_rule: bool) -> list[Share]:
        """The gradients of the next update. Every rank has the same list, whichever its shards."""
        found: dict[tuple[str, Spread, torch.device], list[Tensor]] = {}

        def place(table: Table) -> list[Tensor]:
            owner = self.assignments[table].rule.name if by_rule else "sparse"
            spread = (table.ranks,) if table.pieces and table.ranks and table.world_size > 1 else ()
            return found.setdefault((owner, spread, torch.device(table.facts.device)), [])

        for table in self.trained:
            if self.assignments[table].update == "AT_STEP":
                place(table)
        for updater in self.updaters:
            if gradients := updater.gradients():
                place(updater.tables[0]).extend(gradients)
        return [Share(*key, tensors) for key, tensors in found.items()]

    def gather(self, unscale: float) -> None:
        if self.updaters:
            gather_together((u for u in self.updaters if isinstance(u, ModuleTable)), unscale)
        for updater in self.updaters:
            updater.gather(unscale)

    def update(self, update: int) -> None:
        options = {name: self._current_options(name) for name in self._rules}
        seed = update if self._rounds_at_random else None
        for updater in self.updaters:
            if not self._is_waiting(updater):
                updater.update(options.get(updater.rule.name, {}), seed)

    def discard_waiting(self) -> None:
        for updater in filter(self._is_waiting, self.updaters):
            updater.discard()

    def _is_waiting(self, updater: Updater) -> bool:
        return updater.rule.name in self._rules and self._rules[updater.rule.name].is_waiting

    def steps(self) -> Iterator[tuple[Table, int]]:
        """The counts that we keep. A fused kernel's is on the device."""
        for updater in self.updaters:
            if updater.spec.counts_steps and not isinstance(updater, FusedKernel):
                yield from updater.steps().items()

    def push_rates(self) -> None:
        for updater in self.updaters:
            if isinstance(updater, FusedKernel):
                updater.push_rate()

    def _current_options(self, rule: str) -> dict[str, object]:
        group, built = options_of(self._rules[rule].groups[0]), self._options[rule]
        lost = [key for key in _USUAL_OPTIONS if key not in built and group.get(key)]
        cause = "its optimizer reads no such option after the build"
        if (
            group.get("weight_decay_mode") == "NONE"
            and group["weight_decay"] != built["weight_decay"]
        ):
            lost, cause = ["weight_decay"], "its `weight_decay_mode` is NONE"
        if not lost and rule in self._in_backward:
            lost = [key for key in built if group[key] != built[key]]
            cause = "the fused kernel takes only the rate from its group; set `update: AT_STEP`"
        if lost and rule not in self._reported:
            self._reported.add(rule)
            warn(f"something wrote {listing(lost)} of `{rule}`, to no effect: {cause}")
        return {key: group[key] for key in built} | {"lr": float(group["lr"])}
