"""`vary`: that its setting can follow a curve, stays in its range, and reaches some parameter."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from tzopt.catalog.schedule import Schedule
from tzopt.catalog.segments import written_points
from tzopt.diagnostics import Report, Section, listing, nearest, quote, respell
from tzopt.resolve.check_schedules import check_schedule
from tzopt.resolve.inherit import SIDES, rule_sections
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule, Side
from tzopt.syntax import schema
from tzopt.syntax.values import is_in_range, range_of

_DENSE = schema.ROOT.fields_by_name["dense_optimizer"].message_type
_LR_SCALE = _DENSE.fields_by_name["part_optimizers"].message_type.fields_by_name["lr_scale"]
_DECAY = _DENSE.fields_by_name["ema"].message_type.fields_by_name["decay"]


def check_varying(recipe: Recipe, report: Report) -> None:
    used = set()
    for rule in (rule for rule in recipe.rules if not rule.frozen):
        for name, schedule in rule.varying:
            used.add(schedule.written)
            _check_in_rule(rule, name, schedule, report)
    for block in filter(None, (recipe.written.child(f"{side}_optimizer") for side in SIDES)):
        for owner in (block, *rule_sections(block)):
            _check_each_once(owner, report)
        for written in block.children.get("vary", []):
            if written not in used and not (written.damaged or block.damaged):
                message = "this `vary` does nothing, since no rule inherits it"
                report.add("no-effect", written.span, message, "move it into a rule")
    if (averaging := recipe.averaging) and averaging.varying_decay:
        _check_curve(averaging.varying_decay, averaging.decay, _DECAY, report)
        _check_each_once(averaging.written, report)
        for written in averaging.written.children["vary"]:
            if written.has("setting") and written["setting"] != "decay":
                _refuse_setting(written, "`ema`", ["decay"], report)


def _check_in_rule(rule: Rule, name: str, schedule: Schedule, report: Report) -> None:
    written, optimizer, own = schedule.written, rule.written.optimizer, rule.own_value(name)
    fields = _numbers_of(rule.side, optimizer.name)
    if name == "lr":
        message, help = "`vary` is for settings other than `lr`", "use `segmented_learning_rate`"
        report.add("bad-value", written.at("setting"), message, f"{help}, or vary `lr_scale`")
    elif name not in fields and not rule.spec.is_plugin:
        _refuse_setting(written, f"`{optimizer.name}`", list(fields), report)
    elif not own and rule.spec.keeps_state_for(name):
        message = f"`{optimizer.name}` keeps no state for `{name}` unless that is above 0"
        report.add("conflict", written.at("setting"), message, f"set `{name}` in it too")
    else:
        _check_curve(schedule, own, fields.get(name), report)
        if (switch := rule.spec.switch_of(name)) and optimizer.is_off(switch):
            message = f"`{name}` does nothing without `{switch}`"
            report.add("no-effect", written.at("setting"), message, f"set `{switch}`")


@cache
def _numbers_of(side: Side, optimizer: str) -> Mapping[str, schema.Field]:
    block = schema.ROOT.fields_by_name[f"{side}_optimizer"].message_type
    fields = block.fields_by_name[optimizer].message_type.fields
    numbers = {field.name: field for field in fields if field.type == field.TYPE_DOUBLE}
    fixed = ("lr", "initial_accumulator_value", "max_gradient")
    return {name: numbers[name] for name in numbers if name not in fixed} | {"lr_scale": _LR_SCALE}


def _check_curve(
    schedule: Schedule, own: float | None, field: schema.Field | None, report: Report
) -> None:
    """A plugin's own value and range are not known here."""
    written = schedule.written
    check_schedule(schedule, own, report)
    for point, span, _ in written_points(written):
        if field and own is not None and not is_in_range(field, value := point.value(own)):
            message = f"this takes `{written['setting']}` to {value:g}"
            report.add("out-of-range", span, message, f"it must stay {range_of(field)}")


def _refuse_setting(written: Section, owner: str, known: list[str], report: Report) -> None:
    span, near = written.at("setting"), nearest(written["setting"], known)
    help = f"did you mean `{near[0]}`?" if near else f"it has {listing(known, len(known))}"
    message = f"{owner} has no {quote(written['setting'])} that can vary"
    report.add("bad-value", span, message, help, respell(span, near))


def _check_each_once(owner: Section, report: Report) -> None:
    seen = set()
    for written in owner.children.get("vary", []):
        if not written.has("setting"):
            continue
        if (name := written["setting"]) in seen:
            message = f"{quote(name)} varies twice"
            report.add("duplicate", written.at("setting"), message, "put all in one `vary`")
        seen.add(name)
