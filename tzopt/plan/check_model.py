"""What a config asks that this model's parameters cannot take, or that does nothing for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tzopt.catalog.matrices import TensorKind, block_rows
from tzopt.diagnostics import Report, listing
from tzopt.diagnostics.places import MODEL
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.plan import Plan
from tzopt.plan.trace import RateTrace
from tzopt.resolve.name_index import NameIndex
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule

# 1 - x is 1 in fp32, for any x up to this.
_LOST_IN_FP32 = 2**-25


def check_self_updating(recipe: Recipe, model: ModelFacts, report: Report) -> None:
    help = "use a plain module or collection, and leave its training to the config"
    for label, parameters, tables in model.self_updating:
        names = {"dense": NameIndex(parameters, traits=model.traits), "sparse": NameIndex(tables)}
        problem = f"{label} trains by an optimizer of its own"
        for rule in (rule for rule in recipe.rules if rule.origin is Origin.RULE):
            if rule.selector.select(names[rule.side]):
                message = f"{problem}, so rule `{rule.name}` cannot reach it"
                report.abandon("unsupported", rule.written.rule.span, message, help)
        report.add("no-effect", MODEL, f"{problem}, which the config does not reach", help)


def check_plan(plan: Plan, model: ModelFacts, report: Report) -> None:
    recipe, owned = plan.recipe, plan.by_rule()
    facts = {parameter.names[0]: parameter for parameter in model.parameters}
    in_fp64 = {name for name, parameter in facts.items() if parameter.itemsize > 4}
    in_fp64 |= {table.parameter for table in model.tables if table.itemsize > 4}
    tables = NameIndex(a.name for a in plan.assignments if a.update)
    for rule in plan.rules:
        own = owned[rule.name]
        if rule.frozen:
            _check_is_frozen(rule, own, model, tables, report)
            continue
        if any(not a.no_decay and a.name not in in_fp64 for a in own):
            _check_decay_shows(rule, recipe, report)
        if rule.side == "dense" and own:
            _check_tensors(rule, [facts[a.name] for a in own], recipe, report)
            _check_matrices(rule, own, report)
            _check_decay_is_used(rule, own, recipe, report)
    if recipe.compiles and model.parameters:
        _check_compile_is_used(plan, owned, report)
    is_local = recipe.clipping and recipe.clipping.enable_global_grad_clip is False
    if is_local and recipe.clips_by_norm and any(p.is_distributed for p in model.parameters):
        span = recipe.at("grad_clipping", "enable_global_grad_clip")
        message = "`enable_global_grad_clip: false` is not honoured: the norm is over all ranks"
        report.add("no-effect", span, message, "remove it")


def _check_is_frozen(
    rule: Rule, owned: Sequence[Assignment], model: ModelFacts, tables: NameIndex, report: Report
) -> None:
    """`tables` are those that train."""
    span = rule.written.rule.at("frozen")
    if rule.side == "dense" and (found := rule.selector.select(tables)):
        message = f"rule `{rule.name}` does not freeze {listing(found)}: they are tables"
        help = "freeze them in `table_optimizers`, or select only the dense parameters"
        report.add("no-effect", span, message, help)
    for name in (a.name for a in owned if rule.origin is not Origin.MODEL):
        if name in model.renormalised:
            message = f"`{name}` is frozen, but its `max_norm` changes it in each lookup"
            report.add("no-effect", span, message, "set the module's `max_norm` to None")
        if name in model.redrawn:
            message = f"`{name}` is frozen, but TorchRec draws its evicted rows anew"
            report.add("no-effect", span, message, "keep its managed-collision module in `eval()`")


def _check_tensors(
    rule: Rule, owned: Sequence[ParameterFacts], recipe: Recipe, report: Report
) -> None:
    optimizer, spec = rule.written.optimizer, rule.dense_spec
    if not spec.takes_complex and (names := [p.names[0] for p in owned if "complex" in p.dtype]):
        message = f"`{optimizer.name}` takes only real weights, and not {listing(names, 3)}"
        report.add("unsupported", optimizer.span, message, "give them another optimizer in a rule")
    sharded = [parameter.names[0] for parameter in owned if parameter.is_distributed]
    if sharded and recipe.compiles and spec.formula == "whole tensors":
        message = (
            f"`compile` cannot go with `{optimizer.name}` under FSDP2 or tensor parallelism: "
            f"the update of `{sharded[0]}` needs the other ranks' shards"
        )
        span = recipe.at("dense_optimizer", "compile")
        report.add("unsupported", span, message, "remove `compile`")


def _check_matrices(rule: Rule, owned: Sequence[Assignment], report: Report) -> None:
    if not rule.dense_spec.takes_only_matrices:
        return
    optimizer, blocks = rule.written.optimizer, rule.settings.get("row_blocks")
    if others := [a.name for a in owned if len(a.shape) < 2]:
        help = "add `min_ndim: 2` to the rule"
        if rule.origin is not Origin.RULE:
            help = f"move it into `part_optimizers {{ min_ndim: 2 {optimizer.name} ...`"
        message = f"`{optimizer.name}` finds no matrix in {listing(others, 3)}"
        report.add("unsupported", optimizer.span, message, help)
    matrices = (a for a in owned if len(a.shape) >= 2)
    rows = {a.name: (a.kind or TensorKind()).matrices(a.shape)[-2] for a in matrices}
    if uneven := [name for name in rows if sum(block_rows(rows[name], blocks)) != rows[name]]:
        message = f"`row_blocks` cannot split the rows of {listing(uneven, 3)} in these proportions"
        help = "put it in a rule that selects only the fused weights"
        help = f"the first has {rows[uneven[0]]}; {help}"
        report.add("conflict", optimizer.at("row_blocks"), message, help)


def _check_decay_is_used(
    rule: Rule, owned: Sequence[Assignment], recipe: Recipe, report: Report
) -> None:
    usual = block.settings.get("weight_decay") if (block := recipe.block("dense")) else None
    if rule.settings.get("weight_decay") not in (None, 0, usual) and all(a.no_decay for a in owned):
        message = f"the `weight_decay` of rule `{rule.name}` does nothing"
        help = "`no_decay` exempts all that it owns: remove one of them"
        report.add("no-effect", rule.written.optimizer.at("weight_decay"), message, help)


def _check_decay_shows(rule: Rule, recipe: Recipe, report: Report) -> None:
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


def _check_compile_is_used(
    plan: Plan, owned: Mapping[str, Sequence[Assignment]], report: Report
) -> None:
    rules = [r for r in plan.rules if r.side == "dense" and not r.frozen and r.dense_spec.formula]
    if rules and not any(owned[rule.name] for rule in rules):
        message = "`compile` does nothing, since no rule that it applies to has a parameter"
        report.add("no-effect", plan.recipe.at("dense_optimizer", "compile"), message, "remove it")
