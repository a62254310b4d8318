"""This process among all those of the job."""

from __future__ import annotations

import atexit
import time
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if has_ranks() else 0


def rank_count() -> int:
    return dist.get_world_size() if has_ranks() else 1


def is_first_rank() -> bool:
    return own_rank() == 0


def from_every_rank(value: T, ranks: dist.ProcessGroup | None = None) -> list[T]:
    if not has_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(ranks)
    dist.all_gather_object(values, value, ranks)
    let_gloo_finish_at_exit(ranks)
    return values


def let_gloo_finish_at_exit(ranks: dist.ProcessGroup | None = None) -> None:
    """Call after a collective that may be a process's last.

    gloo's threads free its tensors a little later, and abort the process if Python is shutting
    down by then. Nothing waits for them, not even a barrier.
    """
    if "gloo" in dist.get_backend_config(ranks):
        _pause_at_exit()


@cache
def _pause_at_exit() -> None:
    atexit.register(time.sleep, 0.1)
