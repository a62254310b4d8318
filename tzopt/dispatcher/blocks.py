"""From a block to a class, its arguments or a scheduler. `optimizer_builder` shares these."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import Message
from torch.optim import Optimizer

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section, config_error
from tzopt.diagnostics.places import MODEL
from tzopt.lr_scheduler import BaseLR, ConstantLR
from tzopt.plan.check_dispatcher import ACCUMULATOR, cannot_carry, check_scheduler
from tzopt.plugins.optimizers import OptimizerClass, dense_class
from tzopt.plugins.schedules import scheduler_for
from tzopt.resolve import loaded
from tzopt.resolve.check_schedules import check_length_is_known, check_schedule
from tzopt.resolve.messages import checking
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.tables.classes import sparse_class_and_kwargs

_BLOCKS = {"SparseOptimizer": "sparse_optimizer", "DenseOptimizer": "dense_optimizer"}
_RULES = {"TableOptimizer": "sparse_optimizer", "PartOptimizer": "dense_optimizer"}
# TorchEasyRec's patch of FBGEMM reads `initial_accumulator_value` from here, and nowhere else.
_ACCUMULATOR_VARIABLE = "FBGEMM_MOMENTUM1_STATE_INIT_VALUE"


@contextmanager
def checking_block(
    message: Message, expected: str | None = None, num_steps: int | None = None
) -> Iterator[tuple[Section, Recipe, Report]]:
    """A block or rule, ours or TorchEasyRec's, as a checked block of our own and its Recipe."""
    kind = getattr(getattr(message, "DESCRIPTOR", None), "name", type(message).__name__)
    field = (_BLOCKS | _RULES).get(kind)
    if field is None or expected not in (None, field):
        wanted = f"config.{expected or 'dense_optimizer'}"
        raise TypeError(f"expected an optimizer block, such as `{wanted}`, not a {kind}")
    if num_steps is not None and num_steps < 0:
        raise config_error(
            "out-of-range", f"`num_steps` is {num_steps}", "give the number of updates"
        )
    block = _as_block(message) if kind in _RULES else message
    allow = loaded.allowed_for(message) or None
    with checking(block, field, num_steps=num_steps or None, allow=allow) as (recipe, report):
        yield recipe.written.children[field][0], recipe, report


def _as_block(rule: Message) -> Message:
    """Just a rule's optimizer and schedule, which is all that it has in common with a block."""
    if not rule.WhichOneof("optimizer"):
        help = "pass its block, or use `tzopt.build`"
        raise config_error("missing", "this rule inherits its optimizer", help)
    stripped, report = type(rule)(), Report()
    for field, value in rule.ListFields():
        if field.containing_oneof:
            getattr(stripped, field.name).CopyFrom(value)
        elif field.name == "first_step":
            setattr(stripped, field.name, value)
        elif (
            field.name not in ("regex_pattern", "module", "table") and value != field.default_value
        ):
            cannot_carry(field.name, MODEL, report)
    report.raise_errors()
    return stripped


def is_in_torcheasyrec() -> bool:
    return "tzrec.optim.optimizer" in sys.modules


def sparse_pair(
    rule: Rule, if_written: tuple[str, ...] = ()
) -> tuple[OptimizerClass, dict[str, Any]]:
    """A frozen rule has SGD at a rate of 0. The defaults of `if_written` are left out."""
    written, settings = rule.written.optimizer, rule.settings
    if start := settings.get(ACCUMULATOR):
        os.environ[_ACCUMULATOR_VARIABLE] = str(start)
    elif is_in_torcheasyrec():  # or these tables would start from an earlier config's value
        os.environ.pop(_ACCUMULATOR_VARIABLE, None)
    for name in filter(written.lacks, if_written):
        settings.pop(name, None)
    return sparse_class_and_kwargs(rule.sparse_spec, rule.lr * rule.lr_scale, settings)


def dense_pair(rule: Rule) -> tuple[OptimizerClass, dict[str, Any]]:
    return dense_class(rule), rule.dense_spec.arguments(rule.lr, rule.settings)


def single_scheduler(
    optimizer: Optimizer, schedule: Schedule | None, lr: float | None, report: Report
) -> BaseLR:
    if schedule is None or (schedule.is_flat and not schedule.written.spans):
        return ConstantLR(optimizer)
    check_has_length(schedule, report)
    check_scheduler(schedule, report)
    for own in {float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups}:
        if not math.isclose(own, lr or 0, rel_tol=1e-6):  # a kernel rounds its rate to float32
            check_schedule(schedule, own, report)
    report.raise_errors()
    return scheduler_for(schedule, optimizer)


def check_has_length(schedule: Schedule, report: Report) -> None:
    remedy = "pass `num_steps=config.num_steps`, over `gradient_accumulation_steps` if that is set"
    check_length_is_known(schedule, "use `tzopt.build`" if schedule.by_epoch else remedy, report)
