"""The dicts in an optimizer's `param_groups`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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


@contextmanager
def standing_in(
    groups: Sequence[ParamGroup], state: dict[Any, Any], stand_ins: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """Inside, the groups have only these parameters, each as its stand-in, which has its state.

    The groups stay the very dicts that the user sees, so no option has to be copied to and fro.
    """
    members = [group["params"] for group in groups]
    try:
        for group, parameters in zip(groups, members, strict=True):
            group["params"] = [stand_ins[p] for p in parameters if p in stand_ins]
        move_state(state, stand_ins)
        yield
    finally:
        move_state(state, {stand_in: parameter for parameter, stand_in in stand_ins.items()})
        for group, parameters in zip(groups, members, strict=True):
            group["params"] = parameters


def move_state(state: dict[Any, Any], moves: Mapping[Tensor, Tensor]) -> None:
    for old, new in moves.items():
        if old is not new and old in state:
            state[new] = state[old]
            del state[old]
