"""A Plan's rules and parameters as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tzopt.plan.assignment import Assignment
from tzopt.plan.trace import RateTrace
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule

Summary = dict[str, Any]


def summarize_owner(
    rule: Rule, owned: Sequence[Assignment], recipe: Recipe, has_model: bool
) -> Summary:
    summary = summarize_rule(rule, recipe)
    ways = dict.fromkeys((a.update, a.update_reason) for a in owned if a.update)
    summary["table_updates"] = [{"update": update, "reason": reason} for update, reason in ways]
    if has_model:
        summary |= totals(owned) | {"parameters": list(map(summarize_parameter, owned))}
    return summary


def summarize_rule(rule: Rule, recipe: Recipe) -> Summary:
    trace = RateTrace.of(rule, recipe)
    rates: tuple[float | None, ...] = None, None, None
    needs: tuple[str, ...] = (trace.option,) if trace.is_guess and trace.schedules else ()
    if trace.is_whole:
        with suppress(Exception):  # a plugin's curve may end before a run of guessed length does
            rates = trace.first, trace.peak, trace.last
    else:
        needs = trace.missing_options
    return {
        "name": rule.name,
        "frozen": rule.frozen,
        "optimizer": None if rule.frozen else rule.optimizer_class,
        "lr": rule.lr if rule.uses_lr else None,
        "settings": rule.settings,
        "lr_scale": rule.lr_scale,
        "schedule": None if rule.frozen else str(rule.schedule or "constant"),
        "varying": {setting: str(schedule) for setting, schedule in rule.varying},
        "frozen_updates": rule.frozen_updates,
        "frozen_epochs": rule.frozen_epochs,
        "clamp": rule.clamp._asdict() if rule.clamp else None,
        "unit": trace.unit,
        **dict(zip(("first_lr", "peak_lr", "last_lr"), rates, strict=True)),
        "needs": " ".join(needs) or None,
    }


def summarize_parameter(assignment: Assignment) -> Summary:
    fields = ("name", "aliases", "shape", "state_bytes", "no_decay", "update", "update_reason")
    return {field: getattr(assignment, field) for field in (*fields, "why", "lr_factor")}


def totals(assignments: Sequence[Assignment]) -> Summary:
    sizes = [assignment.state_bytes for assignment in assignments]
    return {
        "weights": sum(math.prod(assignment.shape) for assignment in assignments),
        "state_bytes": None if None in sizes else sum(filter(None, sizes)),
    }
