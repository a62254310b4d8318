"""The Plan for a live model: at the build, and again whenever the model has changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from tzopt.dense.kernels import facts_of
from tzopt.dense.plugin import measure_plugin_state
from tzopt.diagnostics import Report, config_error, listing
from tzopt.inventory import Inventory
from tzopt.model.param_groups import ParamGroup
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.plan import Plan
from tzopt.plan.planner import make_plan
from tzopt.resolve.caller_groups import CallerGroup, with_caller_groups
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule


class GivenGroup(NamedTuple):
    """One from `build(params=...)` or from `add_param_group`."""

    parameters: list[Tensor]
    options: ParamGroup
    is_added: bool


def given_groups(
    params: Iterable[Any], inventory: Inventory, is_added: bool = False
) -> list[GivenGroup]:
    """`params` is anything that torch's optimizers take."""
    given = list(params)
    if not given or not isinstance(given[0], dict):
        given = [{"params": given}]
    tables = {table.parameter: table for table in inventory.tables}
    groups = []
    for index, group in enumerate(given):
        options = dict(group)
        holds = "the added group holds" if is_added else f"group {index} of `params` holds"
        members = options.pop("params")
        members = [members] if isinstance(members, Tensor) else members
        parameters = [member[1] if isinstance(member, tuple) else member for member in members]
        for parameter in parameters:
            if parameter in tables and options:
                help = "that follows `sparse_optimizer`: leave it out"
                raise config_error("bad-group", f"{holds} table `{tables[parameter].name}`", help)
            if parameter not in inventory.names:
                message = f"{holds} a tensor that is not the model's"
                raise config_error(
                    "bad-group", message, "register it in the model, or leave it out"
                )
        groups.append(GivenGroup(parameters, options, is_added))
    return groups


def plan_for(recipe: Recipe, given: list[GivenGroup], inventory: Inventory, report: Report) -> Plan:
    groups, seen = [], set()
    for parameters, options, is_added in given:
        names = tuple(inventory.trainable[p][0] for p in parameters if p in inventory.trainable)
        for name in names:
            if name in seen:
                raise config_error("bad-group", f"`{name}` is in `params` twice", "keep one")
            seen.add(name)
        groups.append(CallerGroup(names, options, is_added))
    return make_plan(with_caller_groups(recipe, groups, report), model_facts(inventory), report)


def check_is_materialised(inventory: Inventory) -> None:
    on_meta = [names[0] for parameter, names in inventory.trainable.items() if parameter.is_meta]
    if on_meta := on_meta + [t.name for t in inventory.tables if t.facts.device == "meta"]:
        help = "call `tzopt.build` after the model is sharded or materialised"
        raise config_error("wrong-order", f"{listing(on_meta)} are still on the meta device", help)


def model_facts(inventory: Inventory) -> ModelFacts:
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
        [facts_of(slot.get(), (name,)) for slot, name in inventory.floating_buffers().items()],
        inventory.renormalised,
        inventory.self_updating,
        inventory.traits,
        [t.facts.parameter for t in inventory.tables if t.manager is not None and t.is_in_kernel],
    )
