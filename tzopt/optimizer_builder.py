"""The dispatcher: a config block to a class and its arguments.

It has the names, arguments and results of `tzrec.optim.optimizer_builder`, and takes
TorchEasyRec's own messages too. Where a result could not carry a setting, it raises and points to
`tzopt.build`.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from google.protobuf.message import Message
from torch import nn
from torch.optim import Optimizer

from tzopt.catalog.schedule import OPEN, Schedule
from tzopt.diagnostics import Report, Section, config_error
from tzopt.diagnostics.places import MODEL
from tzopt.lr_scheduler import BaseLR, ConstantLR
from tzopt.plugins.optimizers import OptimizerClass, dense_class
from tzopt.plugins.schedules import scheduler_for
from tzopt.protos import optimizer_pb2
from tzopt.resolve.check_dispatcher import (
    ACCUMULATOR,
    USE_BUILD,
    cannot_carry,
    check_dense,
    check_parts,
    check_scheduler,
    check_sparse,
)
from tzopt.resolve.check_schedules import check_length_is_known, check_schedule
from tzopt.resolve.fit import schedule_of, varying_of
from tzopt.resolve.messages import checking
from tzopt.resolve.name_index import NameIndex, matches
from tzopt.resolve.patterns import module_pattern
from tzopt.resolve.rule import Origin, Rule
from tzopt.tables.classes import import_torchrec, sparse_class_and_kwargs

_BLOCKS = {"SparseOptimizer": "sparse_optimizer", "DenseOptimizer": "dense_optimizer"}
_RULES = {"TableOptimizer": "sparse_optimizer", "PartOptimizer": "dense_optimizer"}
# TorchEasyRec's patch of FBGEMM reads `initial_accumulator_value` from here, and nowhere else.
_ACCUMULATOR_VARIABLE = "FBGEMM_MOMENTUM1_STATE_INIT_VALUE"


def create_sparse_optimizer(optimizer_config: Message) -> tuple[OptimizerClass, dict[str, Any]]:
    """A TorchRec class and its arguments, for `apply_optimizer_in_backward`."""
    is_in_torcheasyrec = "tzrec.optim.optimizer" in sys.modules
    with _checking(optimizer_config, "sparse_optimizer") as (block, rules, report):
        check_sparse(block, rules, report, is_in_torcheasyrec)
    (rule,) = rules
    written, settings = rule.written.optimizer, rule.settings
    if start := settings.get(ACCUMULATOR):
        os.environ[_ACCUMULATOR_VARIABLE] = str(start)
    elif is_in_torcheasyrec:  # or these tables would start from an earlier config's value
        os.environ.pop(_ACCUMULATOR_VARIABLE, None)
    # TorchEasyRec has neither of these, and their defaults are FBGEMM's.
    for name in filter(written.lacks, ("eps", "eta")):
        settings.pop(name, None)
    return sparse_class_and_kwargs(rule.sparse_spec, rule.lr, settings)


def create_dense_optimizer(optimizer_config: Message) -> tuple[OptimizerClass, dict[str, Any]]:
    """A `torch.optim` class and its arguments. For the rules, see `create_part_optimizer`.

    >>> import tzopt
    >>> config = tzopt.loads("dense_optimizer { rmsprop_optimizer { lr: 0.01 } }")
    >>> cls, kwargs = create_dense_optimizer(config.dense_optimizer)
    >>> cls.__name__, kwargs["lr"]
    ('RMSprop', 0.01)
    """
    with _checking(optimizer_config, "dense_optimizer") as (block, rules, report):
        check_dense(block, report)
        # TorchEasyRec's trainer reads `ema` from its own message.
        if block.has("ema") and isinstance(optimizer_config, optimizer_pb2.DenseOptimizer):
            message = "a class and its arguments do not carry `ema`"
            report.add("no-effect", block.at("ema"), message, USE_BUILD)
    return _dense_pair(rules[-1])


def create_scheduler(
    optimizer: Optimizer, optimizer_config: Message, num_steps: int | None = None
) -> BaseLR:
    """The block's schedule, on `optimizer`.

    `num_steps` is the number of updates, which `warmup_ratio` and a left-out span need.
    """
    with _checking(optimizer_config, num_steps=num_steps) as (block, _, report):
        if "lr_scale" in varying_of(block, OPEN, OPEN):
            cannot_carry("vary", block.at("vary"), report)
        lr = (block.child("optimizer") or Section())["lr"]
        return _scheduler(optimizer, schedule_of(block, num_steps or OPEN, OPEN), lr, report)


def create_part_optimizer(
    optimizer_config: Message,
) -> tuple[list[OptimizerClass], list[dict[str, Any]], list[str]]:
    """The class, the arguments and the pattern of each of `part_optimizers`."""
    with _checking(optimizer_config, "dense_optimizer") as (block, rules, report):
        check_parts(block, rules, report)
    parts = [rule for rule in rules if rule.origin is Origin.RULE]
    pairs = list(map(_dense_pair, parts))
    selectors = [rule.selector for rule in parts]
    patterns = [s.pattern or "|".join(map(module_pattern, s.names)) for s in selectors]
    return [cls for cls, _ in pairs], [arguments for _, arguments in pairs], patterns


def group_param_by_regex_pattern(
    params: Mapping[str, nn.Parameter], regex_patterns: Sequence[str]
) -> tuple[dict[str, nn.Parameter], list[dict[str, nn.Parameter]]]:
    """The parameters that no pattern matches in full, and those that each is the first to match."""
    remaining, parts, report = dict(params), [], Report()
    for pattern in regex_patterns:
        taken = matches(pattern, remaining)
        parts.append({name: remaining.pop(name) for name in taken})
        if not taken:
            names = NameIndex(params)
            hidden = names.matching(pattern) and "earlier patterns take all that it matches"
            advice = hidden or names.near(pattern, is_pattern=True)
            report.add("no-match", MODEL, f"the pattern `{pattern}` gets no parameter", advice)
    report.conclude()
    return remaining, parts


def build_part_optimizers(
    part_optim_cls: Sequence[OptimizerClass],
    part_optim_kwargs: Sequence[dict[str, Any]],
    part_optim_params: Sequence[dict[str, nn.Parameter]],
) -> tuple[list[Optimizer], list[int]]:
    """A TorchRec `KeyedOptimizerWrapper` for each part that has parameters, and their indices."""
    wrap = import_torchrec("torchrec.optim.keyed.KeyedOptimizerWrapper")
    parts = zip(part_optim_cls, part_optim_kwargs, part_optim_params, strict=True)
    built = {
        index: wrap(params, partial(cls, **kwargs))
        for index, (cls, kwargs, params) in enumerate(parts)
        if params
    }
    return list(built.values()), list(built)


def create_part_optim_schedulers(
    part_optimizers: Sequence[Optimizer],
    optimizer_config: Message,
    part_optim_indices: Sequence[int],
    num_steps: int | None = None,
) -> list[BaseLR]:
    """A scheduler for each part. A part with no schedule takes the block's."""
    with _checking(optimizer_config, "dense_optimizer", num_steps) as (_, rules, report):
        parts = [rule for rule in rules if rule.origin is Origin.RULE]
        return [
            _scheduler(optimizer, parts[index].written.schedule, parts[index].lr, report)
            for optimizer, index in zip(part_optimizers, part_optim_indices, strict=True)
        ]


@contextmanager
def _checking(
    message: Message, expected: str | None = None, num_steps: int | None = None
) -> Iterator[tuple[Section, Sequence[Rule], Report]]:
    """A block or rule, ours or TorchEasyRec's, as a checked block of our own and its rules."""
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
    with checking(block, field, num_steps=num_steps or None) as (recipe, report):
        yield recipe.written.children[field][0], recipe.rules, report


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


def _dense_pair(rule: Rule) -> tuple[OptimizerClass, dict[str, Any]]:
    return dense_class(rule), rule.dense_spec.arguments(rule.lr, rule.settings)


def _scheduler(
    optimizer: Optimizer, schedule: Schedule | None, lr: float | None, report: Report
) -> BaseLR:
    if schedule is None or (schedule.is_flat and not schedule.written.spans):
        return ConstantLR(optimizer)
    remedy = "pass `num_steps=config.num_steps`, over `gradient_accumulation_steps` if that is set"
    if schedule.by_epoch:
        remedy = "use `tzopt.build`"
    check_length_is_known(schedule, remedy, report)
    check_scheduler(schedule, report)
    for own in {float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups}:
        if not math.isclose(own, lr or 0, rel_tol=1e-6):  # a kernel rounds its rate to float32
            check_schedule(schedule, own, report)
    report.raise_errors()
    return scheduler_for(schedule, optimizer)
