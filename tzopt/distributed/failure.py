"""Failing on every rank or on none, so that no rank is left waiting for another."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch.distributed.checkpoint import CheckpointException

from tzopt.distributed.ranks import from_every_rank
from tzopt.snapshot import CheckpointError

NOTHING_LOADED = "nothing was loaded"
PARTLY_LOADED = "the load broke off, and may have changed some weights and state"


@contextmanager
def fail_on_all_ranks(failure: str, is_collective: bool = True) -> Iterator[None]:
    """If the block fails on any rank, all raise the same `CheckpointError`.

    `failure` says what has failed, before a cause that is not one of our own errors.
    """
    error: BaseException | None = None
    message = None
    try:
        with _without_torchs_warnings() if is_collective else nullcontext():
            yield
    except (Exception, CheckpointException) as raised:
        error = raised
        if isinstance(raised, CheckpointException):
            error = raised.failures[min(raised.failures)][0]
        if not isinstance(error, Exception):  # Ctrl-C, which torch had wrapped
            raise error from None
        is_ours = isinstance(error, CheckpointError)
        message = str(error) if is_ours else f"{failure}: {type(error).__name__}: {error}"
    try:
        messages = from_every_rank(message) if is_collective else [message]
    except RuntimeError as lost:
        raise CheckpointError(f"{failure}: another rank has died or hangs: {lost}") from lost
    if isinstance(error, Warning):  # the caller has asked for warnings to be errors
        raise error
    for rank, first in enumerate(messages):
        if first is not None:
            place = "" if all(messages) else f"on rank {rank}: "
            raise CheckpointError(place + first) from error


@contextmanager
def _without_torchs_warnings() -> Iterator[None]:
    """It warns that one process is one process, and of its own `ShardedTensor`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|Please use DTensor")
        yield
