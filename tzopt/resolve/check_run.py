"""A whole Recipe: the run, the stages of a step, and what they mean for each block."""

from __future__ import annotations

from tzopt.catalog.schedule import OPEN
from tzopt.diagnostics import Report, Section
from tzopt.resolve.check_rules import check_block
from tzopt.resolve.check_schedules import check_schedule
from tzopt.resolve.fit import schedule_of
from tzopt.resolve.inherit import SIDES
from tzopt.resolve.recipe import Recipe
from tzopt.syntax import schema
from tzopt.syntax.files import FIRST_STEP


def check_recipe(recipe: Recipe, report: Report) -> None:
    root = recipe.written
    if root.lacks(*schema.BLOCKS):
        message = "there is neither a `dense_optimizer` nor a `sparse_optimizer`"
        report.add("missing", root.span, message, FIRST_STEP)
    if recipe.updates == 0:
        message = f"`num_steps` is below `gradient_accumulation_steps` ({recipe.window})"
        help = "count every call to `step()`"
        report.add("run-length", root.at("num_steps"), f"{message}: nothing trains", help)
    for side in SIDES:
        if block := root.child(f"{side}_optimizer"):
            check_block(block, recipe.rules_of(side), report)
            _check_schedule_is_used(block, recipe, report)
    if recipe.averaging and recipe.averaging.decay == 1:
        message = "with `decay: 1` the average never moves from the first update's weights"
        span = recipe.at("dense_optimizer", "ema", "decay")
        report.add("no-effect", span, message, "use such as 0.999")
    if (clipping := root.child("grad_clipping")) and not clipping.damaged:
        _check_clipping(clipping, recipe, report)
    if recipe.table_update == "IN_BACKWARD":
        _check_in_backward(recipe, report)


def check_pipeline(recipe: Recipe, report: Report) -> None:
    """What means something else in TorchEasyRec, for which a pipeline was likely written."""
    for schedule in (rule.written.schedule for rule in recipe.rules):
        if recipe.window > 1 and schedule and not (schedule.by_epoch or schedule.is_flat):
            message = f"`{schedule.written.name}` counts updates, where TorchEasyRec counts batches"
            help = "if written for it, divide the sizes by `gradient_accumulation_steps`"
            report.add(
                "changed-meaning", schedule.written.span, message, f"{help}, {recipe.window}"
            )


def _check_schedule_is_used(block: Section, recipe: Recipe, report: Report) -> None:
    """A block with no optimizer has its schedule only for its rules to inherit."""
    used = {rule.written.schedule.written for rule in recipe.rules if rule.written.schedule}
    if (schedule := schedule_of(block, OPEN, OPEN)) and schedule.written not in used:
        check_schedule(schedule, None, report)
        if block.lacks("optimizer") and recipe.rules and not schedule.is_flat:
            message = f"`{schedule.written.name}` does nothing, since no rule inherits it"
            report.add("no-effect", schedule.written.span, message, "remove it")


def _check_clipping(written: Section, recipe: Recipe, report: Report) -> None:
    clipping, root = recipe.clipping, recipe.written
    if clipping is None:
        if list(written.spans) != ["clipping_type"]:
            message = '`grad_clipping` does nothing while `clipping_type` is "none"'
            report.add("no-effect", written.span, message, 'add `clipping_type: "norm"` or "value"')
        return
    if clipping.clipping_type == "value" and clipping.norm_type != written.defaults["norm_type"]:
        message = '`norm_type` does nothing while `clipping_type` is "value"'
        report.add("no-effect", written.at("norm_type"), message, 'remove it, or clip by "norm"')
    if clipping.include_tables and root.lacks("sparse_optimizer"):
        message = "`include_tables` does nothing without a `sparse_optimizer`"
        report.add("no-effect", written.at("include_tables"), message, "remove it")
    if not clipping.include_tables and root.lacks("dense_optimizer"):
        message = "`grad_clipping` does nothing without a `dense_optimizer`"
        report.add("no-effect", written.span, message, "add `include_tables: true` to clip tables")


def _check_in_backward(recipe: Recipe, report: Report) -> None:
    span = recipe.at("sparse_optimizer", "update")
    help = "remove `update`, and AUTO will choose AT_STEP"
    if recipe.loss_scaling:
        message = "`update: IN_BACKWARD` would apply gradients still scaled by `grad_scaler`"
        report.add("conflict", span, message, help)
    if recipe.clips_tables:
        message = "`update: IN_BACKWARD` changes tables before `include_tables` can clip them"
        report.add("conflict", span, message, help)
    if recipe.window > 1:
        message = "`update: IN_BACKWARD` updates tables on every micro-batch, with no accumulation"
        report.add("changed-meaning", span, message, help)
