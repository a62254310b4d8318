"""`split_over`: what a program says of ranks that hold other values, where no tensor shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from tzopt.diagnostics import config_error
from tzopt.model.wrappers import is_a

Groups = tuple["dist.ProcessGroup", ...]


class Declaration(NamedTuple):
    is_given: bool = False
    of_stages: Groups = ()
    """Over these, the other ranks have other layers."""
    of_modules: tuple[tuple[nn.Module, Groups], ...] = ()
    """Over these, each rank has other values of that module's parameters."""


def declaration_of(split_over: Any, model: nn.Module, whole: Sequence[nn.Module]) -> Declaration:
    """`whole` are the modules that stand for all of this rank's model."""
    if split_over is None:
        return Declaration()
    if not isinstance(split_over, Mapping):
        return Declaration(True, _groups(split_over))
    inside, of_modules = set(model.modules()), []
    of_stages: dict[dist.ProcessGroup, None] = {}
    for module, ranks in split_over.items():
        if module in whole:
            of_stages |= dict.fromkeys(_groups(ranks))
        elif isinstance(module, nn.Module) and module in inside:
            of_modules.append((module, _groups(ranks)))
        else:
            message = f"`split_over` has a {type(module).__name__} that is no module of the model"
            raise config_error("bad-value", message, "give such as `{model.experts: group}`")
    return Declaration(True, tuple(of_stages), tuple(of_modules))


def _groups(given: Any) -> Groups:
    if isinstance(given, list | tuple):
        return tuple(group for item in given for group in _groups(item))
    if is_a(given, "DeviceMesh") and given.ndim == 1:
        given = given.get_group()
    if not isinstance(given, dist.ProcessGroup):
        help = "give a process group that has this rank, a one-dimensional `DeviceMesh`, or `()`"
        raise config_error("bad-value", f"`split_over` cannot take {given!r:.80}", help)
    return (given,) if given.size() > 1 else ()
