"""From assignments to parameter groups, and to the optimizer objects that the groups share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tzopt.plan.dense import base_of
from tzopt.plan.plan import Assignment, Group, Instance, Plan
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule


class _Kind(NamedTuple):
    """What parameters of one rule must have in common to be one group."""

    no_decay: bool
    dtype: str | None
    lr_factor: float


def group(plan: Plan, dtypes: Mapping[str, str]) -> tuple[tuple[Group, ...], tuple[Instance, ...]]:
    """Dense groups come first, and a block's before its rules': hosts log the first one's rate."""
    recipe, owned, groups = plan.recipe, plan.by_rule(), []
    shared: defaultdict[Hashable, list[Group]] = defaultdict(list)
    rules = [rule for rule in plan.rules if not rule.frozen and owned[rule.name]]
    for rule in sorted(rules, key=lambda r: (r.side != "dense", r.origin is not Origin.BLOCK)):
        if rule.side == "sparse":
            groups.append(Group(rule.name, rule, tuple(a.name for a in owned[rule.name])))
            continue
        # Format 1 has these groups, and the ranks' shares follow from them.
        kinds = _by_kind(rule, owned[rule.name], dtypes if recipe.shards_state else {})
        is_mixed = len({kind.dtype for kind in kinds}) > 1
        for kind in sorted(kinds, key=lambda kind: (-kind.lr_factor, kind.no_decay)):
            name = _name(rule, kind, is_mixed)
            groups.append(Group(name, rule, (*kinds[kind],), kind.no_decay, kind.lr_factor))
            shared[_instance_key(rule, recipe), kind.dtype].append(groups[-1])
    instances = (Instance(base_of(own[0].rule, recipe), (*own,)) for own in shared.values())
    return tuple(groups), tuple(instances)


def _by_kind(
    rule: Rule, owned: list[Assignment], dtypes: Mapping[str, str]
) -> dict[_Kind, list[str]]:
    decays, kinds = rule.may_decay, defaultdict(list)
    for assignment in owned:
        kind = _Kind(
            assignment.no_decay and decays, dtypes.get(assignment.name), assignment.lr_factor
        )
        kinds[kind].append(assignment.name)
    return kinds


def _name(rule: Rule, kind: _Kind, is_mixed: bool) -> str:
    name = rule.name
    if kind.lr_factor != 1:
        name += f" (x{kind.lr_factor:.6g})"
    if kind.no_decay:
        name += " (no decay)"
    if is_mixed:
        name += f" ({kind.dtype})"
    return str(rule.settings.get("name", name))


def _instance_key(rule: Rule, recipe: Recipe) -> Hashable:
    """Rules that are alike share one: a step is quicker so, and sharding balances better."""
    base = base_of(rule, recipe)
    keeps_to_its_base = rule.origin is Origin.CALLER if recipe.shards_state else rule.spec.is_plugin
    if keeps_to_its_base:
        return base.name
    alike = (rule if recipe.shards_state else base).settings
    if "weight_decay" in alike:
        alike["weight_decay"] = None  # each group may have its own
    return rule.optimizer, rule.optimizer_class, repr(alike)
