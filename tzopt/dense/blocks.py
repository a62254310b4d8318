"""A large weight on a CPU, cut into blocks whose fp32 copies stay in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.dense.gradients import Pending
from tzopt.dense.instance import DenseInstance
from tzopt.model.batches import block_size
from tzopt.model.tensors import is_dtensor, is_packed, local
from tzopt.snapshot import Entry
from tzopt.torch_internals import dtensor_offset


class Block(NamedTuple):
    weight: Tensor
    gradient: Tensor
    """In fp32, and corrected."""
    entry: Entry
    """Its part of the state. Only the last block has the real step count, and the others copies."""
    place: int
    """Where it starts in the whole tensor, of which this rank may have a shard."""


def is_worth_cutting(instance: DenseInstance, batch: list[Tensor], pending: Pending) -> bool:
    if len(batch) != 1 or batch[0] not in pending.gradients or not instance.is_elementwise:
        return False
    is_large = batch[0].is_cpu and local(batch[0]).numel() > block_size(batch[0])
    return is_large and _is_flat(batch[0]) and _is_flat(pending.gradients[batch[0]])


def blocks_of(parameter: Tensor, entry: Entry, pending: Pending) -> Iterator[Block]:
    weights, start = cut(parameter), first_place(parameter) or 0
    state = {
        key: cut(value) if value.dim() else [*(value.clone() for _ in weights[1:]), value]
        for key, value in entry.items()
    }
    wide = torch.empty_like(weights[0], dtype=torch.float32)
    gradients = cut(pending.gradients[parameter])
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        wide.resize_(weight.numel()).copy_(gradient)
        if pending.correction:
            pending.correction.apply({parameter: wide})
        its_entry = {key: parts[index] for key, parts in state.items()}
        yield Block(weight, wide, its_entry, start + index * weights[0].numel())


def cut(tensor: Tensor) -> Sequence[Tensor]:
    blocks: Sequence[Tensor] = local(tensor).detach().view(-1).split(block_size(tensor))
    return blocks


def _is_flat(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not is_packed(local(tensor))
    return is_plain and first_place(tensor) is not None


def first_place(tensor: Tensor) -> int | None:
    """Where this rank's values start in the whole tensor, if they follow each other there."""
    shard = local(tensor)
    if not shard.is_contiguous() or shard.shape[1:] != tensor.shape[1:]:
        return None
    if not (is_dtensor(tensor) and tensor.dim()):
        return 0
    return dtensor_offset(tensor)[0] * math.prod(tensor.shape[1:])
