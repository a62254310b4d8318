"""From the Plan's dense rules to parameter groups, and the optimizers that they share."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from tzopt.plan.catalog import Shape
from tzopt.plan.plan import Plan
from tzopt.plan.planner import plan_without_model
from tzopt.plan.rules import Rule
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.runtime import plugin_state
from tzopt.runtime.engine import Engine, class_and_kwargs
from tzopt.runtime.rates import Group, Rate


def make_engines(
    config: TrainConfig, plan: Plan, parameters: dict[str, nn.Parameter], rates: dict[str, Rate]
) -> list[Engine]:
    """Adds each dense rule that trains something to `rates`. The block's own comes first."""
    sharded = config.dense_optimizer.enable_state_sharding
    owned = plan.by_rule()
    rules = [r for r in plan.rules if r.side == "dense" and not r.frozen and owned[r.name]]
    buckets: defaultdict[Any, list[tuple[Rule, Group]]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.name != "dense"):
        rate = rates[rule.name] = Rate(rule)
        decays = bool(rule.custom_type or rule.settings["weight_decay"])
        kinds = defaultdict(list)
        for assignment in owned[rule.name]:
            parameter = parameters[assignment.name]
            # ZeRO takes one dtype at a time.
            kinds[assignment.no_decay and decays, sharded and parameter.dtype].append(parameter)
        mixed = len({dtype for _, dtype in kinds}) > 1
        for (exempt, dtype), members in sorted(kinds.items(), key=lambda kind: kind[0][0]):
            name = rule.name + " (no decay)" * exempt + f" ({dtype})" * mixed
            group = rate.new_group(rule.settings.get("name", name), members)
            if exempt:
                group["weight_decay"] = 0.0
            buckets[_engine_key(rule, sharded), dtype].append((rule, group))
    return [_engine(config, groups, sharded) for groups in buckets.values()]


def _engine(config: TrainConfig, groups: list[tuple[Rule, Group]], sharded: bool) -> Engine:
    base = _base_rule(config, groups[0][0])
    for rule, group in groups:
        for key, value in _differences(rule, base).items():
            group.setdefault(key, value)
    return Engine(base, [group for _, group in groups], sharded)


def _is_given_group(rule: Rule) -> bool:
    return rule.name != "dense" and not rule.names and rule.pattern is None


def _engine_key(rule: Rule, sharded: bool) -> Any:
    """A rule has an optimizer to itself, but sharding balances best over many parameters."""
    if _is_given_group(rule):
        return "params"
    if not sharded:
        return rule.name
    alike = {key: key == "weight_decay" or value for key, value in rule.settings.items()}
    return rule.optimizer, rule.custom_type, repr(alike)


def _base_rule(config: TrainConfig, rule: Rule) -> Rule:
    return plan_without_model(config).rules[-1] if _is_given_group(rule) else rule


def _differences(rule: Rule, base: Rule) -> dict[str, Any]:
    shared = base.settings
    own = {k: v for k, v in rule.settings.items() if k not in shared or shared[k] != v}
    # With a relative step, Adafactor never reads the rate, so the scale must reach it apart.
    return own | {"lr_scale": rule.lr_scale} if _is_relative(rule) else own


def _is_relative(rule: Rule) -> bool:
    return rule.optimizer == "adafactor" and rule.settings["relative_step"]


def measure_custom_state(
    config: TrainConfig, rule: Rule, shape: Shape, dtype: torch.dtype
) -> int | None:
    base = _base_rule(config, rule)
    (cls, kwargs), options = class_and_kwargs(base), _differences(rule, base)
    return plugin_state.measure(lambda p: cls([{**options, "params": [p]}], **kwargs), shape, dtype)
