"""Many tensors at a time, so that the calls of a step do not follow their number."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tzopt.model.tensors import blank_like, local

_Tensor = TypeVar("_Tensor", bound=Tensor)

# On a CPU, a batch stays in the cache. Elsewhere the limit only bounds the scratch memory.
_CPU_BATCH, _ACCELERATOR_BATCH = 2**18, 2**25


def batch_size(tensor: Tensor) -> int:
    """How many values to work on at once, on this tensor's device."""
    return _CPU_BATCH if tensor.is_cpu else _ACCELERATOR_BATCH


def block_size(tensor: Tensor) -> int:
    """The same within one tensor, where each thread of a CPU has its own share and cache."""
    return batch_size(tensor) * (torch.get_num_threads() if tensor.is_cpu else 1)


def rows_in_a_block(tensor: Tensor) -> int:
    """How much of its first axis to work on at once."""
    return max(1, block_size(tensor) // max(1, math.prod(tensor.shape[1:])))


def blocks(tensors: list[Tensor]) -> list[Sequence[Tensor]]:
    """Tensors of one shape, cut alike along their first axis. Each item has a block of each."""
    if not tensors[0].ndim or len(tensors[0]) <= (rows := rows_in_a_block(tensors[0])):
        return [tensors]
    return list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))


def batches(tensors: Iterable[_Tensor], most: float | None = None) -> Iterator[list[_Tensor]]:
    """Each has one device and dtype, and at most so many values, unless it is a single tensor."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    if most == math.inf:
        yield from alike.values()
        return
    for members in alike.values():
        limit, batch, size = most or batch_size(members[0]), list[_Tensor](), 0
        for tensor in members:
            if batch and size + tensor.numel() > limit:
                yield batch
                batch, size = [], 0
            batch.append(tensor)
            size += tensor.numel()
        yield batch


def upload(values: list[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor(values, device=device)` would wait for all that the device has to do."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local(tensor) for tensor in tensors]


def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    if targets := shards(targets):
        torch._foreach_copy_(targets, shards(sources))


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def wide_copies(tensors: Sequence[Tensor], like: Sequence[Tensor] | None = None) -> list[Tensor]:
    """In fp32 at least, and laid out as `like`."""
    copies = [blank_like(tensor, wide_dtype(tensor)) for tensor in like or tensors]
    copy_all(copies, tensors)
    return copies


def widened(batch: list[Tensor]) -> list[Tensor]:
    """To read from. An operation on lists of two dtypes would take them one by one."""
    return batch if batch[0].dtype == wide_dtype(batch[0]) else wide_copies(batch)


class Flat:
    """Copies of this rank's shards of some tensors, end to end in one buffer."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        originals = shards(tensors)
        sizes = [tensor.numel() for tensor in originals]
        self.values = originals[0].new_empty(sum(sizes), dtype=dtype)
        self.views = list(map(_laid_out_as, self.values.split(sizes), originals))
        copy_all(self.views, originals)


def _laid_out_as(piece: Tensor, like: Tensor) -> Tensor:
    if like.is_contiguous():
        return piece.view(like.shape)
    return piece.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
