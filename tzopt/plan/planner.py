"""From a Recipe and the facts of a model to the Plan."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tzopt.catalog.choices import ClippingType, UpdateMode
from tzopt.diagnostics import Report, listing
from tzopt.diagnostics.places import MODEL
from tzopt.diagnostics.report import blaming
from tzopt.plan.assignment import Assignment, Group
from tzopt.plan.data_parallel import check_data_parallel
from tzopt.plan.dense import fp32_bytes, plan_dense
from tzopt.plan.facts import ModelFacts, TableFacts
from tzopt.plan.grouping import group
from tzopt.plan.matching import Owner
from tzopt.plan.notes import precision_notes, step_notes, table_notes
from tzopt.plan.plan import Plan
from tzopt.plan.rounding import check_rounding
from tzopt.plan.tables import UNTRAINABLE, assign, plan_tables
from tzopt.resolve.name_index import NameIndex
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule


def make_plan(recipe: Recipe, model: ModelFacts, report: Report) -> Plan:
    """Raises `ConfigError` where config and model do not fit, and adds warnings to `report`."""
    recipe = with_plugins_loaded(recipe)
    _check_self_updating(recipe, model, report)
    tables = plan_tables(recipe, model.tables, report)
    dense, parameters = plan_dense(recipe, model, report)
    check_data_parallel(recipe, model.tables, tables, report)
    _check_frozen_modules(dense, tables, report)
    _check_frozen_stay(model, [*tables, *parameters], report)
    _check_local_norm(recipe, model, report)
    check_rounding(recipe, model, [*tables, *parameters], report)
    report.raise_errors()

    sparse, notes = recipe.rules_of("sparse"), list(step_notes(recipe))
    if any(table.rule is UNTRAINABLE for table in tables):
        sparse.append(UNTRAINABLE)
    notes += precision_notes(recipe, model.parameters, parameters)
    facts = {table.parameter: table for table in model.tables}
    notes += (note for table in tables for note in table_notes(recipe, facts[table.name], table))
    if len(dense) > 1:
        for tied in [parameter for parameter in parameters if len(parameter.aliases) > 1][:8]:
            notes.append(f"{listing(tied.aliases)} are one tied weight, under `{tied.rule.name}`")
    plan = _plan(recipe, (*sparse, *dense), (*tables, *parameters), notes)
    groups, instances = group(plan)
    if averaging := recipe.averaging:
        buffers = (buffer for buffer in model.buffers if averaging.takes_buffer(buffer.names[0]))
        plan = replace(plan, averaged_buffer_bytes=sum(map(fp32_bytes, buffers)))
    return replace(plan, groups=groups, instances=instances, diagnostics=(*report.diagnostics,))


def restricted(plan: Plan, names: Collection[str]) -> Plan:
    """The part of a pipeline's Plan that is about these parameters."""
    plan = replace(plan, assignments=tuple(a for a in plan.assignments if a.name in names))
    groups, instances = group(plan)
    trained = [rule for rule in plan.rules if not rule.frozen]
    if not groups and trained:  # a stage with nothing to train still has a clock and a vote
        groups = (Group(trained[0].name, trained[0], ()),)
    return replace(plan, groups=groups, instances=instances)


def plan_without_model(recipe: Recipe, device: str) -> Plan:
    """The Plan if each sparse rule owned one table, sharded on `device`."""
    recipe = with_plugins_loaded(recipe)
    tables, notes = [], list(step_notes(recipe))
    for rule in recipe.rules_of("sparse"):
        name = rule.selector.label or "*"
        table = TableFacts((name,), name, (0, 0), device=device, placement="sharded")
        tables.append(assign(recipe, table, Owner(rule, ""), Report()))
        notes += table_notes(recipe, table, tables[-1])
    if any(table.update is UpdateMode.IN_BACKWARD for table in tables):
        notes.append("a table that is not sharded, or is data-parallel, cannot be IN_BACKWARD")
    return _plan(recipe, recipe.rules, tuple(tables), notes)


def with_plugins_loaded(recipe: Recipe) -> Recipe:
    """Only a custom schedule's class, which checking never imports, knows if it counts epochs."""
    rules = []
    for rule in recipe.rules:
        if schedule := rule.schedule:
            with blaming(schedule.written.span):
                by_epoch = getattr(schedule.curve(1.0), "by_epoch", schedule.by_epoch)
            rule = replace(rule, schedule=replace(schedule, by_epoch=by_epoch))
        rules.append(rule)
    return replace(recipe, rules=tuple(rules))


def _plan(
    recipe: Recipe, rules: tuple[Rule, ...], assignments: tuple[Assignment, ...], notes: list[str]
) -> Plan:
    return Plan(rules, assignments, (*dict.fromkeys(notes),), recipe)


def _check_self_updating(recipe: Recipe, model: ModelFacts, report: Report) -> None:
    help = "use a plain module or collection, and leave its training to the config"
    for label, parameters, tables in model.self_updating:
        names = {"dense": NameIndex(parameters, traits=model.traits), "sparse": NameIndex(tables)}
        problem = f"{label} trains by an optimizer of its own"
        for rule in (rule for rule in recipe.rules if rule.origin is Origin.RULE):
            if rule.selector.select(names[rule.side]):
                message = f"{problem}, so rule `{rule.name}` cannot reach it"
                report.abandon("unsupported", rule.written.rule.span, message, help)
        report.add("no-effect", MODEL, f"{problem}, which the config does not reach", help)


def _check_frozen_modules(dense: list[Rule], tables: list[Assignment], report: Report) -> None:
    training = NameIndex(table.name for table in tables if not table.rule.frozen)
    for rule in dense:
        if rule.frozen and (found := rule.selector.select(training)):
            report.add(
                "no-effect",
                rule.written.rule.at("frozen"),
                f"rule `{rule.name}` does not freeze {listing(found)}: they are tables",
                "freeze them in `table_optimizers`, or select only the dense parameters",
            )


def _check_frozen_stay(model: ModelFacts, assignments: list[Assignment], report: Report) -> None:
    for assignment in assignments:
        rule = assignment.rule
        if rule.frozen and rule is not UNTRAINABLE and assignment.name in model.renormalised:
            message = f"`{assignment.name}` is frozen, but its `max_norm` changes it in each lookup"
            help = "set the module's `max_norm` to None"
            report.add("no-effect", rule.written.rule.at("frozen"), message, help)
        if rule.frozen and rule is not UNTRAINABLE and assignment.name in model.redrawn:
            message = f"`{assignment.name}` is frozen, but TorchRec draws its evicted rows anew"
            help = "keep its managed-collision module in `eval()`"
            report.add("no-effect", rule.written.rule.at("frozen"), message, help)


def _check_local_norm(recipe: Recipe, model: ModelFacts, report: Report) -> None:
    clipping = recipe.clipping
    if not clipping or clipping.clipping_type is not ClippingType.NORM:
        return
    if clipping.enable_global_grad_clip is False and any(
        p.is_distributed for p in model.parameters
    ):
        span = recipe.at("grad_clipping", "enable_global_grad_clip")
        message = "`enable_global_grad_clip: false` is not honoured: the norm is over all ranks"
        report.add("no-effect", span, message, "remove it")
