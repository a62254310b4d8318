"""TorchEasyRec's dispatcher, in which the trainer applies `part_optimizers` and `ema`.

It has the names, arguments and results of `tzrec.optim.optimizer_builder`, and takes
TorchEasyRec's own messages too. Where a result could not carry a setting, it raises and points to
`tzopt.build`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import Message
from torch import nn
from torch.optim import Optimizer

from tzopt.catalog.schedule import OPEN
from tzopt.diagnostics import Report, Section
from tzopt.diagnostics.places import MODEL
from tzopt.dispatcher.blocks import (
    checking_block,
    dense_pair,
    is_in_torcheasyrec,
    single_scheduler,
    sparse_pair,
)
from tzopt.lr_scheduler import BaseLR
from tzopt.plan.check_dispatcher import (
    USE_BUILD,
    cannot_carry,
    check_dense,
    check_parts,
    check_sparse,
)
from tzopt.plugins.optimizers import OptimizerClass
from tzopt.protos import optimizer_pb2
from tzopt.resolve.fit import schedule_of, varying_of
from tzopt.resolve.name_index import NameIndex, matches
from tzopt.resolve.patterns import module_pattern
from tzopt.resolve.rule import Origin
from tzopt.tables.classes import import_torchrec


def create_sparse_optimizer(optimizer_config: Message) -> tuple[OptimizerClass, dict[str, Any]]:
    """A TorchRec class and its arguments, for `apply_optimizer_in_backward`."""
    with checking_block(optimizer_config, "sparse_optimizer") as (block, recipe, report):
        check_sparse(block, recipe.rules, report, is_in_torcheasyrec())
    # TorchEasyRec has neither of these, and their defaults are FBGEMM's.
    return sparse_pair(recipe.rules[-1], if_written=("eps", "eta"))


def create_dense_optimizer(optimizer_config: Message) -> tuple[OptimizerClass, dict[str, Any]]:
    """A `torch.optim` class and its arguments. For the rules, see `create_part_optimizer`.

    >>> import tzopt
    >>> config = tzopt.loads("dense_optimizer { rmsprop_optimizer { lr: 0.01 } }")
    >>> cls, kwargs = create_dense_optimizer(config.dense_optimizer)
    >>> cls.__name__, kwargs["lr"]
    ('RMSprop', 0.01)
    """
    with checking_block(optimizer_config, "dense_optimizer") as (block, recipe, report):
        check_dense(block, report)
        # TorchEasyRec's trainer reads `ema` from its own message.
        if block.has("ema") and isinstance(optimizer_config, optimizer_pb2.DenseOptimizer):
            message = "a class and its arguments do not carry `ema`"
            report.add("no-effect", block.at("ema"), message, USE_BUILD)
    return dense_pair(recipe.rules[-1])


def create_scheduler(
    optimizer: Optimizer, optimizer_config: Message, num_steps: int | None = None
) -> BaseLR:
    """The block's schedule, on `optimizer`.

    `num_steps` is the number of updates, which `warmup_ratio` and a left-out span need.
    """
    with checking_block(optimizer_config, num_steps=num_steps) as (block, _, report):
        if "lr_scale" in varying_of(block, OPEN, OPEN):
            cannot_carry("vary", block.at("vary"), report)
        lr = (block.child("optimizer") or Section())["lr"]
        return single_scheduler(optimizer, schedule_of(block, num_steps or OPEN, OPEN), lr, report)


def create_part_optimizer(
    optimizer_config: Message,
) -> tuple[list[OptimizerClass], list[dict[str, Any]], list[str]]:
    """The class, the arguments and the pattern of each of `part_optimizers`."""
    with checking_block(optimizer_config, "dense_optimizer") as (block, recipe, report):
        check_parts(block, recipe.rules, report)
    parts = [rule for rule in recipe.rules if rule.origin is Origin.RULE]
    pairs = list(map(dense_pair, parts))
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
    with checking_block(optimizer_config, "dense_optimizer", num_steps) as (_, recipe, report):
        parts = [rule for rule in recipe.rules if rule.origin is Origin.RULE]
        return [
            single_scheduler(optimizer, parts[index].written.schedule, parts[index].lr, report)
            for optimizer, index in zip(part_optimizers, part_optim_indices, strict=True)
        ]
