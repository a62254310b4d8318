"""What the dispatcher's classes, arguments and schedulers cannot carry.

The dispatcher refuses by these checks, and `check --for dispatcher` runs them without torch.
"""

from __future__ import annotations

from collections.abc import Sequence

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section, Span
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.syntax import schema

USE_BUILD = "use `tzopt.build(config, model)`, which applies it"
ACCUMULATOR = "initial_accumulator_value"

_ONLY_DESCRIBE_THE_RUN = ("num_steps", "num_epochs", "allow")


def check_for_dispatcher(recipe: Recipe, report: Report) -> None:
    """All that the calls would refuse, or leave to the trainer."""
    root = recipe.written
    # A trainer steps its schedulers after each batch, or after each update.
    unit = ["schedule_unit"] if root["schedule_unit"] == "STEPS" else []
    for name in _set_in(root, *schema.BLOCKS, *_ONLY_DESCRIBE_THE_RUN, *unit):
        _leave(report, root.at(name), f"the dispatcher does not apply `{name}`")
    if block := root.child("sparse_optimizer"):
        check_sparse(block, recipe.rules_of("sparse"), report, recipe.is_pipeline)
        optimizer = block.child("optimizer")
        if recipe.is_pipeline and optimizer and optimizer[ACCUMULATOR]:
            message = f"a sparse `{ACCUMULATOR}` takes effect only inside TorchEasyRec"
            report.add("left-to-trainer", optimizer.at(ACCUMULATOR), message, f"else {USE_BUILD}")
    if block := root.child("dense_optimizer"):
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
        part = schedule.fitted_part()
        if part and schedule.by_epoch:
            message = f"`create_scheduler` cannot fit `{part.written.name}` to `num_epochs`"
            report.add("unsupported", part.written.span, message, USE_BUILD)
        elif part:
            message = f"`{part.written.name}` needs the run's length, which its block does not have"
            length = "config.num_steps" if recipe.steps else "..."
            if recipe.length != recipe.steps:  # that argument counts updates
                length += f" // {recipe.accumulation_steps}"
            help = f"the trainer must pass `num_steps={length}` to `create_scheduler`"
            report.add("left-to-trainer", part.written.span, message, help)


def check_sparse(
    block: Section, rules: Sequence[Rule], report: Report, is_in_torcheasyrec: bool
) -> None:
    # IN_BACKWARD is what the class does.
    _refuse_all_but(block, report, *(["update"] if block["update"] == "IN_BACKWARD" else []))
    for rule in (rule for rule in rules if rule.origin is Origin.BLOCK):
        written = rule.written.optimizer
        if not rule.spec.class_path:
            cannot_carry(written.name, written.span, report)
        elif written[ACCUMULATOR] and not is_in_torcheasyrec:
            cannot_carry(ACCUMULATOR, written.at(ACCUMULATOR), report)


def check_dense(block: Section, report: Report) -> None:
    if block.lacks("optimizer"):
        message = "`dense_optimizer` names no optimizer of its own"
        report.add("missing", block.span, message, "add one")
    is_native = block["half_precision"] == "NATIVE"  # which is what the class does
    carried = ["part_optimizers", "strict_matching", "ema"]
    _refuse_all_but(block, report, *carried, *(["half_precision"] if is_native else []))
    if (optimizer := block.child("optimizer")) and optimizer["share_instance"]:
        cannot_carry("share_instance", optimizer.at("share_instance"), report)


def check_parts(block: Section, rules: Sequence[Rule], report: Report) -> None:
    if block["strict_matching"]:
        cannot_carry("strict_matching", block.at("strict_matching"), report)
    for rule in (rule for rule in rules if rule.origin is Origin.RULE):
        _refuse_all_but(rule.written.rule, report, "regex_pattern", "module", "lr", "weight_decay")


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


def _leave(report: Report, span: Span, message: str) -> None:
    report.add("left-to-trainer", span, message, f"the trainer must; or {USE_BUILD}")


def _refuse_all_but(written: Section, report: Report, *carried: str) -> None:
    """So a field that is new to the schema is refused here, until a result can carry it."""
    for name in _set_in(written, *carried):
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
