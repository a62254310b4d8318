"""Before sharding, telling it which kernels to make; after it, holding the model to that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from tzopt.catalog.choices import UpdateMode
from tzopt.diagnostics import Report, config_error, listing
from tzopt.diagnostics.places import MODEL
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import TableFacts
from tzopt.resolve.recipe import Recipe
from tzopt.tables import fused, internals
from tzopt.tables.classes import import_torchrec
from tzopt.tables.table import Attachment, Table

_BY_ROW = ("row_wise", "table_row_wise")
_ORDER = "call `tzopt.attach(config, model, device=device)` once, then shard, then `tzopt.build`"


def once_sharded(table: Table, device: str) -> TableFacts:
    is_shardable = table.collection is not None and table.facts.placement == "unsharded"
    placement = "sharded" if is_shardable else table.facts.placement
    return replace(table.facts, device=device, placement=placement)


def check_attachable(tables: Sequence[Table]) -> None:
    if late := [table.name for table in tables if table.is_in_kernel]:
        message = f"`attach` comes too late: {listing(late)} are sharded already"
        raise config_error("wrong-order", message, _ORDER)
    if tagged := [table.name for table in tables if internals.is_tagged(table.parameter)]:
        message = f"{listing(tagged)} already have an optimizer, from `attach` or from "
        raise config_error("wrong-order", f"{message}`apply_optimizer_in_backward`", _ORDER)


def attach_tables(
    tables: Sequence[Table], assignments: Sequence[Assignment], recipe: Recipe, device: str
) -> None:
    by_name = {assignment.name: assignment for assignment in assignments}
    attachments: defaultdict[nn.Module, dict[str, Attachment]] = defaultdict(dict)
    for table in tables:
        if table.collection is not None:
            fused.tag_for_sharding(table, by_name[table.facts.parameter], recipe)
            weight = table.parameter if table.parameter.is_meta else None
            attachment = Attachment(device, table.parameter.requires_grad, weight)
            attachments[table.collection][table.name] = attachment
    for collection, own in attachments.items():
        internals.leave_attachments(collection, own)


def planner_constraints(
    tables: Sequence[Table], assignments: Sequence[Assignment]
) -> dict[str, Any]:
    """AT_STEP needs a table's rows on the device, where the planner may not put a large one."""
    at_step = {
        assignment.name for assignment in assignments if assignment.update is UpdateMode.AT_STEP
    }
    names = [t.name for t in tables if t.collection is not None and t.facts.parameter in at_step]
    if not names:
        return {}
    constraints = import_torchrec("torchrec.distributed.planner.ParameterConstraints")
    return {name: constraints(compute_kernels=["fused", "dense"]) for name in names}


def check_attached(tables: Sequence[Table], report: Report) -> None:
    """It also takes the tags off tables that were attached, but in the end not sharded."""
    if missing := [table.name for table in tables if table.is_in_kernel and not table.attachment]:
        raise config_error(
            "wrong-order", f"{listing(missing)} were sharded without `attach`", _ORDER
        )
    for table in tables:
        if problem := _problem(table):
            raise config_error("wrong-order", *problem)
        if not table.is_in_kernel and internals.is_tagged(table.parameter):
            internals.untag(table.parameter)
    check_pooling(tables, report)


def check_pooling(tables: Sequence[Table], report: Report) -> None:
    sharded: Any
    for sharded in dict.fromkeys(table.collection for table in tables if table.is_in_kernel):
        plan, configs = sharded.module_sharding_plan, internals.table_configs(sharded)
        by_row = {c.name for c in configs if plan[c.name].sharding_type in _BY_ROW}
        means = {c.name for c in configs if hasattr(c, "pooling") and c.pooling.name == "MEAN"}
        if means & by_row and (names := [c.name for c in configs if c.name not in by_row]):
            report.add(
                "upstream-fault",
                MODEL,
                f"TorchRec wrongly divides the lookups of {listing(names)} by the bag's length, "
                "since their collection has a row-wise table with MEAN pooling",
                "shard all of its tables by row, or give the row-wise ones their own collection",
            )


def _problem(table: Table) -> tuple[str, str] | None:
    attachment, subject = table.attachment, f"table `{table.name}`"
    if attachment and attachment.device != table.facts.device:
        message = f"`attach` was promised {attachment.device}, but {subject} is on"
        return f"{message} {table.facts.device}", "give it the device that sharding gets"
    if table.is_in_kernel and attachment and attachment.is_outdated:
        message = (
            f"`requires_grad` of {subject} was changed after `attach`, too late for its kernel"
        )
        return message, "change it before, or use a rule with `frozen: true`"
    if table.is_in_kernel or not internals.is_tagged(table.parameter):
        return None
    if attachment is None:
        help = "remove the call of `apply_optimizer_in_backward`, which `tzopt.attach` replaces"
        return f"{subject} would be updated twice", help
    if table.ranks:
        message = f"{subject} was attached but not sharded, so DDP would drop its gradient"
        return message, "add it to the sharding plan, or do not call `attach`"
    return None
