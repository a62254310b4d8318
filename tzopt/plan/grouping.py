"""From assignments to parameter groups, and to the optimizer objects that the groups share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from tzopt.catalog.matrices import TensorKind
from tzopt.plan.assignment import Assignment, Group, Instance
from tzopt.plan.dense import base_of
from tzopt.plan.plan import Plan
from tzopt.resolve.rule import Origin, Rule


def grouped(plan: Plan) -> Plan:
    """Dense groups come first, and a block's before its rules': hosts log the first one's rate."""
    owned = plan.by_rule()
    rules = [rule for rule in plan.rules if not rule.frozen]
    rules.sort(key=lambda rule: (rule.side != "dense", rule.origin is not Origin.BLOCK))
    groups = [group for rule in rules for group in _groups_of(rule, owned[rule.name])]

    sharing: defaultdict[Hashable, list[Group]] = defaultdict(list)
    for group in groups:
        if group.rule.side == "dense":
            sharing[_instance_key(base_of(group.rule, plan.recipe))].append(group)
    instances = (
        Instance(base_of(members[0].rule, plan.recipe), tuple(members))
        for members in sharing.values()
    )
    return replace(plan, groups=tuple(groups), instances=tuple(instances))


def _groups_of(rule: Rule, owned: list[Assignment]) -> list[Group]:
    decays, members = rule.may_decay, defaultdict(list)
    # A program counts on its own groups, so there the matrices stay with the other tensors.
    usual = next((a.kind for a in owned if a.kind and rule.is_callers), None)
    for a in owned:
        members[a.no_decay and decays, a.lr_factor, a.kind or usual].append(a.name)
    groups = [Group(_name(rule, *key), rule, tuple(names), *key) for key, names in members.items()]
    return sorted(groups, key=lambda group: (-group.lr_factor, group.no_decay))


def _name(rule: Rule, no_decay: bool, lr_factor: float, kind: TensorKind | None) -> str:
    name = rule.name
    if kind:
        name += f" ({kind})"
    if lr_factor != 1:
        name += f" (x{lr_factor:.6g})"
    if no_decay:
        name += " (no decay)"
    return str(rule.settings.get("name", name))


def _instance_key(base: Rule) -> Hashable:
    """Built-in optimizers that are alike share an object, which makes a step quicker."""
    if base.spec.is_plugin:
        return base.name
    settings = base.settings | {"weight_decay": None}  # each group may have its own
    return base.optimizer, base.optimizer_class, repr(settings)
