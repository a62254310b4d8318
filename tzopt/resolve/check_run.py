"""A whole Recipe: the run, the stages of a step, and what they mean for each block."""

from __future__ import annotations

from tzopt.catalog.choices import ClippingType, HalfPrecision, OnNonfinite, ScheduleUnit, UpdateMode
from tzopt.catalog.schedule import OPEN
from tzopt.diagnostics import Report, Section, Span, listing, nearest, quote, respell
from tzopt.diagnostics.codes import ALLOWABLE, ERRORS
from tzopt.resolve.check_averaging import check_averaging
from tzopt.resolve.check_rules import check_block
from tzopt.resolve.check_schedules import check_schedule
from tzopt.resolve.check_varying import check_varying
from tzopt.resolve.fit import schedule_of
from tzopt.resolve.inherit import SIDES
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin
from tzopt.resolve.selector import check_size_of_patterns
from tzopt.syntax import schema
from tzopt.syntax.files import FIRST_STEP


def check_recipe(recipe: Recipe, report: Report) -> None:
    root = recipe.written
    report.allow(recipe.allowed)
    if root.has("extends"):  # reading a file takes it out
        message = "only a file can have `extends`, since the path is relative to it"
        help = "write it in a file, and read that with `tzopt.load`"
        report.abandon("unsupported", root.at("extends"), message, help)
    check_size_of_patterns([b for name in schema.BLOCKS if (b := root.child(name))], report)
    if root.lacks(*schema.BLOCKS):
        message = "there is neither a `dense_optimizer` nor a `sparse_optimizer`"
        report.add("missing", root.span, message, FIRST_STEP)
    if recipe.steps and recipe.steps < recipe.accumulation_steps:
        message = (
            f"`num_steps` is below `gradient_accumulation_steps` ({recipe.accumulation_steps})"
        )
        help = "count every call to `step()`"
        report.add("run-length", root.at("num_steps"), f"{message}: no window fills", help)
    for side in SIDES:
        if block := root.child(f"{side}_optimizer"):
            check_block(block, recipe.rules_of(side), report)
            _check_schedule_is_used(block, recipe, report)
    if recipe.averaging:
        check_averaging(recipe.averaging, recipe.updates, report)
    check_varying(recipe, report)
    _check_allowed(root, report)
    _check_unit(recipe, report)
    _check_one_metric(recipe, report)
    _check_late_starts(recipe, report)
    _check_skipping(recipe, report)
    _check_partial_window(recipe, report)
    _check_plugins(recipe, report)
    _check_compile(recipe, report)
    if (clipping := root.child("grad_clipping")) and not clipping.damaged:
        _check_clipping(clipping, recipe, report)
    for rule in recipe.rules:
        if rule.update is UpdateMode.IN_BACKWARD and not rule.frozen:
            _check_in_backward(recipe, rule.written.update, report)


def _check_unit(recipe: Recipe, report: Report) -> None:
    counts_tokens = recipe.unit is ScheduleUnit.TOKENS
    if recipe.written["num_tokens"] and not counts_tokens:
        message = f"`num_tokens` does nothing, since the schedules count {recipe.unit.lower()}"
        report.add("no-effect", recipe.at("num_tokens"), message, "add `schedule_unit: TOKENS`")


def _check_schedule_is_used(block: Section, recipe: Recipe, report: Report) -> None:
    """A block with no optimizer has its schedule only for its rules to inherit."""
    used = {rule.written.schedule.written for rule in recipe.rules if rule.written.schedule}
    if (schedule := schedule_of(block, OPEN, OPEN, recipe.unit)) and schedule.written not in used:
        check_schedule(schedule, None, report)
        if block.lacks("optimizer") and recipe.rules and not schedule.is_flat:
            message = f"`{schedule.written.name}` does nothing, since no rule inherits it"
            report.add("no-effect", schedule.written.span, message, "remove it")


def _check_allowed(root: Section, report: Report) -> None:
    for index, code in enumerate(root["allow"] if root.has("allow") else ()):
        if code not in ALLOWABLE:
            problem = "an error, which cannot be allowed" if code in ERRORS else "not a code"
            near = nearest(code, ALLOWABLE) if code not in ERRORS else []
            help = (
                f"did you mean `{near[0]}`?" if near else f"write one of {listing(ALLOWABLE, 30)}"
            )
            span = root.at("allow", index)
            report.add("bad-value", span, f"{quote(code)} is {problem}", help, respell(span, near))


def _check_one_metric(recipe: Recipe, report: Report) -> None:
    for written in (plateau.written for plateau in recipe.plateaus):
        if written["metric"] not in (None, recipe.metric):
            message = f"`report` takes one metric, and another plateau has {quote(recipe.metric)}"
            report.add("conflict", written.at("metric"), message, "give them the same")


def _check_late_starts(recipe: Recipe, report: Report) -> None:
    for rule in recipe.rules:
        lengths = {"frozen_updates": recipe.updates, "frozen_epochs": recipe.epochs}
        for field, length in lengths.items():
            if length and getattr(rule, field) >= length:
                message = f"`{field}` lasts the whole run, so `{rule.name}` never trains"
                report.add("run-length", rule.written.rule.at(field), message, "lower it")
    if recipe.layer_decay and recipe.layer_decay.decay == 1:
        span = recipe.at("dense_optimizer", "layer_decay", "decay")
        report.add("no-effect", span, "a `decay` of 1 lowers no rate", "use such as 0.75")


def _check_skipping(recipe: Recipe, report: Report) -> None:
    scaling = recipe.loss_scaling
    if scaling and scaling.min_scale > scaling.init_scale:
        message = f"`min_scale` ({scaling.min_scale:g}) is above `init_scale`"
        report.add("unlikely-value", recipe.at("grad_scaler", "min_scale"), message, "lower it")
    skips = scaling or recipe.on_nonfinite is OnNonfinite.SKIP
    if recipe.written["max_skipped_updates"] is not None and not skips:
        message = "`max_skipped_updates` counts skips, but nothing in this config skips"
        help = "remove it, or `on_nonfinite`"
        report.add("no-effect", recipe.at("max_skipped_updates"), message, help)


def _check_partial_window(recipe: Recipe, report: Report) -> None:
    span = recipe.at("partial_window")
    if recipe.written["partial_window"] == "FLUSH" and not recipe.accumulates:
        message = "`partial_window` does nothing without `gradient_accumulation_steps`"
        report.add("no-effect", span, message, "remove it")
    if recipe.flushes and any(rule.settings.get("gradient_clipping") for rule in recipe.rules):
        message = "a table's `gradient_clipping` acts before FLUSH knows how long the window is"
        report.add("conflict", span, message, "clip with `grad_clipping` and `include_tables`")


def _check_plugins(recipe: Recipe, report: Report) -> None:
    plugins = [rule for rule in recipe.rules if rule.custom_type]
    if plugins and recipe.half_precision is HalfPrecision.STOCHASTIC:
        message = f"STOCHASTIC cannot round the state of a plugin, as in `{plugins[0].name}`"
        span = recipe.at("dense_optimizer", "half_precision")
        report.add("conflict", span, message, "use MASTER_WEIGHTS")
    has_heirs = any(rule.inherits_optimizer for rule in plugins)
    for rule in plugins:
        is_inherited = has_heirs and (rule.origin is Origin.BLOCK or rule.inherits_optimizer)
        if (optimizer := rule.written.optimizer)["share_instance"] and not is_inherited:
            message = "`share_instance` does nothing, since no rule inherits this optimizer"
            report.add("no-effect", optimizer.at("share_instance"), message, "remove it")


def _check_compile(recipe: Recipe, report: Report) -> None:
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


def _check_clipping(written: Section, recipe: Recipe, report: Report) -> None:
    clipping, root = recipe.clipping, recipe.written
    if clipping is None:
        if list(written.spans) != ["clipping_type"]:
            message = '`grad_clipping` does nothing while `clipping_type` is "none"'
            report.add("no-effect", written.span, message, 'add `clipping_type: "norm"` or "value"')
        return
    if clipping.clipping_type is ClippingType.VALUE:
        for field in ("norm_type", "per_tensor"):
            if written[field] and written[field] != written.defaults[field]:
                message = f'`{field}` does nothing while `clipping_type` is "value"'
                report.add("no-effect", written.at(field), message, 'remove it, or clip by "norm"')
    elif clipping.per_tensor and clipping.include_tables:
        message = "`per_tensor` cannot go with `include_tables`, since tables are updated together"
        help = "clip tables with their optimizer's `gradient_clipping`"
        report.add("conflict", written.at("per_tensor"), message, help)
    if clipping.include_tables and root.lacks("sparse_optimizer"):
        message = "`include_tables` does nothing without a `sparse_optimizer`"
        report.add("no-effect", written.at("include_tables"), message, "remove it")
    if not clipping.include_tables and root.lacks("dense_optimizer"):
        message = "`grad_clipping` does nothing without a `dense_optimizer`"
        report.add("no-effect", written.span, message, "add `include_tables: true` to clip tables")


def _check_in_backward(recipe: Recipe, span: Span, report: Report) -> None:
    help = "remove `update`, and AUTO will choose AT_STEP"
    if recipe.loss_scaling:
        message = "`update: IN_BACKWARD` would apply gradients still scaled by `grad_scaler`"
        report.add("conflict", span, message, help)
    if recipe.clips_tables:
        message = "`update: IN_BACKWARD` changes tables before `include_tables` can clip them"
        report.add("conflict", span, message, help)
    if recipe.skips_tables_too:
        message = (
            f"`update: IN_BACKWARD` changes tables before {recipe.skips_tables_too} can stop it"
        )
        report.add("conflict", span, message, help)
    if recipe.accumulates:
        message = "`update: IN_BACKWARD` updates tables on every micro-batch, with no accumulation"
        report.add("changed-meaning", span, message, help)
