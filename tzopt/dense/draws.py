"""The random draws with which STOCHASTIC rounds dense weights and their state.

A value's counter is its place in its whole tensor, after a start of that tensor's own. So its draws
are the same in any batch or block, and on any layout.
"""

from __future__ import annotations

import math
from itertools import accumulate

import torch
from torch import Tensor

from tzopt.algorithms.rounding import draws_at, draws_from
from tzopt.dense.blocks import first_place
from tzopt.model.batches import Flat
from tzopt.model.copying import pieces_of


def draws_for(halves: list[Tensor], starts: list[int], flat: Flat) -> list[Tensor]:
    """End to end, one for each value of `flat`, which has copies of `halves`."""
    device, sizes = flat.values.device, [view.numel() for view in flat.views]
    places = list(map(first_place, halves))
    starts = [start + (place or 0) for start, place in zip(starts, places, strict=True)]
    if device.type == "cpu" and None not in places and any(sizes):
        runs = zip(starts, sizes, strict=True)
        return [piece for start, size in runs for piece in draws_from(start, size, device)]
    # On an accelerator, so many slices would take longer than the arithmetic.
    counters = torch.arange(len(flat.values), dtype=torch.int32, device=device)
    pieces, firsts = counters.split(sizes), accumulate(sizes, initial=0)
    shifts = [_int32(start - first) for start, first in zip(starts, firsts, strict=False)]
    torch._foreach_add_(pieces, shifts)
    for index in (index for index, place in enumerate(places) if place is None):
        view = flat.views[index]
        _number(pieces[index].as_strided(view.shape, view.stride()), halves[index], starts[index])
    return [draws_at(counters)]


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _number(counters: Tensor, tensor: Tensor, start: int) -> None:
    """`counters` has the shape of this rank's shard of `tensor`."""
    (offset,) = pieces_of(tensor)
    counters.fill_(_int32(start))
    for dim, (first, length) in enumerate(zip(offset, counters.shape, strict=True)):
        places = torch.arange(first, first + length, device=counters.device)
        counters.movedim(dim, -1).add_((places * math.prod(tensor.shape[dim + 1 :])).int())
