"""The weights that are worked on at one time, so that their fp32 copies stay small."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import batches, block_size
from tzopt.model.tensors import is_dtensor, is_packed, local
from tzopt.snapshot import Entry
from tzopt.torch_internals import dtensor_offset


class Batch(NamedTuple):
    """Some whole parameters, or one block of a large one."""

    parameters: list[Tensor]
    block: slice | None = None
    first_place: int = 0
    """Where the block starts in the whole tensor, of which this rank may have a shard."""

    def part(self, tensor: Tensor) -> Tensor:
        """Of a parameter, or of anything that is laid out as it is."""
        return tensor if self.block is None else local(tensor).detach().view(-1)[self.block]

    @contextmanager
    def cutting(self, state: dict[Any, Entry]) -> Iterator[None]:
        """Inside, `state` has this block's part. Only the last block advances the real count."""
        if self.block is None:
            yield
            return
        (parameter,) = self.parameters
        whole, is_last = state[parameter], self.block.stop >= local(parameter).numel()
        state[parameter] = {
            key: self.part(value) if value.dim() else value if is_last else value.clone()
            for key, value in whole.items()
        }
        try:
            yield
        finally:
            state[parameter] = whole


def in_batches(
    parameters: Iterable[Tensor], gradients: Mapping[Tensor, Tensor], may_cut: bool
) -> Iterator[Batch]:
    """`may_cut` says that the optimizer treats each value by itself."""
    for batch in batches(parameters):
        first = batch[0]
        length, size = local(first).numel(), block_size(first)
        if may_cut and length > size and _is_flat(first) and _is_flat(gradients.get(first, first)):
            shard_start = first_place(first) or 0
            for start in range(0, length, size):
                yield Batch(batch, slice(start, start + size), shard_start + start)
        else:
            yield Batch(batch)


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
