"""Parameters on one memory, as `load_state_dict(assign=True)` leaves a tie. They are one weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tzopt.model.hooks import Hook
from tzopt.torch_internals import after_backward


def find_twins(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """For each that has the memory of an earlier one, that one."""
    firsts: dict[object, Tensor] = {}
    twins: dict[Tensor, Tensor] = {}
    for p in parameters:
        if type(p) is nn.Parameter and p.requires_grad and p.layout is torch.strided:
            first = firsts.setdefault((p.data_ptr(), p.device, p.dtype, p.shape, p.stride()), p)
            if first is not p and p.data_ptr():
                twins[p] = first
    return twins


def tie_twins(model: nn.Module) -> None:
    """Make each a true tie, before a host's move, cast or sharding would part them."""
    twins = find_twins(model.parameters())
    for module in model.modules() if twins else ():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in twins:
                setattr(module, name, twins[parameter])


def share_again(twins: Mapping[Tensor, Tensor]) -> None:
    """A move or a cast gives each parameter a copy of its own."""
    for twin, first in twins.items():
        is_alike = (twin.device, twin.dtype) == (first.device, first.dtype) and not twin.is_meta
        if is_alike and twin.data_ptr() != first.data_ptr() and twin.equal(first):
            twin.data = first.data


def merge_gradients(twins: Mapping[Tensor, Tensor]) -> None:
    for twin, first in twins.items():
        if twin.grad is not None:
            first.grad = twin.grad if first.grad is None else first.grad + twin.grad
            twin.grad = None


def merge_after_each_pass(twins: Mapping[Tensor, Tensor]) -> list[RemovableHandle]:
    """So that a loop which clips or unscales sees one gradient, as with a true tie."""
    hook = Hook(lambda _: after_backward(partial(merge_gradients, twins)))
    return [twin.register_hook(hook) for twin in twins]
