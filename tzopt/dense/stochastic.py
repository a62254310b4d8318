"""STOCHASTIC: half-precision weights and state, lent in fp32 and taken back rounded at random."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tzopt.algorithms.rounding import first_counter, round_at_random
from tzopt.model.batches import Flat, batch_size, copy_all
from tzopt.model.tensors import is_dtensor, is_half, local, sharded_as
from tzopt.snapshot import Entry
from tzopt.torch_internals import dtensor_offset


@contextmanager
def lent_in_fp32(
    batch: list[Tensor], state: Mapping[Any, Entry], names: Mapping[Tensor, str], update: int
) -> Iterator[dict[Tensor, Tensor]]:
    """Yields a stand-in for each parameter. Meanwhile their entries in `state` are fp32 too."""
    halves: defaultdict[str, dict[Tensor, Tensor]] = defaultdict(dict)
    for parameter in batch:
        for key, value in state.get(parameter, {}).items():
            if isinstance(value, Tensor) and is_half(value):
                halves[key][parameter] = value
    weights = _Loan({parameter: parameter for parameter in batch})
    moments = {key: _Loan(tensors) for key, tensors in halves.items()}
    try:
        for key, loan in moments.items():
            for parameter, wide in loan.wide.items():
                state[parameter][key] = wide
        yield weights.wide
        for key, loan in {"weight": weights, **moments}.items():
            loan.take_back(names, key, update)
    finally:
        for key, tensors in halves.items():
            for parameter, half in tensors.items():
                state[parameter][key] = half


class _Loan:
    """One tensor for each of some parameters, copied to fp32."""

    def __init__(self, halves: dict[Tensor, Tensor]) -> None:
        self._halves, self._flat = halves, Flat(list(halves.values()), torch.float32)
        self.wide = {
            parameter: sharded_as(view, half)
            for (parameter, half), view in zip(halves.items(), self._flat.views, strict=True)
        }

    def take_back(self, names: Mapping[Tensor, str], *identity: object) -> None:
        values, sizes = self._flat.values, [view.numel() for view in self._flat.views]
        # A value's counter is its place in its whole tensor, after a start of that tensor's own.
        # So its draws are the same in any batch and on any layout.
        starts = [first_counter(names[p], (), *identity) // 2 for p in self._halves]
        counters = torch.arange(len(values), dtype=torch.int32, device=values.device)
        pieces, firsts = counters.split(sizes), accumulate(sizes, initial=0)
        torch._foreach_add_(pieces, [start - at for start, at in zip(starts, firsts, strict=False)])
        for half, view, piece, start in zip(
            self._halves.values(), self._flat.views, pieces, starts, strict=True
        ):
            if is_dtensor(half) or not half.is_contiguous():
                _number(piece.as_strided(view.shape, view.stride()), half, start)
        dtype, size = next(iter(self._halves.values())).dtype, batch_size(values)
        for part, its_counters in zip(values.split(size), counters.split(size), strict=True):
            round_at_random(part, dtype, its_counters)
        copy_all(self._halves.values(), self._flat.views)


def _number(counters: Tensor, tensor: Tensor, start: int) -> None:
    """`counters` has the shape of this rank's shard of `tensor`."""
    offset = dtensor_offset(tensor) if is_dtensor(tensor) else (0,) * tensor.dim()
    counters.fill_(start)
    for dim, (first, length) in enumerate(zip(offset, local(tensor).shape, strict=True)):
        places = torch.arange(first, first + length, device=counters.device)
        counters.movedim(dim, -1).add_((places * math.prod(tensor.shape[dim + 1 :])).int())
