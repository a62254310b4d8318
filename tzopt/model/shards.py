"""Ranks, and tensors that FSDP2 or tensor parallelism has split over them."""

from __future__ import annotations

import atexit
import time
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Spread = tuple[dist.ProcessGroup, ...]
"""The groups of ranks over which a tensor is split; none where each rank has all of it."""


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def pause_at_exit() -> None:
    """Let gloo's threads free the last collective's tensors before Python shuts down.

    Later, they would abort the process. Nothing waits for them, not even a barrier.
    """
    atexit.register(time.sleep, 0.1)


def own_rank() -> int:
    return dist.get_rank() if has_ranks() else 0


def rank_count() -> int:
    return dist.get_world_size() if has_ranks() else 1


def is_first_rank() -> bool:
    return own_rank() == 0


def is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    # Not isinstance: DTensor is slow to import, and missing from builds without distributed.
    return hasattr(tensor, "placements")


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def sharded_as(shard: Tensor, like: Tensor) -> Tensor:
    """The reverse of `local`."""
    if not is_dtensor(like):
        return shard
    from torch.distributed.tensor import DTensor

    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(shard, like.device_mesh, like.placements, **layout)


def shard_coordinates(tensor: Tensor) -> tuple[int, ...]:
    """Which shard this rank has. They are equal on ranks that have the same one."""
    return tuple(ranks.rank() for ranks in spread_of(tensor))


def spread_of(tensor: Tensor) -> Spread:
    if not is_dtensor(tensor):
        return ()
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    return tuple(mesh.get_group(dim) for dim, how in placements if not how.is_replicate())


def fits(saved: object, live: object) -> bool:
    """Whether `saved` is all of `live`, or the same shard of it."""
    if not (isinstance(saved, Tensor) and isinstance(live, Tensor) and saved.shape == live.shape):
        return False
    return not is_dtensor(saved) or (is_dtensor(live) and local(saved).shape == local(live).shape)


def laid_out(source: Tensor, like: Tensor) -> Tensor:
    """A whole tensor, cut as `like` is."""
    if is_dtensor(source) or not is_dtensor(like):
        return source
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(source, like.device_mesh, like.placements, src_data_rank=None)
