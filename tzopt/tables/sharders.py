"""The optimizer settings in a sharder's `fused_params`, which the config overrules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from tzopt.catalog.choices import UpdateMode
from tzopt.diagnostics import Report, listing
from tzopt.plan.assignment import Assignment
from tzopt.tables import fused, internals
from tzopt.tables.table import Table

_OF_THE_OPTIMIZER = (
    *("optimizer", "learning_rate", "eps", "beta1", "beta2", "momentum", "eta", "weight_decay"),
    *("weight_decay_mode", "gradient_clipping", "max_gradient", "max_norm", "stochastic_rounding"),
)


def check_sharders(
    model: nn.Module, assignments: Mapping[Table, Assignment], report: Report
) -> None:
    trained = {t: a for t, a in assignments.items() if t.is_in_kernel and not a.rule.frozen}
    for kind, given in internals.fused_params_by_module_type(model).items():
        for table, assignment in trained.items():
            if type(table.manager or table.collection).__name__ != f"Sharded{kind}":
                continue
            if lost := [key for key in given if _is_lost(key, given[key], assignment)]:
                report.add(
                    "no-effect",
                    assignment.rule.written.optimizer.span,
                    f"the config overrules {listing(lost)} in the sharder's `fused_params`",
                    _remedy(lost, assignment),
                )


def _remedy(lost: list[str], assignment: Assignment) -> str:
    fields = {"optimizer", "learning_rate", "stochastic_rounding", *assignment.rule.settings}
    if lacking := [key for key in lost if key not in fields]:
        return (
            f"remove that there. `{assignment.rule.optimizer}_optimizer` has no field for "
            f"{listing(lacking)}, which only the fused kernel reads, and the update is AT_STEP: "
            f"{assignment.update_reason}"
        )
    return "remove that there, and set it in the config"


def _is_lost(key: str, value: Any, assignment: Assignment) -> bool:
    rule = assignment.rule
    if key not in _OF_THE_OPTIMIZER:
        return False
    if key == "optimizer":
        return not fused.is_kernel_of(value, rule)
    ours = rule.settings | {"learning_rate": rule.lr}
    if key in ours:
        return bool(ours[key] != getattr(value, "name", value))
    return assignment.update is UpdateMode.AT_STEP and bool(value)  # else it does reach the kernel
