"""Rounding at random and without bias, so that an update too small for a dtype counts on average.

A value's draw depends only on its counter, which says which value of which tensor it is, and in
which update. So replicas and resumed runs agree, on any device, and no generator's state is saved.

The draws are read from one shuffled table, which has every 16-bit number equally often. A counter's
upper bits choose where to start reading, and its lower bits how far to go, as in Pearson's hash. So
each draw is exactly uniform, and consecutive counters get a slice, which costs no arithmetic.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000
_DRAWS, _LENGTH_BITS = 2**16, 18
_LENGTH, _RUNS = 2**_LENGTH_BITS, 2 ** (32 - _LENGTH_BITS)


def first_counter(*identity: object) -> int:
    """An int32 at which the counters of whatever this identifies start."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


@cache
def _table(device: torch.device) -> Tensor:
    """Twice in a row, so that no slice has to wrap round."""
    order = torch.randperm(_LENGTH, generator=torch.Generator().manual_seed(0), device="cpu")
    return (order % _DRAWS).int().repeat(2).to(device, non_blocking=True)


@cache
def _starts() -> list[int]:
    return _table(torch.device("cpu"))[:_RUNS].tolist()


def draws_at(counters: Tensor) -> Tensor:
    """`counters` are int32, in one dimension, and are used up."""
    table = _table(counters.device)
    starts = table.index_select(0, (counters >> _LENGTH_BITS).bitwise_and_(_RUNS - 1))
    return table.index_select(0, counters.bitwise_and_(_LENGTH - 1).add_(starts))


def draws_from(counter: int, count: int, device: torch.device) -> Iterator[Tensor]:
    """The same for so many consecutive counters, in pieces."""
    while count:
        run, place = divmod(counter, _LENGTH)
        start, length = _starts()[run % _RUNS] + place, min(count, _LENGTH - place)
        yield _table(device)[start : start + length]
        counter, count = counter + length, count - length


def round_at_random(values: Tensor, dtype: torch.dtype, draws: Sequence[Tensor]) -> None:
    """Move each fp32 value to one of its two neighbours in `dtype`, the nearer the likelier.

    `values` have one dimension, and `draws`, end to end, have one for each.

    >>> values = torch.full((100_000,), 1.001)
    >>> round_at_random(values, torch.bfloat16, [*draws_from(0, 100_000, values.device)])
    >>> values.unique().tolist(), round(values.mean().item(), 4)
    ([1.0, 1.0078125], 1.001)
    """
    bits = values.view(torch.int32)
    if dtype is torch.bfloat16:
        # It is fp32 cut short, so a draw is added to the bits that go.
        if not values.is_cpu:  # a GPU's NaN has all those bits set, and would carry over to -0
            bits.clamp_(max=0x7FFF0000)
        torch._foreach_add_(bits.split_with_sizes([piece.numel() for piece in draws]), list(draws))
        bits.bitwise_and_(~0xFFFF)
        return
    shares, half = torch.cat(list(draws)).float().add_(0.5).div_(_DRAWS), torch.finfo(dtype)
    gap = (bits & _EXPONENT_BITS).view(torch.float32).clamp_(half.tiny, half.max).mul_(half.eps)
    below = values.div_(gap).floor()
    values.sub_(below).gt_(shares).add_(below).mul_(gap)
