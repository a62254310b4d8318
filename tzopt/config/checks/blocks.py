"""An optimizer block with its rules: what each selects, sets and inherits."""

from __future__ import annotations

from tzopt.config import patterns, schema
from tzopt.config.bind import Node
from tzopt.config.checks.optimizers import check_optimizer, check_weight_decay
from tzopt.config.checks.schedules import (
    Run,
    check_inherited_rates,
    check_lr_is_used,
    check_schedule,
    is_flat,
    own_rates,
)
from tzopt.config.diagnostics import Report, listing, quote

_RULE_SETTINGS = ("optimizer", "learning_rate", "lr", "weight_decay", "lr_scale")
# Comparing rules takes quadratic time. Past this many, `build` finds the hidden ones by name.
_MOST_RULES_COMPARED = 200


def rules_of(block: Node) -> list[Node]:
    return block.children.get("part_optimizers") or block.children.get("table_optimizers", [])


def check_block(block: Node, run: Run, report: Report) -> None:
    rules = rules_of(block)
    heirs = [rule for rule in rules if rule.lacks("optimizer") and not rule["frozen"]]
    if block.lacks("optimizer") and (heirs or not rules):
        every = schema.members(block.message.DESCRIPTOR, "optimizer")
        help = f"add one of {listing(every, len(every))}"
        report.add("missing", block.span, f"`{block.name}` names no optimizer", help)
    _check_training(block, block, run, report)
    for rule in rules:
        _check_selector(rule, report)
        _check_rule_settings(rule, rule is rules[-1], report)
        if not rule["frozen"]:
            _check_training(rule, block, run, report)
    _check_hidden_rules(rules[:_MOST_RULES_COMPARED], report)
    _check_decay_is_used(block, rules, report)
    if (ema := block.child("ema")) and ema["decay"] == 1:
        message = "with `decay: 1` the average never moves from the first update's weights"
        report.add("no-effect", ema.at("decay"), message, "use such as 0.999")
    if block["strict_matching"] and block.lacks("part_optimizers", "table_optimizers"):
        message = "`strict_matching` does nothing without rules"
        report.add("no-effect", block.at("strict_matching"), message, "remove it")


def _check_training(owner: Node, block: Node, run: Run, report: Report) -> None:
    """The optimizer, rate and schedule that a block or rule ends up with."""
    own = owner.child("optimizer")
    optimizer = own or (block.child("optimizer") if owner.lacks("optimizer") else None)
    scheduled_by = block if owner.lacks("learning_rate") else owner
    schedule = scheduled_by.child("learning_rate")
    if own:
        check_optimizer(own, report)
    if optimizer is None:
        if schedule:
            check_schedule(schedule, None, run, report)
        return
    check_weight_decay(own or owner, optimizer, report)
    rated_by = owner if own is None and not owner.lacks("lr") else optimizer
    if optimizer["relative_step"]:
        _check_relative_step(rated_by, schedule, scheduled_by is owner, report)
        return
    if optimizer["type"] == "Rprop" and schedule and not is_flat(schedule):
        message = f"Rprop reads its rate only at the first update, so `{schedule.name}` is lost"
        report.add("no-effect", schedule.span, message, "remove the schedule")
    if schedule:
        lr = None if "lr" in rated_by.damaged else rated_by["lr"]
        check_schedule(schedule, lr, run, report)
        is_shared = rated_by is optimizer and (own is None or _rate_has_heirs(owner))
        if rated_by.has("lr") and (rated_by["lr"] == 0 or not is_shared):
            check_lr_is_used(rated_by, schedule, report)
        if scheduled_by is not owner and (own or owner.has("lr")):
            check_inherited_rates(rated_by, schedule, report)
    unsure = "relative_step" in optimizer.damaged or "learning_rate" in scheduled_by.damaged
    if rated_by.lacks("lr") and own_rates(schedule) is None and not unsure:
        message = f"`{optimizer.name}` has no `lr`, so it trains at {optimizer['lr']:g}"
        report.add("default-lr", optimizer.span, message, "add `lr: ...`")


def _rate_has_heirs(block: Node) -> bool:
    """Whether a rule uses the block's `lr` under a schedule of its own."""
    return any(
        rule.lacks("optimizer", "lr")
        and rule.has("learning_rate")
        and own_rates(rule.child("learning_rate")) is None
        for rule in rules_of(block)
    )


def _check_relative_step(
    rated_by: Node, schedule: Node | None, is_own_schedule: bool, report: Report
) -> None:
    if rated_by.has("lr"):
        message = "`relative_step` sets the rate itself, so `lr` would be ignored"
        report.add("conflict", rated_by.at("lr"), message, "keep one; `lr_scale` scales a curve")
    if schedule and (is_own_schedule or not is_flat(schedule)):
        message = f"`relative_step` sets the rate itself, so `{schedule.name}` would be ignored"
        help = "keep one, or move the schedule into the rules that it is for"
        report.add("conflict", schedule.span, message, help)


def _names_field(rule: Node) -> str:
    return "table" if rule["module"] is None else "module"


def _check_selector(rule: Node, report: Report) -> None:
    by_name = _names_field(rule)
    if rule.lacks("regex_pattern", by_name):
        message = f"this rule has neither `regex_pattern` nor `{by_name}`"
        report.add("missing", rule.span, message, "add one, to say what it selects")
    elif rule.has("regex_pattern") and rule.has(by_name):
        message = f"this rule has both `regex_pattern` and `{by_name}`"
        report.add("conflict", rule.at(by_name), message, "keep one, or make two rules")
    check_patterns(rule, report)
    for index, name in enumerate(rule[by_name] if rule.has(by_name) else ()):
        if not name or "*" in name or name.endswith("."):
            help = "write a whole name, or use `regex_pattern`"
            message = f"`{by_name}` is {quote(name)}, which is not a name"
            report.add("bad-value", rule.at(by_name, index), message, help)


def check_patterns(node: Node, report: Report) -> None:
    if not node.has("regex_pattern"):
        return
    given = node["regex_pattern"]
    for index, pattern in enumerate([given] if isinstance(given, str) else given):
        if problem := patterns.regex_problem(pattern) if pattern else "it is empty":
            help = "write a Python regular expression that matches whole names"
            if pattern.startswith("*"):
                help = f"it is a regular expression, not a glob: try {quote('.' + pattern)}"
            span = node.at("regex_pattern", index)
            report.add("bad-regex", span, f"`regex_pattern` is not valid: {problem}", help)
            node.damaged.add("regex_pattern")


def _check_rule_settings(rule: Node, is_last: bool, report: Report) -> None:
    for field in filter(rule.has, _RULE_SETTINGS):
        name = getattr(rule.child(field), "name", field)
        if rule["frozen"]:
            message = f"a `frozen` rule has no use for `{name}`"
            report.add("conflict", rule.at(field), message, "keep one of them")
        elif field in ("lr", "weight_decay") and (optimizer := rule.child("optimizer")):
            message = f"`{field}` here changes an inherited optimizer, but this rule has its own"
            report.add("conflict", rule.at(field), message, f"move it into `{optimizer.name}`")
    if is_last and rule.lacks(*_RULE_SETTINGS, "frozen") and not rule.damaged:
        help = "give it an optimizer, a schedule, `lr`, `lr_scale`, `weight_decay` or `frozen`"
        report.add("no-effect", rule.span, f"this one of `{rule.name}` changes nothing", help)


def _check_hidden_rules(rules: list[Node], report: Report) -> None:
    earlier: list[tuple[Node, str]] = []
    for rule in rules:
        field = "regex_pattern" if rule.has("regex_pattern") else _names_field(rule)
        if not rule.has(field):
            continue
        own = _as_patterns(rule, field)
        hiders = [next((r for r, p in earlier if patterns.covers(p, mine)), None) for mine in own]
        if all(hiders) and hiders[0]:
            message = f"an earlier rule takes all that `{field}` {quote(rule[field])} selects"
            help = (
                f"the first match wins, so put the narrower one before line {hiders[0].span.line}"
            )
            report.add("hidden-rule", rule.at(field), message, help)
        earlier += [(rule, pattern) for pattern in _as_patterns(rule, field, as_earlier=True)]
        del earlier[_MOST_RULES_COMPARED:]


def _as_patterns(rule: Node, field: str, as_earlier: bool = False) -> list[str]:
    if field == "regex_pattern":
        return [rule[field]]
    names = [name.replace(".", "\\.") for name in rule[field][:_MOST_RULES_COMPARED]]
    if field == "table":
        return names
    under = [f"{name}\\..*" for name in names]
    return under + names if as_earlier else under


def _check_decay_is_used(block: Node, rules: list[Node], report: Report) -> None:
    optimizers = [found for owner in (block, *rules) if (found := owner.child("optimizer"))]
    rules_decay = any(rule["weight_decay"] or rule.damaged for rule in rules)
    for optimizer in optimizers:
        if optimizer["weight_decay_mode"] and not (
            optimizer["weight_decay"] or optimizer.damaged or rules_decay
        ):
            message = "`weight_decay_mode` does nothing while `weight_decay` is 0"
            help = "set `weight_decay`, or remove it"
            report.add("no-effect", optimizer.at("weight_decay_mode"), message, help)
    if no_decay := block.child("no_decay"):
        check_patterns(no_decay, report)
        may_decay = any(o["weight_decay"] != 0 or o.damaged for o in optimizers)
        if not (may_decay or rules_decay or block.damaged):
            message = "`no_decay` does nothing while `weight_decay` is 0 everywhere"
            report.add("no-effect", no_decay.span, message, "set `weight_decay`, or remove it")
