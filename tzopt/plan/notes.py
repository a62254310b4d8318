"""What a reader of the Plan should know beyond its rules. Nothing is decided from these."""

from __future__ import annotations

from collections.abc import Iterator

from tzopt.catalog.choices import (
    AverageStart,
    HalfPrecision,
    OnNonfinite,
    Ramp,
    ScheduleUnit,
    UpdateMode,
)
from tzopt.diagnostics import listing
from tzopt.plan.assignment import Assignment
from tzopt.plan.dense import base_of
from tzopt.plan.facts import ModelFacts, TableFacts
from tzopt.plan.plan import Plan
from tzopt.plan.tables import kernel_rounds_to_nearest
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin

PLATEAU_NOTE = "a plateau's course is not known beforehand: these rates are those before any cut"
_NONFINITE = {
    OnNonfinite.SKIP: "skips its update",
    OnNonfinite.RAISE: "raises FloatingPointError",
    OnNonfinite.APPLY: "is applied like any other",
}
_HALVES = {
    HalfPrecision.MASTER_WEIGHTS: "through fp32 copies",
    HalfPrecision.STOCHASTIC: "in fp32, and rounded at random",
    HalfPrecision.NATIVE: "in their own dtype",
}


def notes_on(plan: Plan, model: ModelFacts) -> tuple[str, ...]:
    recipe, notes = plan.recipe, list(step_notes(plan.recipe))
    tables = {table.parameter: table for table in model.tables}
    halves = {parameter.names[0] for parameter in model.parameters if parameter.is_half}
    if any(a.name in halves and not a.rule.frozen for a in plan.assignments):
        notes.append(_precision_note(recipe))
    for assignment in (a for a in plan.assignments if a.name in tables):
        notes += table_notes(recipe, tables[assignment.name], assignment)
    if sum(rule.side == "dense" for rule in plan.rules) > 1:
        ties = [a for a in plan.assignments if a.name not in tables and len(a.aliases) > 1]
        notes += (
            f"{listing(a.aliases)} are one tied weight, under `{a.rule.name}`" for a in ties[:8]
        )
    return tuple(dict.fromkeys(notes))


def step_notes(recipe: Recipe) -> Iterator[str]:
    if (size := recipe.accumulation_steps) > 1:
        yield f"each update applies the mean gradient of {size} calls to step()"
    if recipe.flushes:
        yield "the end of an epoch updates from a window that is not full"
    elif left := (recipe.steps or 0) % size:
        yield f"the last update is from the {left} calls that are left"
    yield f"a gradient that is not finite {_NONFINITE[recipe.on_nonfinite]}"
    if spikes := recipe.spikes:
        yield (
            f"an update is skipped if its norm is {spikes.sigmas:g} standard deviations above the "
            f"mean of the last {spikes.window}"
        )
    if recipe.unit is ScheduleUnit.TOKENS:
        yield "schedules count the tokens that the loop gives to scale(loss, weight=n)"
    elif recipe.unit is ScheduleUnit.STEPS and recipe.accumulates:
        yield "schedules count calls to step(), and an update has the rate of its last call"
    if recipe.settings.get("dense_optimizer.half_precision"):
        yield _precision_note(recipe)
    for rule in recipe.rules:
        if rule.custom_type and rule.inherits_optimizer:
            if base_of(rule, recipe) is rule:
                yield (
                    f"`{rule.name}` has other rates than its block, so it has a {rule.custom_type} "
                    "of its own; `share_instance: true` makes it a group of the block's"
                )
            elif rule.origin is Origin.RULE:
                yield f"`{rule.name}` is a group of the block's {rule.custom_type}"
    for rule in recipe.rules:
        if rule.settings.get("always_adapt") is False and not rule.may_decay:
            yield f"`{rule.name}` has no trust ratio, with neither decay nor `always_adapt`"
    if recipe.loss_scaling:
        yield f"the loss is scaled, at first by {recipe.loss_scaling.init_scale:g}"
    if clipping := recipe.clipping:
        whose = "all gradients" if clipping.include_tables else "dense gradients"
        by_norm = recipe.clips_by_norm
        how = f"a global {clipping.norm_type:g}-norm" if by_norm else "a value"
        if by_norm and clipping.per_tensor:
            whose, how = "each dense gradient's values", f"a {clipping.norm_type:g}-norm"
        yield f"{whose} are clipped to {how} of {clipping.max_gradient:g}"
    if recipe.no_decay is not None:
        also = f", and {listing(recipe.no_decay_also)}" if recipe.no_decay_also else ""
        usual = "what Trainer exempts" if recipe.no_decay_like_trainer else "biases and norms"
        yield f"weight decay skips {listing(recipe.no_decay) or usual}{also}"
    if layers := recipe.layer_decay:
        yield f"each block of {listing(layers.layers)} has {layers.decay:g} of the next one's rate"
    if recipe.plateaus:
        yield PLATEAU_NOTE
    if recipe.averaging:
        others = {True: " and buffers", None: " and running statistics", False: ""}
        what = "dense weights" + others[recipe.averaging.buffers]
        yield f"an average of the {what} is kept too, with decay {recipe.averaging.decay:g}"
        if recipe.averaging.start is AverageStart.INITIAL_WEIGHTS:
            yield "the average starts from the initial weights"
        if recipe.averaging.ramp is not Ramp.NONE:
            yield f"the average's decay rises by the ramp {recipe.averaging.ramp}"
        if recipe.averaging.varying_decay:
            yield f"the average's decay is {recipe.averaging.varying_decay}"
    if recipe.shards_state:
        yield "the dense state is split between the ranks"
    if recipe.compiles:
        for rule in (rule for rule in recipe.rules_of("dense") if not rule.frozen):
            how = "is compiled" if rule.dense_spec.formula else "is torch's own, and not compiled"
            yield f"the update of `{rule.name}` {how}"
    if recipe.needs_epochs:
        yield "`by_epoch` schedules and `frozen_epochs` move only when the loop calls end_epoch()"


def _precision_note(recipe: Recipe) -> str:
    return f"any bf16 or fp16 weights are updated {_HALVES[recipe.half_precision]}"


def table_notes(recipe: Recipe, table: TableFacts, assignment: Assignment) -> Iterator[str]:
    """The ways in which this table trains otherwise than it would somewhere else."""
    spec = assignment.rule.sparse_spec
    if assignment.update is UpdateMode.IN_BACKWARD:
        if assignment.rule.update:
            yield "IN_BACKWARD updates a table once for each time that a step looks it up"
        if recipe.checks_gradients:
            yield "an IN_BACKWARD table gets zeros in place of a gradient that is not finite"
        if recipe.tracks_norms:
            yield "the gradients of IN_BACKWARD tables are in no norm of `metrics()`"
        if kernel_rounds_to_nearest(table):
            yield "FBGEMM's CPU kernel rounds half-precision rows to the nearest value"
        if spec.has_trust_ratio:
            yield "fused LAMB cannot move a row that is all zeros"
    elif assignment.update and table.itemsize < 4:
        how = "to the nearest value" if recipe.rounds_tables_at_random is False else "at random"
        yield f"AT_STEP rounds half-precision rows {how}"
    if table.placement == "data_parallel" and assignment.update:
        yield "hand-wired TorchRec would leave a data-parallel table to the dense optimizer"
    if spec.is_row_wise and table.column_shards > 1:
        yield (
            f"row statistics of `{table.names[0]}` are taken over each of its "
            f"{table.column_shards} column shards, as in FBGEMM"
        )
