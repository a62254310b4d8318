"""`attach` and `build`: from a config and a model to the Plan, and on to the optimizer."""

from __future__ import annotations

import logging
import math
import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tzopt.catalog.choices import ClippingType
from tzopt.diagnostics import Report, config_error
from tzopt.distributed.declaration import Declaration, declaration_of
from tzopt.distributed.ranks import is_first_rank
from tzopt.host_versions import refuse_old_accelerate
from tzopt.inventory import Inventory
from tzopt.model.stages import Model, as_one_model
from tzopt.model.wrappers import stages_of, unwrappings
from tzopt.optimizer import Optimizer
from tzopt.plan.plan import Plan
from tzopt.plan.planner import make_plan
from tzopt.plan.tables import plan_tables
from tzopt.planning import GivenGroup, check_is_materialised, given_groups, model_facts
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve.check_schedules import check_length_is_known
from tzopt.resolve.messages import checking
from tzopt.resolve.read import load
from tzopt.resolve.recipe import Clipping, Recipe
from tzopt.step.run import Run
from tzopt.step.runner import StepRunner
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
        tables, device = Inventory(as_one_model(model)).tables, torch.device(device).type
        check_attachable(tables)
        report = Report()  # only its errors count, since `build` will give the warnings
        assignments = plan_tables(recipe, [once_sharded(t, device) for t in tables], report)
        report.raise_errors()
    attach_tables(tables, assignments, recipe, device)
    return planner_constraints(tables, assignments)


def build(
    config: TrainConfig,
    model: Model,
    num_steps: float | None = None,
    params: Iterable[Any] | None = None,
    *,
    split_over: Any = None,
) -> Optimizer:
    """The one optimizer for everything in `model`. Call it after any sharding or wrapping.

    `num_steps`, the number of calls to `step()`, replaces the config's, unless it is -1 or
    infinite, which is how hosts say that they do not know. `params` are the model's own parameter
    groups, in place of rules.

    `split_over` is the process group of a pipeline, whose stages on this rank `model` may list; or
    a dict from modules, such as experts, to the group over which each rank has others; or `()` if
    this rank's model is whole.

    >>> import tzopt
    >>> config = tzopt.loads("dense_optimizer { adamw_optimizer { lr: 0.001 } }")
    >>> tzopt.build(config, nn.Linear(4, 2)).learning_rates()
    {'dense': 0.001}
    """
    refuse_old_accelerate()
    if num_steps in (-1, math.inf):
        num_steps = None
    if num_steps is not None and operator.index(num_steps) < 1:  # type: ignore[arg-type]
        help = "give the number of calls to `step()`"
        raise config_error("out-of-range", f"`num_steps` is {num_steps}", help)
    with checking(config, num_steps=num_steps and int(num_steps)) as (recipe, report):
        inventory = Inventory(model := as_one_model(model))
        whole = [inner for stage in stages_of(model) for inner in unwrappings(stage)]
        declaration = declaration_of(split_over, model, whole)
        groups = [] if params is None else given_groups(params, inventory)
        optimizer = build_recipe(recipe, inventory, groups, declaration, report)
    if is_first_rank():
        logger.info("%s", optimizer.plan)
    return optimizer


def recipe_of(config: TrainConfig | str | os.PathLike[str]) -> tuple[TrainConfig, Recipe]:
    """For a host, which needs some settings before there is a model to build for."""
    config = load(config) if isinstance(config, str | os.PathLike) else config
    with checking(config) as (recipe, _):
        return config, recipe


def build_for_host(
    config: TrainConfig, model: nn.Module, updates: int, epochs: int, max_norm: float | None
) -> Optimizer:
    """For one that accumulates by itself, and knows the length of the run. 0 epochs is unknown.

    `max_norm` is its own limit for all gradients, which counts if the config has no clipping.
    """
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
        if max_norm and not recipe.written.has("grad_clipping"):
            has_tables = bool(recipe.rules_of("sparse"))
            recipe = replace(recipe, clipping=Clipping(ClippingType.NORM, max_norm, 2, has_tables))
        return build_recipe(recipe, Inventory(model), [], Declaration(is_given=True), report)


def build_recipe(
    recipe: Recipe,
    inventory: Inventory,
    groups: list[GivenGroup],
    declaration: Declaration,
    report: Report,
) -> Optimizer:
    check_is_materialised(inventory)
    for schedule in recipe.schedules:
        is_argument = schedule.length_field == "num_steps"
        remedy = "set it in the file or in the call" if is_argument else "set it"
        check_length_is_known(schedule, remedy, report)
    check_attached(inventory.tables, report)
    return Optimizer(StepRunner(Run(recipe, inventory, groups, declaration, report), report))


def preview(recipe: Recipe, model: nn.Module, device: str) -> Plan:
    """The Plan that `build` would make, were the model on `device` and its collections sharded."""
    inventory, report = Inventory(model), Report()
    facts = model_facts(inventory)
    parameters = [p._replace(device=device, lacks_kernels=()) for p in facts.parameters]
    tables = [once_sharded(table, device) for table in inventory.tables]
    plan = make_plan(recipe, replace(facts, parameters=parameters, tables=tables), report)
    report.conclude()
    return plan
