"""Rounding at random and without bias, so that an update too small for a dtype counts on average.

A value's draw is a hash of its counter, which says which value of which tensor it is, and in which
update. So replicas and resumed runs agree, on any device, and no generator is used or saved.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000
_MIXERS = (0x7FEB352D, 0x846CA68B - 2**32)  # Chris Wellons's "lowbias32"


def first_counter(*identity: object) -> int:
    """An int32 at which the counters of whatever this identifies start."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def round_at_random(values: Tensor, dtype: torch.dtype, counters: Tensor) -> None:
    """Move each fp32 value to one of its two neighbours in `dtype`, the nearer the likelier.

    `counters` are int32, and are used up.

    >>> values = torch.full((100_000,), 1.001)
    >>> round_at_random(values, torch.bfloat16, torch.arange(100_000, dtype=torch.int32))
    >>> values.unique().tolist(), round(values.mean().item(), 4)
    ([1.0, 1.0078125], 1.001)
    """
    for shift, mixer in zip((16, 15), _MIXERS, strict=True):
        counters.bitwise_xor_(counters >> shift).mul_(mixer)
    bits = values.view(torch.int32)
    if dtype is torch.bfloat16:
        # It is fp32 cut short, so a draw is added to the bits that go. No NaN may carry over.
        draws = counters.bitwise_right_shift_(16).bitwise_and_(0xFFFF)
        bits.clamp_(max=0x7FFF0000).add_(draws).bitwise_and_(~0xFFFF)
        return
    draws, half = (
        counters.bitwise_right_shift_(8).float().mul_(2**-24).add_(0.5),
        torch.finfo(dtype),
    )
    gap = (bits & _EXPONENT_BITS).view(torch.float32).clamp_(half.tiny, half.max).mul_(half.eps)
    below = values.div_(gap).floor()
    values.sub_(below).gt_(draws).add_(below).mul_(gap)
