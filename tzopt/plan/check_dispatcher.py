"""What the dispatcher's classes, groups and schedulers cannot carry.

The dispatcher refuses by these checks, and `check --for dispatcher` runs them without torch.
"""

from __future__ import annotations

from collections.abc import Sequence

from tzopt.catalog.choices import ScheduleUnit, UpdateMode
from tzopt.catalog.registry import TORCH_OPTIMIZERS
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section, Span
from tzopt.plan.assignment import Assignment
from tzopt.plan.dense import base_of
from tzopt.plan.facts import sharded_table
from tzopt.plan.matching import Owner
from tzopt.plan.tables import assign
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule

USE_BUILD = "use `tzopt.build(config, model)`, which applies it"
ACCUMULATOR = "initial_accumulator_value"

_NEED_NOTHING = ("sparse_optimizer", "dense_optimizer", "num_steps", "num_epochs", "allow")
_OF_ANY_RULE = ("regex_pattern", "lr", "weight_decay", "lr_scale", "frozen", "vary")
_OF_DENSE_RULES = ("module", "module_type", "min_ndim", "max_ndim")
_WHAT_THE_CLASSES_DO = (("update", "IN_BACKWARD"), ("half_precision", "NATIVE"))


def check_for_dispatcher(recipe: Recipe, report: Report) -> None:
    """All that the calls would refuse, or leave to the trainer."""
    root = recipe.written
    # A trainer steps its schedulers after each batch, or after each update.
    unit = ["schedule_unit"] if recipe.unit is ScheduleUnit.STEPS else []
    for name in _set_in(root, *_NEED_NOTHING, *unit):
        _leave(report, root.at(name), f"the dispatcher does not apply `{name}`")
    for rule in (rule for rule in recipe.rules_of("sparse") if not rule.frozen):
        if fault := rule.sparse_spec.kernel_fault(rule.settings, "cpu"):
            help = f"train the tables on CUDA; or {USE_BUILD}"
            report.add("left-to-trainer", rule.written.optimizer.span, fault, help)
    for schedule in (schedule for rule in recipe.rules for schedule in rule.schedules):
        _check_length(schedule, recipe, report)
    if recipe.is_pipeline:
        _check_for_torcheasyrec(recipe, report)
    else:
        _check_for_own_trainer(recipe, report)


def _check_for_own_trainer(recipe: Recipe, report: Report) -> None:
    if recipe.unit is ScheduleUnit.STEPS and recipe.accumulates:
        message = "under `schedule_unit: STEPS`, schedules count batches, and not updates"
        help = f"the trainer must call `scheduler.step()` after every batch; or {USE_BUILD}"
        report.add("left-to-trainer", recipe.written.at("schedule_unit"), message, help)
    if block := recipe.written.child("sparse_optimizer"):
        check_tables(block, recipe.rules_of("sparse"), report, is_in_torcheasyrec=False)
        check_schedulers(recipe.rules_of("sparse"), report)
    if block := recipe.written.child("dense_optimizer"):
        check_groups(block, recipe, report)
        check_schedulers(recipe.rules_of("dense"), report)
    if not any(found.severity == "error" for found in report.diagnostics):
        for rule in recipe.rules_of("sparse"):
            check_kernel_on("cuda", rule, report)


def _check_for_torcheasyrec(recipe: Recipe, report: Report) -> None:
    """Its trainer calls `tzopt.optimizer_builder`."""
    if block := recipe.written.child("sparse_optimizer"):
        check_sparse(block, recipe.rules_of("sparse"), report, is_in_torcheasyrec=True)
        optimizer = block.child("optimizer")
        if optimizer and optimizer[ACCUMULATOR]:
            message = f"a sparse `{ACCUMULATOR}` takes effect only inside TorchEasyRec"
            report.add("left-to-trainer", optimizer.at(ACCUMULATOR), message, f"else {USE_BUILD}")
    if block := recipe.written.child("dense_optimizer"):
        check_dense(block, report)
        check_parts(block, recipe.rules_of("dense"), report)
        if block.has("ema"):
            _leave(report, block.at("ema"), "the dispatcher does not apply `ema`")
        if block.has("part_optimizers"):
            message = "`create_dense_optimizer` does not apply `part_optimizers`"
            help = "the trainer must call `create_part_optimizer` too"
            report.add("left-to-trainer", block.at("part_optimizers"), message, help)
    for schedule in filter(None, (rule.written.schedule for rule in recipe.rules)):
        check_scheduler(schedule, report)


def _check_length(schedule: Schedule, recipe: Recipe, report: Report) -> None:
    part = schedule.fitted_part()
    if part and schedule.by_epoch:
        message = f"`create_scheduler` cannot fit `{part.written.name}` to `num_epochs`"
        report.add("unsupported", part.written.span, message, USE_BUILD)
    elif part:
        message = f"`{part.written.name}` needs the run's length, which its block does not have"
        length = f"config.{schedule.length_field}" if recipe.length else "..."
        if recipe.length and recipe.accumulates and recipe.unit is ScheduleUnit.UPDATES:
            length += f" // {recipe.accumulation_steps}"
        help = f"the trainer must pass `num_steps={length}` to `create_scheduler`"
        report.add("left-to-trainer", part.written.span, message, help)


# `tzopt.create_dense_optimizer`, `create_sparse_optimizer` and `create_scheduler`.


def check_groups(block: Section, recipe: Recipe, report: Report) -> None:
    """Of the dense block, which becomes the groups of one optimizer."""
    carried = ("part_optimizers", "strict_matching", "no_decay", "layer_decay", "vary")
    _refuse_all_but(block, report, *carried)
    rules = recipe.rules_of("dense")
    for rule in (rule for rule in rules if rule.origin is Origin.RULE):
        _refuse_all_but(rule.written.rule, report, *_OF_ANY_RULE, *_OF_DENSE_RULES)
    trained = [rule for rule in rules if not rule.frozen]
    for rule in trained:
        if problem := _why_apart(rule, trained[-1], recipe):
            message = f"`{rule.name}` and `{trained[-1].name}` cannot be groups of one optimizer"
            report.add("unsupported", rule.written.rule.span, f"{message}: {problem}", USE_BUILD)
        if rule.settings.get("relative_step") and (curve := dict(rule.varying).get("lr_scale")):
            message = "`relative_step` sets the rate itself, so no scheduler can vary `lr_scale`"
            report.add("unsupported", curve.written.span, message, USE_BUILD)


def _why_apart(rule: Rule, other: Rule, recipe: Recipe) -> str | None:
    if rule.optimizer_class != other.optimizer_class:
        return f"one has {rule.optimizer_class}, and the other {other.optimizer_class}"
    ours, theirs = rule.settings, other.settings
    # What a class may read only from its constructor's arguments.
    fixed = {*ours, *theirs} if rule.spec.is_plugin else {ACCUMULATOR, "relative_step"}
    for name in sorted(fixed - {"weight_decay"}):
        if ours.get(name) != theirs.get(name):
            return f"they differ in `{name}`"
    is_foreign = rule.spec.is_plugin and (rule.library or rule.custom_type not in TORCH_OPTIMIZERS)
    if is_foreign and base_of(rule, recipe).name != base_of(other, recipe).name:
        return "a plugin has rates by group only if rules inherit it under `share_instance: true`"
    return None


def check_tables(
    block: Section, rules: Sequence[Rule], report: Report, is_in_torcheasyrec: bool
) -> None:
    """Of the sparse block, each of whose rules becomes a fused kernel."""
    _refuse_all_but(block, report, "table_optimizers", "strict_matching", "vary")
    for rule in rules:
        if rule.origin is Origin.RULE:
            _refuse_all_but(rule.written.rule, report, *_OF_ANY_RULE, "table")
        # TorchEasyRec's patch has one accumulator for all tables.
        _check_class(rule, report, is_in_torcheasyrec and len(rules) == 1)
        for name, curve in rule.varying:
            if name != "lr_scale":
                message = f"the fused kernel cannot `vary` `{name}`"
                report.add("unsupported", curve.written.span, message, USE_BUILD)


def check_kernel_on(device: str, rule: Rule, report: Report) -> None:
    table = sharded_table(rule.name, device)
    check_is_fused(assign(Recipe(), table, Owner(rule, ""), report), device, report)


def check_is_fused(table: Assignment, device: str, report: Report) -> None:
    if table.update is UpdateMode.AT_STEP:
        rule, help = table.rule, USE_BUILD
        fault = rule.sparse_spec.kernel_fault(rule.settings, device)
        if device in rule.spec.fused_on and not fault:
            help += "; or write `update: IN_BACKWARD` to accept that"
        written = rule.written.optimizer
        message = f"a fused kernel cannot apply `{written.name}`: {table.update_reason}"
        report.add("unsupported", written.span, message, help)


def check_schedulers(rules: Sequence[Rule], report: Report) -> None:
    """Of one block's rules, which share a scheduler."""
    moving = [schedule for rule in rules for schedule in rule.schedules if not schedule.is_flat]
    for schedule in moving:
        check_scheduler(schedule, report)
        if schedule.by_epoch and not all(other.by_epoch for other in moving):
            message = "one scheduler cannot count both updates and, under `by_epoch`, epochs"
            report.add("unsupported", schedule.written.at("by_epoch"), message, USE_BUILD)


# `tzopt.optimizer_builder`.


def check_sparse(
    block: Section, rules: Sequence[Rule], report: Report, is_in_torcheasyrec: bool
) -> None:
    _refuse_all_but(block, report)
    for rule in (rule for rule in rules if rule.origin is Origin.BLOCK):
        _check_class(rule, report, is_in_torcheasyrec)


def check_dense(block: Section, report: Report) -> None:
    if block.lacks("optimizer"):
        message = "`dense_optimizer` names no optimizer of its own"
        report.add("missing", block.span, message, "add one")
    _refuse_all_but(block, report, "part_optimizers", "strict_matching", "ema")
    if (optimizer := block.child("optimizer")) and optimizer["share_instance"]:
        cannot_carry("share_instance", optimizer.at("share_instance"), report)


def check_parts(block: Section, rules: Sequence[Rule], report: Report) -> None:
    if block["strict_matching"]:
        cannot_carry("strict_matching", block.at("strict_matching"), report)
    for rule in (rule for rule in rules if rule.origin is Origin.RULE):
        _refuse_all_but(rule.written.rule, report, "regex_pattern", "module", "lr", "weight_decay")


# Both.


def check_scheduler(schedule: Schedule, report: Report) -> None:
    for part in schedule.parts():
        if part.spec.follows_reports:
            message = f"a scheduler's `step()` takes no metric for `{part.written.name}`"
            report.add("unsupported", part.written.span, message, USE_BUILD)
    if schedule.first_step and schedule.written.has("type"):
        message = "a custom scheduler counts for itself, so `first_step` cannot shift it"
        report.add("unsupported", schedule.written.span, message, USE_BUILD)


def cannot_carry(setting: str, span: Span, report: Report) -> None:
    message = f"a class and its arguments cannot carry `{setting}`"
    report.add("unsupported", span, message, USE_BUILD)


def _check_class(rule: Rule, report: Report, takes_accumulator: bool) -> None:
    written = rule.written.optimizer
    if not rule.sparse_spec.class_path:
        cannot_carry(written.name, written.span, report)
    elif written[ACCUMULATOR] and not takes_accumulator:
        cannot_carry(ACCUMULATOR, written.at(ACCUMULATOR), report)


def _leave(report: Report, span: Span, message: str) -> None:
    report.add("left-to-trainer", span, message, f"the trainer must; or {USE_BUILD}")


def _refuse_all_but(written: Section, report: Report, *carried: str) -> None:
    """So a field that is new to the schema is refused here, until a result can carry it."""
    for name in _set_in(written, *carried):
        if (name, written[name]) not in _WHAT_THE_CLASSES_DO:
            cannot_carry(name, written.at(name), report)


def _set_in(written: Section, *others: str) -> list[str]:
    """The fields that differ from their defaults, but for these, the optimizer and the schedule."""
    chosen = (written.child(oneof) for oneof in ("optimizer", "learning_rate"))
    known = {"optimizer", "learning_rate", "first_step", *others}
    known.update(part.name for part in chosen if part)
    return [
        name
        for name in filter(written.has, written.spans)
        if name not in known
        and (name in written.children or written[name] != written.defaults.get(name))
    ]
