"""The options of parameter groups in a checkpoint: the config's win, and a scheduler's are kept."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from tzopt.groups import LiveGroup
from tzopt.model.param_groups import KERNEL_OPTIONS, set_option
from tzopt.snapshot import SavedGroup, plain

_RATES = ("lr", "initial_lr")
_CAUSES_OF_THE_RATE = ("lr", "lr_scale", "layer_factor")


def settings_of(group: LiveGroup) -> dict[str, Any]:
    """What the config says of it, as plain values."""
    rule, settings, options = group.planned.rule, group.planned.settings, group.configured or {}
    if rule.side == "dense":
        arguments = rule.dense_spec.arguments(rule.lr, settings)
        settings = {key: value for key, value in arguments.items() if key in options}
    found = options | settings | {"lr": rule.lr, "lr_scale": rule.lr_scale}
    found["schedule"] = str(rule.schedule or "none")
    found |= {f"vary {setting}": str(schedule) for setting, schedule in rule.varying}
    where_used = {
        "layer_factor": group.planned.lr_factor != 1 and group.planned.lr_factor,
        "eps_style": rule.settings.get("eps_style"),
        "frozen_updates": rule.frozen_updates,
        "frozen_epochs": rule.frozen_epochs,
        "clamp": rule.clamp,
    }
    found |= {key: value for key, value in where_used.items() if value}
    return {key: plain(value) for key, value in found.items() if key not in KERNEL_OPTIONS}


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key) and key not in KERNEL_OPTIONS:
            limit = ", only for state that starts afresh" * (key == "initial_accumulator_value")
            yield f"{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}{limit}"


def restore_options(group: LiveGroup, saved: SavedGroup, restarts_schedules: bool) -> None:
    """Take what a scheduler or a plugin wrote, where the config is as it was."""
    old, new, configured = saved.values["settings"], settings_of(group), group.configured or {}
    for key, value in saved.options.items():
        if key in KERNEL_OPTIONS:
            continue
        if key in _RATES and restarts_schedules:
            if key == "lr" and group.options[key] == value:  # it is still yesterday's last
                set_option(group.options, key, copy.deepcopy(configured[key]))
            continue
        causes = _CAUSES_OF_THE_RATE if key in _RATES else (key,)
        is_unedited = all(old.get(cause) == new.get(cause) for cause in causes)
        if is_unedited and key not in saved.values["scheduled"]:
            set_option(group.options, key, copy.deepcopy(value))
        elif key in configured:
            set_option(group.options, key, copy.deepcopy(configured[key]))
