"""The Plan for a live model: at the build, and again whenever the model has changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from tzopt.dense.kernels import facts_of
from tzopt.dense.plugin import measure_plugin_state
from tzopt.diagnostics import Report, config_error, listing
from tzopt.distributed.declaration import Declaration
from tzopt.distributed.ranks import from_every_rank, own_rank
from tzopt.inventory import Inventory
from tzopt.model.param_groups import ParamGroup
from tzopt.plan.facts import ModelFacts, ParameterFacts, StageFacts
from tzopt.plan.plan import Plan
from tzopt.plan.planner import make_plan, restricted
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
        parameters = [parameter for parameter in parameters if parameter not in inventory.twins]
        for parameter in parameters:
            if parameter in tables and options:
                help = "that follows `sparse_optimizer`: leave it out"
                raise config_error("bad-group", f"{holds} table `{tables[parameter].name}`", help)
            if parameter not in inventory.names:
                message = f"{holds} a tensor that is not the model's"
                help = "register it in the model, or leave it out"
                raise config_error("bad-group", message, help)
        groups.append(GivenGroup(parameters, options, is_added))
    return groups


def plan_for(
    recipe: Recipe,
    given: list[GivenGroup],
    inventory: Inventory,
    stages: Sequence[ModelFacts | None],
    report: Report,
) -> Plan:
    """`stages` has the facts of each rank of a pipeline, with None in this one's place."""
    groups, seen = [], set()
    for parameters, options, is_added in given:
        names = tuple(inventory.trainable[p][0] for p in parameters if p in inventory.trainable)
        for name in names:
            if name in seen:
                raise config_error("bad-group", f"`{name}` is in `params` twice", "keep one")
            seen.add(name)
        groups.append(CallerGroup(names, options, is_added))
    recipe, here = with_caller_groups(recipe, groups, report), model_facts(inventory)
    if not any(stages):
        return make_plan(recipe, here, report)
    # Planned as a whole, so that a rule which has its parameters on another rank draws no warning.
    has_rules = not groups or groups[0].is_added
    whole = make_plan(recipe, _joined(here, stages, has_rules), report)
    return restricted(whole, {*here.traits, *(table.parameter for table in here.tables)})


def facts_of_stages(inventory: Inventory, declaration: Declaration) -> list[ModelFacts | None]:
    """On every rank, once: a later change of one stage is not known to the others."""
    if not declaration.of_stages:
        return []
    facts = model_facts(inventory)
    shared = ModelFacts(facts.parameters, facts.tables, facts.untrainable, stages=facts.stages)
    found = [(own_rank(), shared)]
    for group in declaration.of_stages:
        found = [pair for pairs in from_every_rank(found, group) for pair in pairs]
    return [None if rank == own_rank() else facts for rank, facts in found]


def _joined(here: ModelFacts, ranks: Sequence[ModelFacts | None], has_rules: bool) -> ModelFacts:
    others = list(filter(None, ranks))
    known = {*here.traits, *(table.parameter for table in here.tables)}
    parameters = {p.names[0]: p for o in others for p in o.parameters if known.isdisjoint(p.names)}
    tables = {t.parameter: t for o in others for t in o.tables if t.parameter not in known}
    by_rank = [[s._replace(is_here=not facts) for s in (facts or here).stages] for facts in ranks]
    return replace(
        here,
        parameters=[*here.parameters, *(parameters.values() if has_rules else ())],
        tables=[*here.tables, *tables.values()],
        untrainable=[*here.untrainable, *(name for facts in others for name in facts.untrainable)],
        stages=[stage for turn in zip_longest(*by_rank) for stage in turn if stage],
    )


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
        [StageFacts(traits) for traits in inventory.traits_by_stage()],
        [t.facts.parameter for t in inventory.tables if t.manager is not None and t.is_in_kernel],
    )
