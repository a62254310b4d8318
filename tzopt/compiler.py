"""`attach` and `build`: from a config and a model to the Plan, and on to the optimizer."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tzopt.diagnostics import Report, listing, mistake
from tzopt.model.shards import is_first_rank
from tzopt.optimizer import Optimizer
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.plan import Plan
from tzopt.plan.planner import make_plan
from tzopt.plan.tables import plan_tables
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve.caller_groups import CallerGroup, with_caller_groups
from tzopt.resolve.check_schedules import check_length_is_known
from tzopt.resolve.messages import checking
from tzopt.resolve.read import load
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.runtime.dense import measure_plugin_state
from tzopt.runtime.inventory import Inventory, facts_of
from tzopt.runtime.parts import Parts
from tzopt.tables.attach import (
    attach_tables,
    check_attachable,
    check_attached,
    once_sharded,
    planner_constraints,
)

logger = logging.getLogger("tzopt")


def attach(config: TrainConfig, model: nn.Module, device: torch.device | str) -> dict[str, Any]:
    """Prepare a model's TorchRec tables for sharding onto `device`.

    Call it once, before the planner and `DistributedModelParallel`: sharding builds each table's
    optimizer into a kernel, where it can no longer be changed. It returns the `constraints` that
    the planner needs for this config, by table name.
    """
    with checking(config) as (recipe, _):
        tables, device = Inventory(model).tables, torch.device(device).type
        check_attachable(tables)
        report = Report()  # only its errors count, since `build` will give the warnings
        assignments = plan_tables(recipe, [once_sharded(t, device) for t in tables], report)
        report.raise_errors()
    attach_tables(tables, assignments, recipe, device)
    return planner_constraints(tables, assignments)


def build(
    config: TrainConfig,
    model: nn.Module,
    num_steps: int | None = None,
    params: Iterable[Any] | None = None,
) -> Optimizer:
    """The one optimizer for everything in `model`. Call it after any sharding or wrapping.

    `num_steps`, the number of calls to `step()`, replaces the config's. `params` are the model's
    own parameter groups, in place of rules.

    >>> import tzopt
    >>> config = tzopt.loads("dense_optimizer { adamw_optimizer { lr: 0.001 } }")
    >>> tzopt.build(config, nn.Linear(4, 2)).learning_rates()
    {'dense': 0.001}
    """
    if num_steps is not None and (num_steps := operator.index(num_steps)) < 1:
        help = "give the number of calls to `step()`"
        raise mistake("out-of-range", f"`num_steps` is {num_steps}", help)
    with checking(config, num_steps=num_steps) as (recipe, report):
        inventory = Inventory(model)
        groups = []
        if params is not None:
            groups = [CallerGroup(*group) for group in inventory.name_groups(params)]
            recipe = with_caller_groups(recipe, groups, report)
        optimizer = build_recipe(recipe, inventory, report)
        _keep_tensor_rates(optimizer, groups)
    if is_first_rank():
        logger.info("%s", optimizer.plan)
    return optimizer


def recipe_of(config: TrainConfig | str | os.PathLike[str]) -> tuple[TrainConfig, Recipe]:
    """For a host, which needs some settings before there is a model to build for."""
    config = load(config) if isinstance(config, str | os.PathLike) else config
    with checking(config) as (recipe, _):
        return config, recipe


def build_for_host(config: TrainConfig, model: nn.Module, updates: int, epochs: int) -> Optimizer:
    """For one that accumulates by itself, and knows the length of the run. 0 epochs is unknown."""
    with checking(config) as (as_written, report):
        lengths = {
            "num_steps": (as_written.updates, updates),
            "num_epochs": (as_written.epochs, epochs),
        }
        for field, (ours, theirs) in lengths.items():
            if ours and theirs and ours != theirs:
                unit = "updates" if field == "num_steps" else "epochs"
                message = f"`{field}` gives {ours} {unit}, but the host's {theirs} are what counts"
                report.add("run-length", as_written.at(field), message, "remove it")
    run: dict[str, Any] = {"num_steps": updates, "num_epochs": epochs or None}
    run |= {"gradient_accumulation_steps": 1, "partial_window": "CARRY"}
    with checking(config, None, **run) as (recipe, report):
        return build_recipe(recipe, Inventory(model), report)


def build_recipe(recipe: Recipe, inventory: Inventory, report: Report) -> Optimizer:
    on_meta = [names[0] for parameter, names in inventory.trainable.items() if parameter.is_meta]
    if on_meta := on_meta + [t.name for t in inventory.tables if t.facts.device == "meta"]:
        help = "call `tzopt.build` after the model is sharded or materialised"
        raise mistake("wrong-order", f"{listing(on_meta)} are still on the meta device", help)
    for schedule in recipe.schedules:
        remedy = "set it" if schedule.by_epoch else "set it in the file or in the call"
        check_length_is_known(schedule, remedy, report)
    check_attached(inventory.tables, report)
    return Optimizer(Parts(make_plan(recipe, _facts(inventory), report), inventory, report))


def preview(recipe: Recipe, model: nn.Module, device: str) -> Plan:
    """The Plan that `build` would make, were the model on `device` and its collections sharded."""
    inventory, report = Inventory(model), Report()
    facts = _facts(inventory)
    parameters = [replace(p, device=device, lacks_kernels=()) for p in facts.parameters]
    tables = [once_sharded(table, device) for table in inventory.tables]
    plan = make_plan(recipe, replace(facts, parameters=parameters, tables=tables), report)
    report.conclude()
    return plan


def _keep_tensor_rates(optimizer: Optimizer, given: list[CallerGroup]) -> None:
    """A caller's rate that is a tensor stays one: compiled code reads it without recompiling."""
    rates = {name: group.options.get("lr") for group in given for name in group.parameters}
    for planned, group in zip(optimizer.plan.groups, optimizer.param_groups, strict=True):
        if isinstance(rate := rates.get(planned.parameters[0]), torch.Tensor):
            group["lr"] = torch.full_like(rate, float(group["lr"]))


def _facts(inventory: Inventory) -> ModelFacts:
    sizes: dict[tuple[object, ...], int | None] = {}

    def measure(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
        if (key := (rule.name, parameter.shape, parameter.dtype)) not in sizes:
            sizes[key] = measure_plugin_state(base, rule, parameter)
        return sizes[key]

    return ModelFacts(
        [inventory.facts(parameter) for parameter in inventory.trainable],
        [table.facts for table in inventory.tables],
        [name for names in inventory.untrainable.values() for name in names],
        measure,
        [facts_of(slot.get(), (name,)) for name, slot in inventory.floating_buffers().items()],
        inventory.renormalised,
        inventory.self_updating,
        inventory.traits,
        [t.facts.parameter for t in inventory.tables if t.manager is not None and t.is_in_kernel],
    )
