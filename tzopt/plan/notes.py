"""What a reader of the Plan should know beyond its rules. Nothing is decided from these."""

from __future__ import annotations

from collections.abc import Iterator

from tzopt.diagnostics import listing
from tzopt.plan.facts import TableFacts
from tzopt.plan.plan import Assignment
from tzopt.resolve.recipe import Recipe


def step_notes(recipe: Recipe) -> Iterator[str]:
    if recipe.window > 1:
        yield f"each update applies the mean gradient of {recipe.window} calls to step()"
    if recipe.loss_scaling:
        yield f"the loss is scaled, at first by {recipe.loss_scaling.init_scale:g}"
    if clipping := recipe.clipping:
        whose = "all gradients" if clipping.include_tables else "dense gradients"
        by_norm = clipping.clipping_type == "norm"
        how = f"a global {clipping.norm_type:g}-norm" if by_norm else "a value"
        yield f"{whose} are clipped to {how} of {clipping.max_gradient:g}"
    if recipe.no_decay is not None:
        yield f"weight decay passes over {listing(recipe.no_decay) or 'biases and norms'}"
    if recipe.averaging:
        yield f"an average of the dense weights is kept too, with decay {recipe.averaging.decay:g}"
    if recipe.shards_state:
        yield "the dense state is split between the ranks"
    if any(rule.needs_epochs for rule in recipe.rules):
        yield "`by_epoch` schedules move only when the loop calls end_epoch()"


def table_notes(table: TableFacts, assignment: Assignment) -> Iterator[str]:
    """The ways in which this table trains otherwise than it would somewhere else."""
    spec = assignment.rule.sparse_spec
    if assignment.update == "IN_BACKWARD":
        yield "IN_BACKWARD updates a table once for each time that a step looks it up"
        if spec.counts_steps:
            yield "the fused kernel's step count includes evaluation passes"
        if spec.has_trust_ratio:
            yield "fused LAMB has no guard for a zero row or a zero update"
    elif assignment.update and table.itemsize < 4:
        yield "AT_STEP rounds half-precision rows to the nearest value, not stochastically"
    if spec.is_row_wise and table.column_shards > 1:
        yield (
            f"row statistics of `{table.names[0]}` are taken over each of its "
            f"{table.column_shards} column shards, as in FBGEMM"
        )
