"""The dicts in an optimizer's `param_groups`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

ParamGroup = dict[str, Any]

NOT_OPTIONS = ("params", "param_names", "name", "manifest", "window")
KERNEL_OPTIONS = ("fused", "foreach", "capturable", "differentiable")
"""These choose how an update is computed, and do not change its result."""


def options_of(group: ParamGroup) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_OPTIONS}


def set_option(group: ParamGroup, key: str, value: Any) -> bool:
    """Returns whether that was a change."""
    held = group.get(key)
    if key == "lr" and isinstance(held, Tensor) and held.dim() == 0:
        # It stays the same tensor, which compiled code reads. Off the CPU, a look would wait.
        is_change = held.is_cpu and bool(held != value)
        held.fill_(float(value))
        return is_change
    group[key] = value
    return held is not value and (isinstance(value, Tensor) or bool(held != value))
