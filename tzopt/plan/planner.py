"""From a Recipe and the facts of a model to the Plan."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tzopt.catalog.choices import UpdateMode
from tzopt.diagnostics import Report
from tzopt.diagnostics.report import blaming
from tzopt.plan.assignment import Group
from tzopt.plan.check_model import check_plan, check_self_updating
from tzopt.plan.data_parallel import check_data_parallel
from tzopt.plan.dense import fp32_bytes, plan_dense
from tzopt.plan.facts import ModelFacts, sharded_table
from tzopt.plan.grouping import grouped
from tzopt.plan.matching import Owner
from tzopt.plan.notes import notes_on, step_notes, table_notes
from tzopt.plan.plan import Plan
from tzopt.plan.tables import UNTRAINABLE, assign, plan_tables
from tzopt.resolve.recipe import Recipe


def make_plan(recipe: Recipe, model: ModelFacts, report: Report) -> Plan:
    """Raises `ConfigError` where config and model do not fit, and adds warnings to `report`."""
    recipe = with_plugins_loaded(recipe)
    check_self_updating(recipe, model, report)
    tables = plan_tables(recipe, model.tables, report)
    dense, parameters = plan_dense(recipe, model, report)
    unowned = [UNTRAINABLE] if any(table.rule is UNTRAINABLE for table in tables) else []
    rules, assignments = (*recipe.rules_of("sparse"), *unowned, *dense), (*tables, *parameters)
    plan = Plan(rules, assignments, recipe=recipe)
    check_data_parallel(recipe, model.tables, tables, report)
    check_plan(plan, model, report)
    report.raise_errors()

    averaging = recipe.averaging
    averaged = (b for b in model.buffers if averaging and averaging.takes_buffer(b.names[0]))
    return replace(
        grouped(plan),
        notes=notes_on(plan, model),
        diagnostics=tuple(report.diagnostics),
        averaged_buffer_bytes=sum(map(fp32_bytes, averaged)),
    )


def restricted(plan: Plan, names: Collection[str]) -> Plan:
    """The part of a pipeline's Plan that is about these parameters."""
    plan = grouped(replace(plan, assignments=tuple(a for a in plan.assignments if a.name in names)))
    trained = [rule for rule in plan.rules if not rule.frozen]
    if not plan.groups and trained:  # a stage with nothing to train still has a clock and a vote
        return replace(plan, groups=(Group(trained[0].name, trained[0], ()),))
    return plan


def plan_without_model(recipe: Recipe, device: str) -> Plan:
    """The Plan if each sparse rule owned one table, sharded on `device`."""
    recipe = with_plugins_loaded(recipe)
    tables, notes = [], list(step_notes(recipe))
    for rule in recipe.rules_of("sparse"):
        table = sharded_table(rule.selector.label or "*", device)
        tables.append(assign(recipe, table, Owner(rule, ""), Report()))
        notes += table_notes(recipe, table, tables[-1])
    if any(table.update is UpdateMode.IN_BACKWARD for table in tables):
        notes.append("a table that is not sharded, or is data-parallel, cannot be IN_BACKWARD")
    return Plan(recipe.rules, tuple(tables), tuple(dict.fromkeys(notes)), recipe)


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
