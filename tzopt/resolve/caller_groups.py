"""The groups that a program gives, as rules that inherit and are checked like any other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tzopt.diagnostics import Report, Section
from tzopt.diagnostics.places import from_python
from tzopt.protos.optimizer_pb2 import PartOptimizer
from tzopt.resolve.check_rules import check_rules
from tzopt.resolve.inherit import inherit
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule, Written
from tzopt.resolve.selector import Selector
from tzopt.syntax import schema
from tzopt.syntax.tree import Scalar
from tzopt.syntax.values import BadValue, convert


class CallerGroup(NamedTuple):
    parameters: tuple[str, ...]
    options: Mapping[str, Any]
    is_added: bool = False
    """Whether it is from `add_param_group`, which leaves the config's rules in force."""


def with_caller_groups(recipe: Recipe, groups: Sequence[CallerGroup], report: Report) -> Recipe:
    if not (groups and (dense := recipe.rules_of("dense"))):
        return recipe
    replaces_rules = not groups[0].is_added
    if replaces_rules and (recipe.no_decay is not None or dense[0].origin is not Origin.BLOCK):
        field = "part_optimizers" if recipe.no_decay is None else "no_decay"
        message = f"`params` and the config's `{field}` both group the parameters: keep one of them"
        report.abandon(
            "conflict", recipe.at("dense_optimizer", field), message, f"remove `{field}`"
        )
    if (block := recipe.block("dense")) is None:
        message = "an added group inherits the optimizer of `dense_optimizer`, which names none"
        report.abandon("bad-group", recipe.at("dense_optimizer"), message, "name one there")
    rules = [_rule(index, group, block, report) for index, group in enumerate(groups)]
    with report.as_severity("warning"):  # torch takes any value in a group, and some mean to
        for rule in rules:
            _check_limits(rule.written.rule, block.written.optimizer.name, report)
        check_rules(rules, report)
    for name, schedule in block.varying if replaces_rules else ():
        if not any(name in dict(rule.varying) for rule in rules):
            message = f"`{name}` cannot vary, since every group of `params` sets it"
            report.add("no-effect", schedule.written.span, message, "take it out of some of them")
    return replace(recipe, rules=(*recipe.rules, *rules))


def _rule(index: int, group: CallerGroup, block: Rule, report: Report) -> Rule:
    settings = block.dense_spec.from_options(group.options, block.settings)
    for name in ("lr", "lr_scale"):
        if (value := settings.pop(name, None)) is not None:
            settings[name] = float(value)
    section = from_python(f"<params[{index}]>", settings)
    selector = Selector(parameters=group.parameters)
    origin = Origin.ADDED if group.is_added else Origin.CALLER
    rule = Rule(f"dense/group{index}", "dense", origin, selector, written=Written(section))
    rule = inherit(rule, block.written.optimizer, block.written.schedule, dict(block.varying))
    if settings.get("lr") and not rule.uses_lr:
        message = f"the `lr` of group {index} of `params` would be ignored"
        help = f"the schedule, {rule.schedule}, has rates of its own: remove one of them"
        report.abandon("bad-group", section.at("lr"), message, help)
    return rule


def _check_limits(section: Section, optimizer: str, report: Report) -> None:
    rule_fields: Mapping[str, schema.Field] = PartOptimizer.DESCRIPTOR.fields_by_name
    fields = {**rule_fields, **rule_fields[optimizer].message_type.fields_by_name}
    for name, value in section.values.items():
        is_number = isinstance(value, int | float)  # and no tensor
        if is_number and name in fields and fields[name].type == fields[name].TYPE_DOUBLE:
            try:
                convert(fields[name], Scalar("word", str(value), section.at(name)), report)
            except BadValue as bad:
                report.add(bad.code, section.at(name), bad.message, bad.help)
