"""The tables' part of the Plan: each one's owner, and whether the kernel updates it or we do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tzopt.catalog.choices import UpdateMode
from tzopt.diagnostics import Report
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import TableFacts
from tzopt.plan.matching import Owner, match
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule

UNTRAINABLE = Rule("sparse/requires_grad=False", "sparse", Origin.MODEL)


def plan_tables(recipe: Recipe, tables: Sequence[TableFacts], report: Report) -> list[Assignment]:
    trainable = [table for table in tables if table.trainable]
    untrainable = [table for table in tables if not table.trainable]
    nobody = Owner(UNTRAINABLE, "it has `requires_grad=False`, or is not `trainable`")
    assignments = [assign(recipe, table, nobody, report) for table in untrainable]
    if recipe.rules_of("sparse") and not trainable:
        report.add(
            "no-match",
            recipe.at("sparse_optimizer"),
            "`sparse_optimizer` has no table to train",
            "a table is one of a TorchRec collection, or an `nn.Embedding` or `nn.EmbeddingBag` "
            "with `sparse=True`",
        )
        return assignments
    others = (name for table in untrainable for name in (*table.names, *table.paths))
    paths = [table.paths for table in trainable]
    owners = match(
        recipe, "sparse", [table.names for table in trainable], report, others, paths=paths
    )
    pairs = zip(trainable, owners, strict=True)
    return assignments + [assign(recipe, table, owner, report) for table, owner in pairs]


def assign(recipe: Recipe, table: TableFacts, owner: Owner, report: Report) -> Assignment:
    assignment = Assignment(table.parameter, table.names, table.shape, *owner)
    if owner.rule.frozen:
        return assignment
    update, reason = _choose_update(recipe, owner.rule, table, report)
    size = owner.rule.sparse_spec.state_bytes(table.shape, table.itemsize, table.column_shards)
    return replace(assignment, state_bytes=size, update=update, update_reason=reason)


def _choose_update(
    recipe: Recipe, rule: Rule, table: TableFacts, report: Report
) -> tuple[UpdateMode, str]:
    name, obstacle = table.names[0], _obstacle(recipe, rule, table)
    if rule.update is UpdateMode.IN_BACKWARD:
        if obstacle:
            report.abandon(
                "unsupported",
                rule.written.update,
                f"`update: IN_BACKWARD` cannot train table `{name}`: {obstacle}",
                "remove `update`, and AUTO will choose AT_STEP for it",
            )
        return UpdateMode.IN_BACKWARD, "the config asks for it"
    if rule.update is UpdateMode.AT_STEP:
        obstacle = "the config asks for it"
    obstacle = obstacle or _difference(recipe, rule, table)
    if not obstacle:
        return UpdateMode.IN_BACKWARD, "the fused kernel honours every setting"
    if table.needs_kernel:
        report.abandon(
            "unsupported",
            rule.written.optimizer.span,
            f"table `{name}` would be updated AT_STEP ({obstacle}), which cannot be done right, "
            f"since {table.needs_kernel}",
            _remedy(table),
        )
    return UpdateMode.AT_STEP, obstacle


def _remedy(table: TableFacts) -> str:
    other_settings = "give it settings that the fused kernel can honour"
    if not table.is_off_device:
        return other_settings
    constraint = f'{{"{table.names[0]}": ParameterConstraints(compute_kernels=["fused"])}}'
    return (
        f"keep it on the device, by giving the planner `constraints={constraint}` or all that "
        f"`tzopt.attach` returns; or {other_settings}"
    )


def kernel_rounds_to_nearest(table: TableFacts) -> bool:
    return table.itemsize == 2 and table.device == "cpu"


def _obstacle(recipe: Recipe, rule: Rule, table: TableFacts) -> str | None:
    """Why the fused kernel cannot do what the config says, if it cannot."""
    if table.placement != "sharded":
        return "it is not sharded" if table.placement == "unsharded" else "it is data-parallel"
    if table.device not in rule.spec.fused_on:
        return f"TorchRec has no fused {rule.optimizer} on {table.device}"
    if fault := rule.sparse_spec.kernel_fault(rule.settings, table.device):
        return fault
    if varying := [setting for setting, _ in rule.varying if setting != "lr_scale"]:
        return f"the fused kernel cannot vary `{varying[0]}`"
    if rule.frozen_updates or rule.frozen_epochs:
        return "the fused kernel cannot be frozen for a time"
    if recipe.loss_scaling:
        return "the fused kernel cannot unscale gradients"
    if recipe.skips_tables_too:
        return f"{recipe.skips_tables_too} needs every gradient before any update"
    if recipe.rounds_tables_at_random and kernel_rounds_to_nearest(table):
        return "FBGEMM's CPU kernel has no `stochastic_rounding`"
    if recipe.clips_tables:
        return "`include_tables` needs every gradient before any update"
    return None


def _difference(recipe: Recipe, rule: Rule, table: TableFacts) -> str | None:
    """How the kernel's result would differ from AT_STEP's. `update: IN_BACKWARD` accepts that."""
    if recipe.accumulates:
        return "the fused kernel cannot accumulate gradients"
    if recipe.rounds_tables_at_random is None and kernel_rounds_to_nearest(table):
        return "FBGEMM's CPU kernel would round small updates away"
    if rule.settings.get("eps") == 0:
        return "with `eps: 0`, the fused kernel would divide by zero"
    if rule.sparse_spec.has_trust_ratio and not rule.settings["weight_decay"]:
        return "without `weight_decay`, the fused kernel would divide by a zero update"
    return None
