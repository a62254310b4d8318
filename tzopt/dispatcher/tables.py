"""Holding sharded tables against the config, and guarding their kernels as `build` does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tzopt.diagnostics import Report, config_error
from tzopt.dispatcher.optimizers import refuse_data_parallel
from tzopt.plan.check_dispatcher import check_is_fused
from tzopt.plan.tables import plan_tables
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.tables.attach import check_pooling
from tzopt.tables.captured import FrozenKernel
from tzopt.tables.classes import sparse_class_and_kwargs
from tzopt.tables.detach import RETIRE
from tzopt.tables.fused import CheckedKernel, difference
from tzopt.tables.fused_optimizers import owners_of, tables_in
from tzopt.tables.internals import KERNEL_KEY
from tzopt.tables.per_sample_weights import guard_per_sample_weights
from tzopt.tables.sharders import check_sharders
from tzopt.tables.table import Kernel, Table


def adopt_tables(optimizer: Any, recipe: Recipe, report: Report) -> dict[int, Rule] | None:
    """Each kernel's rule, by the id of its group. None if `optimizer` leads to no table."""
    owners = owners_of(optimizer)
    tables, kernels = tables_in(owners)
    if not tables:
        return None
    refuse_data_parallel(tables)
    check_pooling(tables, report)
    facts = [replace(table.facts, trainable=True) for table in tables]  # a kernel trains them all
    assignments = dict(zip(tables, plan_tables(recipe, facts, report), strict=True))
    for table, assignment in assignments.items():
        check_is_fused(assignment, table.facts.device, report)
    report.raise_errors()

    for kernel in kernels:
        for table in kernel.tables:
            _check_made_for(assignments[table].rule, table, kernel)
    for owner in owners:
        check_sharders(owner, assignments, report)

    rules = {kernel: assignments[kernel.tables[0]].rule for kernel in kernels}
    for kernel, rule in rules.items():  # an updater lives on in the hooks that it puts on a kernel
        if RETIRE not in vars(kernel.module):  # or `build`, or an earlier scheduler, guards it
            (FrozenKernel if rule.frozen else CheckedKernel)(rule, kernel)
    guard_per_sample_weights(kernels, recipe)
    return {id(group): rules[k] for k in kernels for group in k.optimizer.param_groups}


def _check_made_for(rule: Rule, table: Table, kernel: Kernel) -> None:
    """The rate, and what the config does not write, are the trainer's to change."""
    message = f"table `{table.name}` was sharded without the optimizer of `{rule.name}`"
    # Given no optimizer, TorchRec trains a table with SGD at 0.01.
    if "optimizer" in kernel.arguments and kernel.arguments.get(KERNEL_KEY, "sparse") == rule.name:
        written = {k: value for k, value in rule.settings.items() if rule.written.optimizer.has(k)}
        problem = difference(kernel, *sparse_class_and_kwargs(rule.sparse_spec, rule.lr, written))
        if not problem:
            return
        message += f": {problem}"
    name = table.facts.parameter.removesuffix(".weight")
    which = f', table="{name}"' if rule.origin is Origin.RULE else ""
    raise config_error(
        "wrong-order",
        message,
        f"before sharding, give it what `create_sparse_optimizer(block{which})` returns, "
        "with `apply_optimizer_in_backward`",
    )
