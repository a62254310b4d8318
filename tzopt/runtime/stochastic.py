"""STOCHASTIC: half-precision weights and state, lent in fp32 and taken back rounded at random."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tzopt.algorithms.rounding import first_counter, round_at_random
from tzopt.model.batches import Flat, batch_size, copy_all
from tzopt.model.shards import is_half, shard_coordinates, sharded_as
from tzopt.stateful import Entry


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
        # Each tensor counts from a start of its own, so its draws are the same in any batch.
        starts = (first_counter(names[p], shard_coordinates(p), *identity) for p in self._halves)
        offsets = zip(starts, accumulate(sizes, initial=0), strict=False)
        counters = torch.arange(len(values), dtype=torch.int32, device=values.device)
        torch._foreach_add_(counters.split(sizes), [start // 2 - at for start, at in offsets])
        dtype, size = next(iter(self._halves.values())).dtype, batch_size(values)
        for part, own in zip(values.split(size), counters.split(size), strict=True):
            round_at_random(part, dtype, own)
        copy_all(self._halves.values(), self._flat.views)
