"""The dispatcher: a config block to a class and its arguments.

It has the names, arguments and results of `tzrec.optim.optimizer_builder`, and takes
TorchEasyRec's own messages too. Where a result could not carry a setting, it raises and points to
`tzopt.build`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tzopt.config import schema
from tzopt.config.diagnostics import ConfigError, warn
from tzopt.config.literals import parse_params
from tzopt.config.patterns import module_pattern
from tzopt.config.read import as_text, recheck_text
from tzopt.lr_scheduler import BaseLR, ConstantLR
from tzopt.plan.matching import Names
from tzopt.plan.rules import custom_type_of, optimizer_of
from tzopt.plugins import OptimizerClass, dense_class_and_kwargs
from tzopt.protos import optimizer_pb2
from tzopt.tables.classes import import_torchrec, sparse_class_and_kwargs

_KINDS = {
    "SparseOptimizer": "sparse_optimizer",
    "TableOptimizer": "sparse_optimizer",
    "DenseOptimizer": "dense_optimizer",
    "PartOptimizer": "dense_optimizer",
}


def create_sparse_optimizer(optimizer_config: Any) -> tuple[OptimizerClass, dict[str, Any]]:
    """A TorchRec class and its arguments, for `apply_optimizer_in_backward`."""
    block = _checked(optimizer_config, "sparse_optimizer")
    _refuse_to_lose(
        table_optimizers=block.table_optimizers, update=block.update == optimizer_pb2.AT_STEP
    )
    name, lr, settings = optimizer_of(block, block)
    _refuse_to_lose(initial_accumulator_value=settings.pop("initial_accumulator_value", 0))
    _refuse_to_lose(**{f"{name}_optimizer": name in ("adadelta", "rmsprop")})
    message = schema.chosen(block, "optimizer")
    for ours in ("eps", "eta"):  # TorchEasyRec has neither, and their defaults are FBGEMM's
        if ours in settings and not message.HasField(ours):
            del settings[ours]
    return sparse_class_and_kwargs(name, lr, settings)


def create_dense_optimizer(optimizer_config: Any) -> tuple[OptimizerClass, dict[str, Any]]:
    """A `torch.optim` class and its arguments. For the rules, see `create_part_optimizer`.

    >>> import tzopt
    >>> config = tzopt.loads("dense_optimizer { rmsprop_optimizer { lr: 0.01 } }")
    >>> cls, kwargs = create_dense_optimizer(config.dense_optimizer)
    >>> cls.__name__, kwargs["lr"]
    ('RMSprop', 0.01)
    """
    block = _checked(optimizer_config, "dense_optimizer")
    if not block.WhichOneof("optimizer"):
        raise ConfigError("`dense_optimizer` names no optimizer of its own: add one")
    _refuse_to_lose(
        enable_state_sharding=block.enable_state_sharding, no_decay=block.HasField("no_decay")
    )
    # TorchEasyRec's trainer reads `ema` from its own message.
    if block.HasField("ema") and isinstance(optimizer_config, optimizer_pb2.DenseOptimizer):
        message = "a class and its arguments do not carry `ema`; `tzopt.build` applies it"
        warn(message)
    return _dense_pair(block, block)


def create_scheduler(
    optimizer: Optimizer, optimizer_config: Any, num_steps: int | None = None
) -> BaseLR:
    """The block's schedule, on `optimizer`.

    `num_steps` is the number of updates, which `warmup_ratio` and a left-out span need.
    """
    return _scheduler(optimizer, _checked(optimizer_config), num_steps)


def create_part_optimizer(
    optimizer_config: Any,
) -> tuple[list[OptimizerClass], list[dict[str, Any]], list[str]]:
    """The class, the arguments and the pattern of each of `part_optimizers`."""
    block = _checked(optimizer_config, "dense_optimizer")
    _refuse_to_lose(strict_matching=block.strict_matching)
    classes, kwargs, patterns = [], [], []
    for part in block.part_optimizers:
        _refuse_to_lose(frozen=part.frozen, lr_scale=part.lr_scale != 1)
        cls, arguments = _dense_pair(part, block)
        classes.append(cls)
        kwargs.append(arguments)
        patterns.append(part.regex_pattern or "|".join(map(module_pattern, part.module)))
    return classes, kwargs, patterns


def group_param_by_regex_pattern(
    params: Mapping[str, nn.Parameter], regex_patterns: Sequence[str]
) -> tuple[dict[str, nn.Parameter], list[dict[str, nn.Parameter]]]:
    """The parameters that no pattern matches in full, and those that each is the first to match."""
    remaining, parts = dict(params), []
    for pattern in regex_patterns:
        taken = list(filter(re.compile(pattern).fullmatch, remaining))
        parts.append({name: remaining.pop(name) for name in taken})
        if not taken:
            names = Names(params)
            hidden = names.matching(pattern) and "earlier patterns take all that it matches"
            advice = hidden or names.near(pattern, is_pattern=True)
            message = f"the pattern `{pattern}` gets no parameter: {advice}"
            warn(message)
    return remaining, parts


def build_part_optimizers(
    part_optim_cls: Sequence[OptimizerClass],
    part_optim_kwargs: Sequence[dict[str, Any]],
    part_optim_params: Sequence[dict[str, nn.Parameter]],
) -> tuple[list[Any], list[int]]:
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
    optimizer_config: Any,
    part_optim_indices: Sequence[int],
    num_steps: int | None = None,
) -> list[BaseLR]:
    """A scheduler for each part. A part with no schedule takes the block's."""
    block = _checked(optimizer_config, "dense_optimizer")
    parts = [block.part_optimizers[index] for index in part_optim_indices]
    return [
        _scheduler(optimizer, part if part.WhichOneof("learning_rate") else block, num_steps)
        for optimizer, part in zip(part_optimizers, parts, strict=True)
    ]


def _checked(message: Any, expected: str | None = None) -> Any:
    """A checked block of our own from a block or rule, ours or TorchEasyRec's."""
    kind = getattr(getattr(message, "DESCRIPTOR", None), "name", type(message).__name__)
    field = _KINDS.get(kind)
    if field is None or expected not in (None, field):
        wanted = f"config.{expected or 'dense_optimizer'}"
        raise TypeError(f"expected an optimizer block, such as `{wanted}`, not a {kind}")
    if kind in ("PartOptimizer", "TableOptimizer"):
        message = _as_block(message)
    return getattr(recheck_text(f"{field} {{\n{as_text(message, indent=2)}}}"), field)


def _as_block(rule: Any) -> Any:
    """Just a rule's optimizer and schedule, which is all that it has in common with a block."""
    if not rule.WhichOneof("optimizer"):
        raise ConfigError("this rule inherits its optimizer: pass its block, or use `tzopt.build`")
    _refuse_to_lose(lr_scale=getattr(rule, "lr_scale", 1) != 1)
    stripped = type(rule)()
    stripped.CopyFrom(rule)
    for field, _ in rule.ListFields():
        if not field.containing_oneof:
            stripped.ClearField(field.name)
    return stripped


def _refuse_to_lose(**in_use: object) -> None:
    for setting, used in in_use.items():
        if used:
            raise ConfigError(
                f"a class and its arguments cannot carry `{setting}`: "
                "use `tzopt.build(config, model)`, which applies it"
            )


def _dense_pair(owner: Any, block: Any) -> tuple[OptimizerClass, dict[str, Any]]:
    name, lr, settings = optimizer_of(owner, block)
    return dense_class_and_kwargs(name, custom_type_of(owner, block), lr, settings)


def _scheduler(optimizer: Optimizer, owner: Any, num_steps: int | None) -> BaseLR:
    message = schema.chosen(owner, "learning_rate")
    if message is None:
        return ConstantLR(optimizer)
    if message.DESCRIPTOR.name == "CustomLR":
        plugin = BaseLR.create_class(message.type)
        return plugin._from_params(optimizer, message.by_epoch, parse_params(message.params))
    cls: Any = BaseLR.create_class(message.DESCRIPTOR.name)
    fields = {field.name: value for field, value in message.ListFields()}
    try:
        scheduler: BaseLR = cls(
            optimizer, num_steps=None if message.by_epoch else num_steps, **fields
        )
    except ConfigError as error:
        if message.by_epoch:
            raise ConfigError(f"{error}. Only `tzopt.build` sees `num_epochs`") from None
        raise
    return scheduler
