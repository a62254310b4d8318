"""Keeping the config's settings through `load_state_dict`, which brings back the saved ones."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from tzopt.diagnostics import Report, listing
from tzopt.model.param_groups import KERNEL_OPTIONS, ParamGroup
from tzopt.plugins.schedules import BaseLR
from tzopt.resolve.rule import Rule
from tzopt.step.schedules import option_for
from tzopt.tables.fused_optimizers import nested

_FOR_THE_SCHEDULER = ("initial_lr", "lr_scale", "lr_factor", "rule", "no_decay", "own_settings")
_HOOK = "_tzopt_after_load"


def defaults_of(optimizer: Optimizer, group: ParamGroup) -> Mapping[str, Any]:
    """The arguments of the innermost optimizer that has this group. No load changes them."""
    holders = (o for o in nested(optimizer) if any(own is group for own in o.param_groups))
    return getattr([*holders][-1], "defaults", {})


def _given_by(rule: Rule) -> dict[str, Any]:
    """The options of a group, but for its rate. A fused table's are in its kernel."""
    arguments = rule.dense_spec.arguments(rule.lr, rule.settings) if rule.side == "dense" else {}
    return {key: arguments[key] for key in arguments if key not in ("lr", *KERNEL_OPTIONS)}


def check_loaded_groups(optimizer: Optimizer, rules: Mapping[int, Rule], report: Report) -> None:
    """A load before the scheduler has left no trace of the groups as the trainer made them."""
    groups = optimizer.param_groups
    for rule in {rule.name: rule for rule in rules.values()}.values():
        loaded = [groups[i] for i in rules if rules[i] is rule and "initial_lr" in groups[i]]
        if rule.frozen or not loaded:
            continue
        wanted = {} if rule.spec.is_plugin else _given_by(rule)
        for name, _ in rule.varying:
            wanted.pop(option_for(name, loaded[0]), None)
        defaults = defaults_of(optimizer, loaded[0])
        stale = [
            key
            for key, value in wanted.items()
            if not any(_has(group, key, value, defaults.get(key)) for group in loaded)
        ]
        if not rule.settings.get("relative_step") and not any(
            _has_rate(group, rule, defaults) for group in loaded
        ):
            stale.insert(0, "lr")
        if stale:
            report.add(
                "overruled",
                rule.written.optimizer.span,
                f"the groups of `{rule.name}` have {listing(stale)} of an earlier run, and not "
                "the config's",
                "call `create_scheduler` before `optimizer.load_state_dict`",
            )


def _has(group: ParamGroup, key: str, *values: Any) -> bool:
    if key not in group or (key == "weight_decay" and group.get("no_decay")):
        return key not in group or not values[0]
    return (tuple(group[key]) if isinstance(group[key], list) else group[key]) in values


def _has_rate(group: ParamGroup, rule: Rule, defaults: Mapping[str, Any]) -> bool:
    rates = rule.lr * group.get("lr_factor", rule.lr_scale), defaults.get("lr") or math.nan
    return any(math.isclose(group["initial_lr"], rate, rel_tol=1e-6) for rate in rates)


class _Options:
    """Those that the config decides, as each group has them before any load."""

    def __init__(self, optimizer: Optimizer, rules: Mapping[int, Rule]) -> None:
        groups = optimizer.param_groups
        self._by_group: dict[int, tuple[ParamGroup, list[str]]] = {}
        for index, rule in rules.items():
            keys = (*_given_by(rule), *_FOR_THE_SCHEDULER)
            options = {key: groups[index][key] for key in keys if key in groups[index]}
            self._by_group[index] = options, _moments(rule)

    def __call__(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        for index, (options, moments) in self._by_group.items():
            groups[index].update(options)
            for parameter in groups[index]["params"] if moments else ():
                if state := optimizer.state.get(parameter):
                    for name in (name for name in moments if name not in state):
                        state[name] = torch.zeros_like(parameter)


def _moments(rule: Rule) -> list[str]:
    """Those that an edit, such as to `amsgrad: true`, can add. The class would fail for them."""
    if rule.side != "dense":
        return []
    spec, settings = rule.dense_spec, rule.settings
    switched = [name for name, switch in spec.optional_moments.items() if settings.get(switch)]
    has_momentum = rule.optimizer == "adafactor" and settings.get("beta1") is not None
    return switched + ["exp_avg"] * has_momentum


def keep_config(scheduler: BaseLR, rules: Mapping[int, Rule]) -> None:
    """From now on, the optimizer and the scheduler may be loaded in either order."""
    optimizer = scheduler.optimizer
    scheduler._restore_options = _Options(optimizer, rules)  # noqa: SLF001
    if earlier := vars(optimizer).pop(_HOOK, None):  # that of an earlier scheduler
        earlier.remove()
    # TorchRec's optimizers take no hooks. They load no options either, unless they are told to.
    with contextlib.suppress(AttributeError):
        hook = optimizer.register_load_state_dict_post_hook(partial(_after_load, scheduler))
        vars(optimizer)[_HOOK] = hook


def _after_load(scheduler: BaseLR, optimizer: Optimizer) -> None:
    if len(optimizer.param_groups) != len(scheduler.base_lrs):  # its next step says so
        return
    saved = [group.get("initial_lr") for group in optimizer.param_groups]
    scheduler._restore_options(optimizer)  # noqa: SLF001
    if scheduler.last_epoch or saved != scheduler.base_lrs:
        scheduler.set_step(scheduler.last_epoch)
