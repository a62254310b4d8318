"""A weight decay that is too small for fp32."""

from __future__ import annotations

from collections.abc import Sequence

from tzopt.diagnostics import Report
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import ModelFacts
from tzopt.plan.trace import RateTrace
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule

# 1 - x is 1 in fp32, for any x up to this.
_LOST_IN_FP32 = 2**-25


def check_rounding(
    recipe: Recipe, model: ModelFacts, assignments: Sequence[Assignment], report: Report
) -> None:
    trained = {a.name: a for a in assignments if not a.rule.frozen}
    in_fp64 = {p.names[0] for p in model.parameters if p.itemsize > 4}
    in_fp64 |= {table.parameter for table in model.tables if table.itemsize > 4}
    decaying = (a for a in trained.values() if not a.no_decay and a.name not in in_fp64)
    for rule in {assignment.rule.name: assignment.rule for assignment in decaying}.values():
        _check_decay(recipe, rule, report)


def _check_decay(recipe: Recipe, rule: Rule, report: Report) -> None:
    decay = rule.spec.decay_per_rate(rule.settings)
    if not decay or (rule.uses_lr and rule.lr * rule.lr_scale * decay > _LOST_IN_FP32):
        return
    peak = RateTrace.of(rule, recipe).peak
    if 0 < peak * decay <= _LOST_IN_FP32:
        report.add(
            "rounds-away",
            rule.written.optimizer.at("weight_decay"),
            f"at the highest rate of `{rule.name}`, `weight_decay` takes {peak * decay:.2g} of a "
            "weight, which rounds away even in fp32",
            f"that must be above {_LOST_IN_FP32:.0e}: raise `weight_decay`, or set it to 0",
        )
