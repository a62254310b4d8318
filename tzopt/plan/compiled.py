"""`compile`, held against the parameters that each rule has got."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tzopt.diagnostics import Report
from tzopt.plan.facts import ParameterFacts
from tzopt.resolve.recipe import Recipe


def check_compiled_rules(
    recipe: Recipe, owned: Mapping[str, Sequence[ParameterFacts]], report: Report
) -> None:
    if not recipe.compiles:
        return
    span = recipe.at("dense_optimizer", "compile")
    rules = [r for r in recipe.rules_of("dense") if not r.frozen and r.dense_spec.formula]
    if rules and not any(owned.get(rule.name) for rule in rules):
        message = "`compile` does nothing, since no rule that it applies to has a parameter"
        report.add("no-effect", span, message, "remove it")
    for rule in (rule for rule in rules if rule.dense_spec.formula == "whole tensors"):
        if sharded := [p.names[0] for p in owned.get(rule.name, ()) if p.is_distributed]:
            message = (
                f"`compile` cannot go with `{rule.written.optimizer.name}` under FSDP2 or tensor "
                f"parallelism: the update of `{sharded[0]}` needs the other ranks' shards"
            )
            report.add("unsupported", span, message, "remove `compile`")
