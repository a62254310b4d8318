"""`create_scheduler`, and the scheduler that gives each group and table its rule's curves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from torch.optim import Optimizer

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, config_error, listing, quote
from tzopt.dispatcher.blocks import check_has_length, checking_block, single_scheduler
from tzopt.dispatcher.resume import check_loaded_groups, defaults_of, keep_config
from tzopt.dispatcher.tables import adopt_tables
from tzopt.lr_scheduler import BaseLR
from tzopt.model.param_groups import ParamGroup
from tzopt.model.wrappers import is_a
from tzopt.plan.check_dispatcher import check_schedulers
from tzopt.plan.planner import with_plugins_loaded
from tzopt.resolve.check_schedules import check_schedule
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule, Side
from tzopt.step.schedules import set_setting
from tzopt.tables.fused_optimizers import kernel_optimizers, nested

_BY_GROUP = ("part_optimizers", "table_optimizers", "layer_decay", "vary")


def create_scheduler(
    optimizer: Optimizer, optimizer_config: Message, num_steps: int | None = None
) -> BaseLR:
    """The schedules of a block and its rules, on the groups or fused tables of `optimizer`.

    `num_steps` is the number of updates, which `warmup_ratio` and a left-out span need.
    """
    with checking_block(optimizer_config, num_steps=num_steps) as (block, recipe, report):
        has_tables = any(
            is_a(inner, "CombinedOptimizer", "FusedOptimizer") for inner in nested(optimizer)
        )
        if not (has_tables or any(map(block.has, _BY_GROUP))):
            rule = recipe.rules[-1]
            rules = dict.fromkeys(range(len(optimizer.param_groups)), rule)
            check_loaded_groups(optimizer, rules, report)
            scheduler = single_scheduler(optimizer, rule.written.schedule, rule.lr, report)
            keep_config(scheduler, rules)
            return scheduler

        recipe = with_plugins_loaded(recipe)
        schedules = [schedule for rule in recipe.rules for schedule in rule.schedules]
        for schedule in schedules:
            check_has_length(schedule, report)
        check_schedulers(recipe.rules, report)
        side: Side = "sparse" if block.name == "sparse_optimizer" else "dense"
        rules = _rules_by_group(optimizer, recipe, side, report)
        report.raise_errors()
        check_loaded_groups(optimizer, rules, report)
        groups = optimizer.param_groups
        for index, rule in rules.items():
            _note_own_settings(groups[index], rule, optimizer)
        curves = {i: _GroupCurves(rule, groups[i], report) for i, rule in rules.items()}
        _check_curves_are_followed(rules, groups, report)
        # With no curve at all it asks to be stepped once an epoch, as `ConstantLR` does.
        by_epoch = all(schedule.by_epoch for schedule in schedules if not schedule.is_flat)
        scheduler = RulesLR(optimizer, curves, by_epoch)
        keep_config(scheduler, rules)
        return scheduler


def _rules_by_group(
    optimizer: Optimizer, recipe: Recipe, side: Side, report: Report
) -> dict[int, Rule]:
    """By the group's place. In a `CombinedOptimizer`, the other side's groups are left out."""
    groups = dict(enumerate(optimizer.param_groups))
    fused = {id(group) for kernel in kernel_optimizers(optimizer) for group in kernel.param_groups}
    known = adopt_tables(optimizer, recipe, report) if side == "sparse" else None
    if fused or known is not None:
        groups = {i: g for i, g in groups.items() if (id(g) in fused) == (side == "sparse")}
    if side == "dense" and not groups:
        help = "a `fused_optimizer` takes `config.sparse_optimizer`"
        raise config_error("bad-group", "this optimizer has no dense group", help)
    known = known or {}
    return {i: known.get(id(group)) or _rule_of(group, recipe, side) for i, group in groups.items()}


def _rule_of(group: ParamGroup, recipe: Recipe, side: Side) -> Rule:
    """A group that the trainer has made itself follows the block."""
    rules = {rule.name: rule for rule in recipe.rules}
    if side == "sparse" and "rule" not in group and list(rules) != [side]:
        message = "`table_optimizers` needs each group's table, which this optimizer does not tell"
        raise config_error("bad-group", message, "pass the sharded model's `fused_optimizer`")
    if (name := str(group.get("rule", side))) not in rules:
        message = f"a group follows {quote(name)}, but this block has only {listing(rules)}"
        help = "give `create_dense_optimizer` the model, and the same block"
        raise config_error("bad-group", message, help)
    return rules[name]


def _value_in(options: Mapping[str, Any], name: str) -> Any:
    betas = dict(zip(("beta1", "beta2"), options.get("betas", ()), strict=False))
    return options.get(name, betas.get(name))


def _note_own_settings(group: ParamGroup, rule: Rule, optimizer: Optimizer) -> None:
    """A setting that the trainer gave a group does not vary, as with `params` of `build`.

    The group keeps the list, since after a load its values are wherever the curves had got to.
    """
    if names := [name for name, _ in rule.varying if name != "lr_scale"]:
        defaults = defaults_of(optimizer, group)
        usual = {name: (rule.own_value(name), _value_in(defaults, name), None) for name in names}
        own = [name for name in names if _value_in(group, name) not in usual[name]]
        group.setdefault("own_settings", " ".join(own))


def _follows(group: ParamGroup, name: str) -> bool:
    return name not in group.get("own_settings", "").split()


def _check_curves_are_followed(
    rules: Mapping[int, Rule], groups: list[ParamGroup], report: Report
) -> None:
    for index, rule in rules.items():
        for name, curve in rule.varying if "rule" not in groups[index] else ():
            if not any(_follows(groups[other], name) for other in rules):
                message = f"`{name}` cannot vary, since every group sets its own"
                report.add("no-effect", curve.written.span, message, "take it out of some of them")


class _GroupCurves:
    """One group's rate and other varying settings, as functions of the step."""

    def __init__(self, rule: Rule, group: ParamGroup, report: Report) -> None:
        self._factor = group.get("lr_factor", rule.lr_scale)
        schedule, lr = rule.schedule or Schedule(), rule.lr
        start = float(group["initial_lr" if "initial_lr" in group else "lr"])
        # The trainer may have given it another rate. A kernel only rounds its rate to float32.
        is_changed = not math.isclose(start, lr * self._factor, rel_tol=1e-6)
        if is_changed and self._factor and not rule.settings.get("relative_step"):
            lr = start / self._factor
            if rule.schedule:
                check_schedule(schedule, lr, report)
        self._rate = schedule.curve(lr)
        self._varying = {
            name: curve.course(_start_of(name, curve, rule, group))
            for name, curve in rule.varying
            if _follows(group, name) and not (name == "weight_decay" and group.get("no_decay"))
        }
        self._scale = self._varying.pop("lr_scale", None)

    def rate(self, step: int) -> float:
        return float(self._factor * self._rate(step) * (self._scale(step) if self._scale else 1))

    def write_settings(self, group: ParamGroup, step: int) -> None:
        for name, curve in self._varying.items():
            set_setting(group, name, curve(step))


def _start_of(name: str, curve: Schedule, rule: Rule, group: ParamGroup) -> float:
    """Only the group knows a plugin's default. It keeps that for a resume, like `initial_lr`."""
    if (start := rule.own_value(name)) is not None:
        return start
    if type(value := _value_in(group, name)) not in (int, float):
        message = f"`{rule.optimizer_class}` has no number `{name}` in its groups"
        raise config_error("bad-plugin", message, "vary another", curve.written.at("setting"))
    group.setdefault(f"initial_{name}", value)
    return float(group[f"initial_{name}"])


class RulesLR(BaseLR, is_abstract=True):
    """Its state is the step alone, and so is the same on every rank, under any sharding plan."""

    def __init__(
        self, optimizer: Optimizer, curves: Mapping[int, _GroupCurves], by_epoch: bool
    ) -> None:
        self._curves, self._kernels = curves, kernel_optimizers(optimizer)
        super().__init__(optimizer, by_epoch)

    def get_lr(self) -> list[Any]:
        """A group of the other block keeps its rate."""
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            message = "the optimizer has gained a group, which this scheduler would leave out"
            raise config_error("bad-group", message, "make a new one, and call its `set_step`")
        return [
            self._curves[index].rate(self.last_epoch) if index in self._curves else group["lr"]
            for index, group in enumerate(self.optimizer.param_groups)
        ]

    def step(self, epoch: int | None = None) -> None:
        """Move on by one update, or with `by_epoch` by one epoch."""
        super().step(epoch)
        self._write_rates()

    def _write_rates(self) -> None:
        super()._write_rates()
        groups = self.optimizer.param_groups
        for index, curves in self._curves.items():
            curves.write_settings(groups[index], self.last_epoch)
        for kernel in self._kernels:  # or the next lookup would have the last update's rate
            kernel.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The step."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It gives the optimizer and the kernels their rates too."""
        super().load_state_dict({"last_epoch": state_dict["last_epoch"]})
