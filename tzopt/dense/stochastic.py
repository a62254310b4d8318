"""STOCHASTIC: half-precision weights and state, lent in fp32 and taken back rounded at random.

A value's counter is its place in its whole tensor, after a start of that tensor's own. So its draws
are the same in any batch or block, and on any layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.algorithms.rounding import draws_at, draws_from, first_counter, round_at_random
from tzopt.dense.blocks import Block, first_place
from tzopt.dense.instance import DenseInstance
from tzopt.model.batches import Flat, copy_all
from tzopt.model.tensors import is_dtensor, is_half, local, sharded_as
from tzopt.snapshot import Entry
from tzopt.torch_internals import dtensor_offset

_WEIGHT = "weight"


class _Loan(NamedTuple):
    parameter: Tensor
    key: str
    half: Tensor


@contextmanager
def lent_in_fp32(
    batch: list[Tensor], state: Mapping[Any, Entry], names: Mapping[Tensor, str], update: int
) -> Iterator[dict[Tensor, Tensor]]:
    """Yields a stand-in for each parameter. Meanwhile their entries in `state` are fp32 too."""
    moments = [
        _Loan(parameter, key, value)
        for parameter in batch
        for key, value in state.get(parameter, {}).items()
        if isinstance(value, Tensor) and is_half(value)
    ]
    loans = [*moments, *(_Loan(p, _WEIGHT, p) for p in batch)]
    halves = [loan.half for loan in loans]
    flat = Flat(halves, torch.float32)
    wide = list(map(sharded_as, flat.views, halves))
    try:
        for (parameter, key, _), copy in zip(moments, wide, strict=False):
            state[parameter][key] = copy
        yield dict(zip(batch, wide[len(moments) :], strict=True))
    finally:
        for parameter, key, half in moments:
            state[parameter][key] = half
    starts = [first_counter(names[p], key, update) for p, key, _ in loans]
    round_at_random(flat.values, halves[0].dtype, _draws(halves, starts, flat))
    copy_all(halves, flat.views)


def step_blocks_in_fp32(
    instance: DenseInstance, parameter: Tensor, blocks: Iterable[Block], update: int
) -> None:
    keys = [key for key, value in instance.state_of(parameter).items() if is_half(value)]
    starts = [first_counter(instance.names[parameter], key, update) for key in (*keys, _WEIGHT)]
    flat = torch.empty(0, dtype=torch.float32, device=parameter.device)
    for weight, gradient, entry, place in blocks:
        halves, size = [*(entry[key] for key in keys), weight], gradient.numel()
        wide = flat.resize_(len(halves) * size).chunk(len(halves))
        torch._foreach_copy_(wide, halves)
        entry.update(zip(keys, wide, strict=False))
        instance.step_part(parameter, wide[-1], gradient, entry)
        draws = [d for start in starts for d in draws_from(start + place, size, flat.device)]
        round_at_random(flat, weight.dtype, draws)
        torch._foreach_copy_(halves, wide)


def _draws(halves: list[Tensor], starts: list[int], flat: Flat) -> list[Tensor]:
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
    offset = dtensor_offset(tensor) if is_dtensor(tensor) else (0,) * tensor.dim()
    counters.fill_(_int32(start))
    for dim, (first, length) in enumerate(zip(offset, local(tensor).shape, strict=True)):
        places = torch.arange(first, first + length, device=counters.device)
        counters.movedim(dim, -1).add_((places * math.prod(tensor.shape[dim + 1 :])).int())
