"""Updates that the weights' dtype would round away."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tzopt.diagnostics import Report, listing
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.plan import Assignment
from tzopt.plan.tables import kernel_rounds_to_nearest
from tzopt.plan.trace import RateTrace
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule

# 1 - x is 1 in fp32, for any x up to this.
_LOST_IN_FP32 = 2**-25


def check_rounding(
    recipe: Recipe, model: ModelFacts, assignments: Sequence[Assignment], report: Report
) -> None:
    trained = {a.name: a for a in assignments if not a.rule.frozen}
    check_native_halves(recipe, (p for p in model.parameters if p.names[0] in trained), report)

    fused = {name for name, assignment in trained.items() if assignment.update == "IN_BACKWARD"}
    nearest = [t for t in model.tables if t.parameter in fused and kernel_rounds_to_nearest(t)]
    if nearest and recipe.rounds_tables_at_random is None:
        report.add(
            "rounds-away",
            recipe.at("sparse_optimizer"),
            f"FBGEMM's CPU kernel rounds the half-precision {listing(t.names[0] for t in nearest)} "
            "to the nearest value, which loses small updates",
            "add `stochastic_rounding: true`, which updates them AT_STEP; or `false`, to accept it",
        )

    in_fp64 = {p.names[0] for p in model.parameters if p.itemsize > 4}
    in_fp64 |= {table.parameter for table in model.tables if table.itemsize > 4}
    decaying = (a for a in trained.values() if not a.no_decay and a.name not in in_fp64)
    for rule in {assignment.rule.name: assignment.rule for assignment in decaying}.values():
        _check_decay(recipe, rule, report)


def check_native_halves(recipe: Recipe, trained: Iterable[ParameterFacts], report: Report) -> None:
    halves = [parameter for parameter in trained if parameter.is_half]
    if not halves or recipe.half_precision is not None:
        return
    dtypes = sorted({parameter.dtype.removeprefix("torch.") for parameter in halves})
    message = f"{listing((p.names[0] for p in halves), 2)}: in {' and '.join(dtypes)}, "
    message += "small updates and weight decay will round away"
    if "float16" in dtypes:
        message += ", and so will small gradients and `eps`, which gives NaN"
    help = (
        "add `half_precision: MASTER_WEIGHTS` to `dense_optimizer`, or STOCHASTIC, which keeps no "
        "copy; NATIVE accepts the loss"
    )
    report.add("rounds-away", recipe.at("dense_optimizer"), message, help)


def _check_decay(recipe: Recipe, rule: Rule, report: Report) -> None:
    decay = rule.spec.decay_per_rate(rule.settings)
    if not decay or (rule.uses_lr and rule.lr * rule.lr_scale * decay > _LOST_IN_FP32):
        return
    peak = RateTrace.of(rule, recipe.updates, recipe.epochs).peak
    if 0 < peak * decay <= _LOST_IN_FP32:
        report.add(
            "rounds-away",
            rule.written.optimizer.at("weight_decay"),
            f"at the highest rate of `{rule.name}`, `weight_decay` takes {peak * decay:.2g} of a "
            "weight, which rounds away even in fp32",
            f"that must be above {_LOST_IN_FP32:.0e}: raise `weight_decay`, or set it to 0",
        )
