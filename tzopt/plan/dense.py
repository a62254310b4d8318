"""The dense parameters' part of the Plan: each one's owner, its exemption and its bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tzopt.diagnostics import Report, quote
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.matching import match, match_groups
from tzopt.plan.plan import Assignment
from tzopt.resolve.name_index import NameIndex
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule, with_settings


def plan_dense(
    recipe: Recipe, model: ModelFacts, report: Report
) -> tuple[list[Rule], list[Assignment]]:
    """The rules as they will train, and what each parameter gets."""
    rules, parameters = recipe.rules_of("dense"), model.parameters
    if rules and not parameters:
        message, help = "`dense_optimizer` has no parameter to train", "remove it"
        report.add("no-match", recipe.at("dense_optimizer"), message, help)
        return rules, []
    if groups := [rule for rule in rules if rule.origin is Origin.CALLER]:
        rules, owners = groups, match_groups(groups, [p.names[0] for p in parameters], report)
    else:
        aliases, tables = [p.names for p in parameters], (t.parameter for t in model.tables)
        owners = match(recipe, "dense", aliases, report, model.untrainable, tables)

    owned = defaultdict(list)
    for parameter, owner in zip(parameters, owners, strict=True):
        owned[owner.rule.name].append(parameter)
    final = {rule.name: _fused_where_legal(rule, owned[rule.name]) for rule in rules}
    exempt, assignments = _exempt_from_decay(recipe, parameters, report), []
    for parameter, owner in zip(parameters, owners, strict=True):
        rule, name = final[owner.rule.name], parameter.names[0]
        identity = (name, parameter.names, parameter.shape, rule, owner.why)
        if rule.frozen:
            assignments.append(Assignment(*identity))
            continue
        if rule.spec.is_plugin:
            size = model.measure_plugin_state(base_of(rule, recipe), rule, parameter)
        else:
            size = rule.dense_spec.state_bytes(rule.settings, parameter.shape, parameter.itemsize)
        others = tuple(_other_bytes(recipe, parameter))
        assignments.append(Assignment(*identity, size, name in exempt, other_bytes=others))
    _check_decays_are_used(recipe, assignments, report)
    return list(final.values()), assignments


def base_of(rule: Rule, recipe: Recipe) -> Rule:
    """The rule whose settings its class is constructed with."""
    return (recipe.block("dense") or rule) if rule.origin is Origin.CALLER else rule


def _other_bytes(recipe: Recipe, parameter: ParameterFacts) -> Iterator[tuple[str, int]]:
    in_fp32 = math.prod(parameter.shape) * max(parameter.itemsize, 4)
    if recipe.averaging:
        yield "averages", in_fp32
    if recipe.window > 1:
        yield "accumulation", in_fp32


def _fused_where_legal(rule: Rule, parameters: list[ParameterFacts]) -> Rule:
    if rule.frozen or not parameters or {"fused", "foreach"} & rule.settings.keys():
        return rule
    spec, distributed = rule.dense_spec, {parameter.is_distributed for parameter in parameters}
    if True in distributed and (False in distributed or not spec.fuses_dtensors):
        return rule
    is_legal = spec.may_fuse(rule.settings) and all(
        p.is_plain and p.device in spec.fused_on and (p.itemsize >= 4 or p.device != "cpu")
        for p in parameters
    )
    return with_settings(rule, fused=True) if is_legal else rule


def _exempt_from_decay(
    recipe: Recipe, parameters: Sequence[ParameterFacts], report: Report
) -> set[str]:
    if recipe.no_decay is None:
        return set()
    if not recipe.no_decay:
        return {p.names[0] for p in parameters if len(p.shape) <= 1 or p.in_norm}
    names, exempt = NameIndex(name for p in parameters for name in p.names), set()
    with report.as_severity("error" if "dense" in recipe.strict_sides else None):
        for index, pattern in enumerate(recipe.no_decay):
            exempt.update(found := names.matching(pattern))
            if not found:
                span = recipe.at("dense_optimizer", "no_decay", "regex_pattern", index=index)
                message = f"{quote(pattern, 200)} in `no_decay` matches no parameter"
                report.add("no-match", span, message, names.near(pattern, is_pattern=True))
    return {p.names[0] for p in parameters if not exempt.isdisjoint(p.names)}


def _check_decays_are_used(recipe: Recipe, assignments: list[Assignment], report: Report) -> None:
    usual = block.settings.get("weight_decay") if (block := recipe.block("dense")) else None
    decaying = {assignment.rule.name for assignment in assignments if not assignment.no_decay}
    for name, rule in {a.rule.name: a.rule for a in assignments}.items():
        if name not in decaying and rule.settings.get("weight_decay") not in (None, 0, usual):
            message = f"the `weight_decay` of rule `{name}` does nothing"
            help = "`no_decay` exempts all that it owns: remove one of them"
            report.add("no-effect", rule.written.optimizer.at("weight_decay"), message, help)
