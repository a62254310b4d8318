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


def merge_gradients(twins: Mapping[Tensor, Tensor]) -> None:
    for twin, first in twins.items():
        if twin.grad is not None:
            first.grad = twin.grad if first.grad is None else first.grad + twin.grad
            twin.grad = None


def merge_after_each_pass(twins: Mapping[Tensor, Tensor]) -> list[RemovableHandle]:
    """So that a loop which clips or unscales sees one gradient, as with a true tie."""
    hook = Hook(lambda _: after_backward(partial(merge_gradients, twins)))
    return [twin.register_hook(hook) for twin in twins]
