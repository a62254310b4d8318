"""`create_dense_optimizer` and `create_sparse_optimizer`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from google.protobuf.message import Message
from torch import Tensor, nn

from tzopt.diagnostics import ConfigError, Report, Section, config_error, listing
from tzopt.diagnostics.places import MODEL
from tzopt.dispatcher.blocks import checking_block, dense_pair, is_in_torcheasyrec, sparse_pair
from tzopt.inventory import Inventory
from tzopt.model.param_groups import ParamGroup
from tzopt.model.tensors import is_quantized
from tzopt.plan.assignment import Group
from tzopt.plan.check_dispatcher import USE_BUILD, check_groups, check_kernel_on, check_tables
from tzopt.plan.matching import match
from tzopt.plan.planner import make_plan
from tzopt.planning import model_facts
from tzopt.plugins.optimizers import OptimizerClass, group_options
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.tables.internals import KERNEL_KEY, steps_in_backward
from tzopt.tables.table import Table


def create_dense_optimizer(
    optimizer_config: Message, model: nn.Module | None = None
) -> tuple[OptimizerClass, dict[str, Any]]:
    """A `torch.optim` class and its arguments.

    Given the model, after any sharding, `params` holds the groups of all but its tables.

    >>> import tzopt
    >>> config = tzopt.loads(
    ...     "dense_optimizer { adamw_optimizer { lr: 0.01 weight_decay: 0.1 } no_decay {} }"
    ... )
    >>> cls, arguments = create_dense_optimizer(config.dense_optimizer, nn.Linear(4, 2))
    >>> [(group["name"], group["weight_decay"]) for group in cls(**arguments).param_groups]
    [('dense', 0.1), ('dense (no decay)', 0.0)]
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"expected the model, whose names rules need, not a {type(model).__name__}")
    with checking_block(optimizer_config, "dense_optimizer") as (block, recipe, report):
        check_groups(block, recipe, report)
        if model is None:
            _check_needs_no_model(block, report)
        report.raise_errors()
        if model is None:
            return dense_pair(recipe.rules[-1])
        return _with_groups(recipe, Inventory(model), report)


def _check_needs_no_model(block: Section, report: Report) -> None:
    for name in filter(block.has, ("part_optimizers", "no_decay", "layer_decay")):
        help = "call `create_dense_optimizer(config.dense_optimizer, model)`"
        report.add("missing", block.at(name), f"`{name}` needs the model", help)


def _with_groups(
    recipe: Recipe, inventory: Inventory, report: Report
) -> tuple[OptimizerClass, dict[str, Any]]:
    refuse_data_parallel(inventory.tables)
    facts = model_facts(inventory)
    tables = [replace(table, trainable=False) for table in facts.tables]  # not by this block
    plan = make_plan(recipe, replace(facts, tables=tables), report)
    tensors = {names[0]: parameter for parameter, names in inventory.trainable.items()}
    trained = {name: tensors[name] for group in plan.groups for name in group.parameters}
    if not trained:
        help = "it needs a dense parameter that is not frozen and has `requires_grad`"
        report.abandon("untrained", MODEL, "the optimizer would have no parameter", help)
    _check_weights(trained, inventory, recipe, report)
    _check_plain_tables(inventory.tables, report)

    # The Plan's own rules have the kernels that `build` would choose, and would watch over.
    rules = {rule.name: rule for rule in recipe.rules}
    groups = [group._replace(rule=rules[group.rule.name]) for group in plan.groups]
    pairs = [dense_pair(group.rule) for group in groups]
    cls, arguments = pairs[0]
    # A group that leaves a setting to the class must not get it from another rule.
    shared = {key: arguments[key] for key in arguments if all(key in own for _, own in pairs)}
    params = [_param_group(group, trained) for group in groups]
    if groups[0].rule.spec.is_plugin:  # what its constructor names may be no option of a group
        for key in shared.keys() - {"lr", *group_options(cls, shared)}:
            for options in params:
                if options[key] == shared[key]:
                    del options[key]
    return cls, {"params": params, **shared}


def _param_group(group: Group, tensors: Mapping[str, Tensor]) -> ParamGroup:
    rule = group.rule
    factor = rule.lr_scale * group.lr_factor
    options = rule.dense_spec.arguments(rule.lr * factor, group.settings)
    if "lr" not in options:  # Adafactor's `relative_step`
        options["lr_scale"] = factor
    # Plain values, so that the scheduler still finds them after `load_state_dict`.
    for_scheduler = {"rule": rule.name, "lr_factor": factor, "no_decay": group.no_decay}
    parameters = [tensors[name] for name in group.parameters]
    return {"params": parameters, "name": group.name, **for_scheduler, **options}


def _check_weights(
    trained: Mapping[str, Tensor], inventory: Inventory, recipe: Recipe, report: Report
) -> None:
    """For those that a plain optimizer would not train as `build` does."""
    if on_meta := [name for name, weight in trained.items() if weight.is_meta]:
        message = f"{listing(on_meta)} are still on the meta device"
        report.add("wrong-order", MODEL, message, "shard or materialise the model first")
    if quantized := [name for name, weight in trained.items() if is_quantized(weight)]:
        message = f"a plain optimizer cannot update the quantized weights {listing(quantized)}"
        report.add("unsupported", MODEL, message, "use `tzopt.build(config, model)`")
    halves = [name for name, weight in trained.items() if inventory.facts(weight).is_half]
    if halves and recipe.updates_in_fp32:
        message = f"small updates of {listing(halves)} would round away in half precision"
        help = "use `tzopt.build(config, model)`; or write `half_precision: NATIVE` to accept that"
        report.add("unsupported", recipe.at("dense_optimizer"), message, help)
    for names in dict.fromkeys(inventory.names[first] for first in inventory.twins.values()):
        if names[0] in trained:
            report.add(
                "tied-weight",
                MODEL,
                f"{listing(names)} are separate parameters on one memory, and a plain optimizer "
                "would not sum their gradients",
                f"tie them again: assign `{names[0]}` to the others, or call the model's "
                "`tie_weights()`; or use `tzopt.build(config, model)`",
            )


def _check_plain_tables(tables: Iterable[Table], report: Report) -> None:
    """Sharding gives a collection's tables their optimizer, but nothing gives these one."""
    plain = (table for table in tables if table.collection is None and table.facts.trainable)
    if names := [table.name for table in plain if not steps_in_backward(table.parameter)]:
        report.add(
            "left-to-trainer",
            MODEL,
            f"the groups leave out {listing(names)}, since a table with `sparse=True` is not dense",
            "use `tzopt.build(config, model)`, or `sparse=False`; or give it an optimizer of your "
            'own, and add `allow: "left-to-trainer"`',
        )


def refuse_data_parallel(tables: Iterable[Table]) -> None:
    if names := [table.name for table in tables if table.facts.placement == "data_parallel"]:
        raise config_error(
            "unsupported",
            f"the tables {listing(names)} are data-parallel, so TorchRec has dropped their "
            "`sparse_optimizer`",
            'give the planner `ParameterConstraints(compute_kernels=["fused"])` for each table; '
            f"or {USE_BUILD}",
        )


def create_sparse_optimizer(
    optimizer_config: Message, table: str | None = None, device: torch.device | str | None = None
) -> tuple[OptimizerClass, dict[str, Any]]:
    """A TorchRec class and its arguments, for `apply_optimizer_in_backward`.

    `table` is the name of the table that they are for, or its dotted path, which rules need.
    `device` is where it will train: by default CUDA if there is one, and else the CPU.
    """
    with checking_block(optimizer_config, "sparse_optimizer") as (block, recipe, report):
        check_tables(block, recipe.rules, report, is_in_torcheasyrec())
        if table is None and block.has("table_optimizers"):
            help = "call `create_sparse_optimizer(config.sparse_optimizer, table=name)` for each"
            message = "`table_optimizers` needs the table's name"
            report.add("missing", block.at("table_optimizers"), message, help)
        report.raise_errors()
        rule = recipe.rules[-1] if table is None else _rule_of(table, recipe)
        if device is not None or torch.cuda.is_available():
            check_kernel_on("cuda" if device is None else torch.device(device).type, rule, report)
        elif "cpu" in rule.spec.fused_on:  # with no kernel at all, sharding here fails by itself
            check_kernel_on("cpu", rule, report)
    cls, arguments = sparse_pair(rule)
    if rule.origin is Origin.RULE:  # a kernel has one rate, so rules must not share one
        arguments[KERNEL_KEY] = rule.name
    return cls, arguments


def _rule_of(table: str, recipe: Recipe) -> Rule:
    if not isinstance(table, str):
        raise TypeError(f"expected the table's name, not a {type(table).__name__}")
    *path, name = table.removesuffix(".weight").split(".")
    holders = ("embedding_bags", "embeddings")
    paths = [[*path, name], *([*path, holder, name] for holder in holders)]
    if path and path[-1] in holders:
        paths.append([*path[:-1], name])
    # One table cannot tell which rules match nothing. `create_scheduler` sees all, and does.
    lenient, dotted = replace(recipe, strict_sides=()), tuple(map(".".join, paths))
    try:
        return match(lenient, "sparse", [(name,)], Report(), paths=[dotted])[0].rule
    except ConfigError as error:  # which has those warnings too
        first = next(found for found in error.diagnostics if found.severity == "error")
        raise ConfigError(str(first), [first]) from None
