"""Which rules `compile` applies to, and where it cannot or would do nothing."""

from __future__ import annotations

from tzopt.diagnostics import Report
from tzopt.resolve.recipe import Recipe


def check_compile(recipe: Recipe, report: Report) -> None:
    if not recipe.compiles:
        return
    span = recipe.at("dense_optimizer", "compile")
    trained = [rule for rule in recipe.rules_of("dense") if not rule.frozen]
    if plugins := [rule for rule in trained if rule.custom_type]:
        message = f"`compile` cannot take a plugin, as in `{plugins[0].name}`: its code is not ours"
        report.add("conflict", span, message, "remove `compile`, or use a built-in optimizer")
    elif trained and not any(rule.dense_spec.formula for rule in trained):
        message = "`compile` does nothing, since all the dense optimizers are torch's own classes"
        report.add("no-effect", span, message, "remove it")
