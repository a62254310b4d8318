"""`attach` and `build`: from a config and a model to the Plan, and on to the optimizer."""

from __future__ import annotations

import gc
import logging
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tzopt.config.diagnostics import ConfigError, listing, warn
from tzopt.config.read import recheck
from tzopt.plan import planner
from tzopt.plan.facts import ParameterFacts, TableFacts
from tzopt.plan.plan import Plan
from tzopt.plan.rules import Rule, rules_of
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.runtime.dense import measure_custom_state
from tzopt.runtime.optimizer import Optimizer
from tzopt.runtime.survey import Survey, is_distributed
from tzopt.tables import discover, fused, internals
from tzopt.tables.table import Promise, Table

logger = logging.getLogger("tzopt")

_ORDER = "call `tzopt.attach(config, model, device=device)` once, then shard, then `tzopt.build`"


def attach(config: TrainConfig, model: nn.Module, device: torch.device | str) -> None:
    """Prepare a model's TorchRec tables for sharding onto `device`.

    Call it once, before the planner and `DistributedModelParallel`: sharding builds each table's
    optimizer into a kernel, where it can no longer be changed.
    """
    config, survey, device_type = recheck(config), Survey(model), torch.device(device).type
    if late := [table.name for table in survey.tables if not table.modules]:
        raise ConfigError(f"`attach` comes too late: {listing(late)} are sharded already; {_ORDER}")
    if tagged := [table.name for table in survey.tables if internals.is_tagged(table.parameter)]:
        raise ConfigError(
            f"{listing(tagged)} already have an optimizer, from `attach` or from "
            f"`apply_optimizer_in_backward`, which `attach` replaces; {_ORDER}"
        )
    # A kernel is the same for a run of any length, and `build` will give the warnings.
    rules = rules_of(config.sparse_optimizer, "sparse", updates=1, epochs=1)
    facts = [_once_sharded(table, device_type) for table in survey.tables]
    assignments = {a.name: a for a in planner.plan_tables(config, rules, facts, [], [])}
    promises: defaultdict[nn.Module, dict[str, Promise]] = defaultdict(dict)
    for table in survey.tables:
        if table.collection is not None:
            fused.tag_for_sharding(table, assignments[table.facts.parameter])
            weight = table.parameter if table.parameter.is_meta else None
            promise = Promise(device_type, table.facts.trainable, weight)
            promises[table.collection][table.name] = promise
    for collection, promised in promises.items():
        internals.leave_promises(collection, promised)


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
    if num_steps is not None and operator.index(num_steps) < 1:
        raise ConfigError(f"`num_steps` is {num_steps}: give the number of calls to `step()`")
    config = recheck(config, [] if num_steps is None else [f"num_steps={int(num_steps)}"])
    with _collector_paused():
        survey = Survey(model)
        _check_ready(config, survey)
        groups = None if params is None else _given_groups(params, survey)
        plan = _plan(config, survey, groups)
        optimizer = Optimizer(config, plan, survey)
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        logger.info("%s", plan)
    return optimizer


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A build makes many lasting objects, which would set off futile scans of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def preview(config: TrainConfig, model: nn.Module, device: str) -> Plan:
    """The Plan that `build` would make, were the model on `device` and its collections sharded."""
    return _plan(config, Survey(model), None, device)


def _plan(
    config: TrainConfig,
    survey: Survey,
    groups: list[planner.GivenGroup] | None,
    device: str | None = None,
) -> Plan:
    parameters = [survey.facts(parameter) for parameter in survey.trainable]
    tables = [table.facts for table in survey.tables]
    if device:
        parameters = [replace(facts, device=device) for facts in parameters]
        tables = [_once_sharded(table, device) for table in survey.tables]
    dtypes = {names: parameter.dtype for parameter, names in survey.trainable.items()}
    sizes: dict[tuple[Any, ...], int | None] = {}

    def measure(rule: Rule, facts: ParameterFacts) -> int | None:
        key = (rule.name, facts.shape, dtypes[facts.names])
        if key not in sizes:
            sizes[key] = measure_custom_state(config, rule, *key[1:])
        return sizes[key]

    untrainable = [name for names in survey.untrainable.values() for name in names]
    warnings: list[str] = []
    model = planner.Model(parameters, tables, untrainable, groups, measure)
    plan = planner.make_plan(config, model, warnings)
    for warning in warnings:
        warn(warning)
    return plan


def _once_sharded(table: Table, device: str) -> TableFacts:
    is_shardable = table.collection is not None and table.facts.placement == "unsharded"
    placement = "sharded" if is_shardable else table.facts.placement
    return replace(table.facts, device=device, placement=placement)


def _check_ready(config: TrainConfig, survey: Survey) -> None:
    on_meta = [names[0] for parameter, names in survey.trainable.items() if parameter.is_meta]
    if on_meta := on_meta + [t.name for t in survey.tables if t.facts.device == "meta"]:
        raise ConfigError(
            f"{listing(on_meta)} are still on the meta device: call `tzopt.build` after the model "
            "is sharded or materialised"
        )
    if missing := [t.name for t in survey.tables if not t.modules and t.promise is None]:
        raise ConfigError(f"{listing(missing)} were sharded without `attach`: {_ORDER}")
    for table in survey.tables:
        if table.promise and table.promise.device != table.facts.device:
            raise ConfigError(
                f"`attach` was promised {table.promise.device}, but table `{table.name}` is on "
                f"{table.facts.device}: give it the device that sharding gets"
            )
        if not table.modules and table.promise and table.promise.is_outdated:
            raise ConfigError(
                f"`requires_grad` of table `{table.name}` was changed after `attach`, too late for "
                "its kernel: change it before, or use a rule with `frozen: true`"
            )
        if table.modules and internals.is_tagged(table.parameter):
            _release_unsharded(table)
    for sharded in dict.fromkeys(table.collection for table in survey.tables if not table.modules):
        if names := discover.misdivided_tables(sharded):
            warn(
                f"TorchRec wrongly divides the lookups of {listing(names)} by the bag's length, "
                "since their collection has a row-wise table with MEAN pooling: shard all of its "
                "tables by row, or give the row-wise ones a collection of their own"
            )
    clipping = config.grad_clipping
    wants_local_norm = clipping.HasField("enable_global_grad_clip") and not (
        clipping.enable_global_grad_clip or clipping.clipping_type.lower() != "norm"
    )
    if wants_local_norm and any(map(is_distributed, survey.trainable)):
        warn("`enable_global_grad_clip: false` is not honoured: the norm is over all ranks")


def _release_unsharded(table: Table) -> None:
    if table.promise is None:
        raise ConfigError(
            f"table `{table.name}` would be updated twice: remove the call of "
            "`apply_optimizer_in_backward`, which `tzopt.attach` replaces"
        )
    if table.ranks:
        raise ConfigError(
            f"table `{table.name}` was attached but not sharded, so DDP would drop its gradient: "
            "add it to the sharding plan, or do not call `attach`"
        )
    internals.untag(table.parameter)


def _given_groups(params: Iterable[Any], survey: Survey) -> list[planner.GivenGroup]:
    given = list(params)
    if not given or not isinstance(given[0], dict):
        given = [{"params": given}]
    tables = {table.parameter: table for table in survey.tables}
    groups, seen = [], set()
    for index, group in enumerate(given):
        options, names = dict(group), []
        members = options.pop("params")
        for member in [members] if isinstance(members, torch.Tensor) else members:
            parameter: Any = member[1] if isinstance(member, tuple) else member
            if parameter in survey.trainable:
                if (name := survey.trainable[parameter][0]) in seen:
                    raise ConfigError(f"`{name}` is in `params` twice: keep it in one group")
                seen.add(name)
                names.append(name)
            elif parameter in tables and options:
                raise ConfigError(
                    f"group {index} of `params` holds table `{tables[parameter].name}`, which "
                    "follows `sparse_optimizer`: leave it out"
                )
            elif parameter not in tables and parameter not in survey.untrainable:
                raise ConfigError(
                    f"group {index} of `params` holds a tensor that is not the model's"
                )
        groups.append(planner.GivenGroup(tuple(names), options))
    return groups
