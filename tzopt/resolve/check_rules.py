"""Each rule as it will train, wherever its settings came from, and a block's rules together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tzopt.catalog.schedule import OPEN
from tzopt.diagnostics import Report, Section, Span, listing
from tzopt.resolve.check_schedules import check_lr_is_used, check_schedule
from tzopt.resolve.fit import schedule_of
from tzopt.resolve.inherit import rule_sections
from tzopt.resolve.rule import Origin, Rule
from tzopt.resolve.selector import check_patterns, check_selectors
from tzopt.syntax import schema

_RULE_SETTINGS = (
    "optimizer",
    "learning_rate",
    "lr",
    "weight_decay",
    "lr_scale",
    "update",
    "vary",
    "first_step",
    "frozen_updates",
    "frozen_epochs",
    "clamp",
)


def check_block(block: Section, rules: Sequence[Rule], report: Report) -> None:
    sections = rule_sections(block)
    heirs = [
        section for section in sections if section.lacks("optimizer") and not section["frozen"]
    ]
    if block.lacks("optimizer") and (heirs or not sections):
        every = schema.members(schema.ROOT.fields_by_name[block.name].message_type, "optimizer")
        help = f"add one of {listing(every, len(every))}"
        report.add("missing", block.span, f"`{block.name}` names no optimizer", help)
    check_selectors(sections, report)
    for section in sections:
        _check_rule_section(section, section is sections[-1], report)
    check_rules(rules, report)
    _check_first_step(block, rules, report)
    _check_decay_is_used(block, rules, report)
    if block["strict_matching"] and block.lacks("part_optimizers", "table_optimizers", "no_decay"):
        message = "`strict_matching` does nothing without rules"
        report.add("no-effect", block.at("strict_matching"), message, "remove it")


def check_rules(rules: Sequence[Rule], report: Report) -> None:
    for rule in rules:
        if not rule.frozen:
            _check_rule(rule, report)
        elif rule.written.schedule:  # its optimizer is missing or wrong, which is reported
            check_schedule(rule.written.schedule, None, report)
    for users in _sharing("lr", rules):
        is_used = any(rule.uses_lr for rule in users)
        for rule in users:
            if rule.schedule and (rule.lr == 0 or not is_used):
                check_lr_is_used(rule.written.optimizer, rule.schedule, report)


def _sharing(field: str, rules: Sequence[Rule]) -> list[list[Rule]]:
    """For each place where this field of an optimizer is written, the rules that get it."""
    users: defaultdict[Span, list[Rule]] = defaultdict(list)
    for rule in rules:
        if rule.written.optimizer.has(field):
            users[rule.written.optimizer.at(field)].append(rule)
    return list(users.values())


def _check_rule(rule: Rule, report: Report) -> None:
    section, optimizer, schedule = rule.written[:3]
    rule.spec.check(optimizer, report)
    has_decay = "weight_decay" in optimizer.defaults or rule.spec.is_plugin
    if optimizer.has("weight_decay") and not has_decay:
        message = f"the inherited `{optimizer.name}` has no `weight_decay`"
        help = "give the rule an optimizer that has, or remove it"
        report.add("conflict", optimizer.at("weight_decay"), message, help)
    if schedule and (section.has("learning_rate") or not schedule.is_flat):
        rule.spec.check_schedule(optimizer, schedule, report)
    if schedule and schedule is rule.schedule:
        check_schedule(schedule, None if "lr" in optimizer.damaged else rule.lr, report)
        if rule.origin is not Origin.BLOCK and section.lacks("learning_rate"):
            _check_inherited_rates(rule, report)
    is_unsure = optimizer.damaged or "learning_rate" in section.damaged
    if rule.uses_lr and optimizer.lacks("lr") and not is_unsure:
        message = f"`{optimizer.name}` has no `lr`, so it trains at {rule.lr:g}"
        report.add("default-lr", optimizer.span, message, "add `lr: ...`")


def _check_inherited_rates(rule: Rule, report: Report) -> None:
    """Warn where a rule's own `lr` lasts only until its block's schedule sets a higher one."""
    section, optimizer, schedule = rule.written[:3]
    assert schedule
    if schedule.written.damaged or section.lacks("lr", "optimizer"):
        return
    if 0 < rule.lr < (peak := max(schedule.spec.later_rates(dict(schedule.arguments)), default=0)):
        name = schedule.written.name
        message = f"`lr` is {rule.lr:g}, but the block's `{name}` takes it to {peak:g}"
        help = "give this rule a schedule of its own, or scale the block's curve with `lr_scale`"
        report.add("above-lr", optimizer.at("lr"), message, help)


def _check_rule_section(rule: Section, is_last: bool, report: Report) -> None:
    """What is written in a rule, but that resolving it would drop."""
    for field in filter(rule.has, _RULE_SETTINGS):
        name = getattr(rule.child(field), "name", field)
        if rule["frozen"]:
            message = f"a `frozen` rule has no use for `{name}`"
            report.add("conflict", rule.at(field), message, "keep one of them")
        elif field in ("lr", "weight_decay") and (optimizer := rule.child("optimizer")):
            message = f"`{field}` here changes an inherited optimizer, but this rule has its own"
            report.add("conflict", rule.at(field), message, f"move it into `{optimizer.name}`")
    if clamp := rule.child("clamp"):
        _check_clamp(clamp, report)
    if is_last and rule.lacks(*_RULE_SETTINGS, "frozen") and not rule.damaged:
        help = "give it an optimizer, a schedule, `lr`, `lr_scale`, `weight_decay` or `frozen`"
        report.add("no-effect", rule.span, f"this one of `{rule.name}` changes nothing", help)


def _check_clamp(clamp: Section, report: Report) -> None:
    if clamp.lacks("min", "max"):
        report.add("missing", clamp.span, "`clamp` has no bound", "add `min`, `max` or both")
    elif clamp.has("min") and clamp.has("max") and clamp["min"] > clamp["max"]:
        report.add("conflict", clamp.at("max"), "`max` is below `min`", "swap them")


def _check_first_step(block: Section, rules: Sequence[Rule], report: Report) -> None:
    shifted = {rule.written.rule: rule.schedule for rule in rules}
    shifted.setdefault(block, schedule_of(block, OPEN, OPEN))
    for section, schedule in shifted.items():
        is_lost = schedule is None or schedule.is_flat or not schedule.first_step
        if section["first_step"] and is_lost and not (section.damaged or section["frozen"]):
            message = "`first_step` does nothing without a schedule beside it"
            report.add("no-effect", section.at("first_step"), message, "remove it")


def _check_decay_is_used(block: Section, rules: Sequence[Rule], report: Report) -> None:
    for users in _sharing("weight_decay_mode", rules):
        optimizer = users[0].written.optimizer
        if not (optimizer.is_off("weight_decay_mode") or any(map(_may_decay, users))):
            message = "`weight_decay_mode` does nothing while `weight_decay` is 0"
            help = "set `weight_decay`, or remove it"
            report.add("no-effect", optimizer.at("weight_decay_mode"), message, help)
    if no_decay := block.child("no_decay"):
        check_patterns(no_decay, report)
        check_patterns(no_decay, report, "also")
        if no_decay["like_trainer"] and no_decay.has("regex_pattern"):
            message = "`like_trainer` and `regex_pattern` both replace the default"
            report.add("conflict", no_decay.at("regex_pattern"), message, "add patterns in `also`")
        if not (block.damaged or any(map(_may_decay, rules))):
            message = "`no_decay` does nothing while `weight_decay` is 0 everywhere"
            report.add("no-effect", no_decay.span, message, "set `weight_decay`, or remove it")


def _may_decay(rule: Rule) -> bool:
    """A plugin's default is not known, and neither is what a damaged setting was meant to be."""
    is_damaged = bool(rule.written.rule.damaged or rule.written.optimizer.damaged)
    return (
        is_damaged
        or (rule.may_decay and rule.own_value("weight_decay") != 0)
        or "weight_decay" in dict(rule.varying)
    )
