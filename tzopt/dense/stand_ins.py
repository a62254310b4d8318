"""Showing a torch optimizer other tensors than the model's: fp32 copies, or one rank's share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from tzopt.model.param_groups import ParamGroup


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
