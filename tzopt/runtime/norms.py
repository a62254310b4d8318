"""The norms of gradients that may be split over ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm

from tzopt.model.batches import batches, blocks
from tzopt.model.shards import Spread, is_half, local


class Share(NamedTuple):
    """This rank's part of some gradients. It counts even if empty: the other ranks wait for it."""

    owner: str
    """A rule's name, or just its side where no rule's own norm is wanted."""
    spread: Spread
    device: torch.device
    tensors: list[Tensor]


class Norms:
    """Of some shares, each times `factor`. Measuring never waits for a device unless `may_wait`."""

    def __init__(self, shares: Sequence[Share], order: float, factor: float, may_wait: bool):
        self._owners, self._order = [share.owner for share in shares], order
        norms = _measure(shares, order)
        if may_wait or norms.is_cpu:
            norms = norms.cpu().double()
            if not norms.isfinite().all():
                norms = _without_overflow(shares, order)
        self._norms = norms * factor

    def are_finite(self) -> bool:
        return bool(self._norms.isfinite().all())

    def total(self, counts: Callable[[str], bool] = bool) -> Tensor:
        """Over the owners that count."""
        chosen = [n for owner, n in zip(self._owners, self._norms, strict=False) if counts(owner)]
        if len(chosen) > 1:
            return vector_norm(torch.stack(chosen), self._order)  # type: ignore[no-any-return]
        return chosen[0] if chosen else self._norms.new_zeros(())

    def by_owner(self) -> dict[str, float]:
        return {owner: float(self.total(owner.__eq__)) for owner in dict.fromkeys(self._owners)}


def _without_overflow(shares: Sequence[Share], order: float) -> Tensor:
    """The powers of finite values may overflow, but not once the largest of them is 1."""
    largest = _measure(shares, math.inf).cpu().double()
    if not largest.isfinite().all():
        return largest
    top = float(largest.max())
    shrunk = [share._replace(tensors=[t / top for t in share.tensors]) for share in shares]
    return _measure(shrunk, order).cpu().double() * top


def _measure(shares: Sequence[Share], order: float) -> Tensor:
    """One value for each share, the same on every rank."""
    norms = [_local_norm(share, order) for share in shares]
    for spread in dict.fromkeys(share.spread for share in shares if share.spread):
        indices = [index for index, share in enumerate(shares) if share.spread == spread]
        mine = torch.stack([norms[index].float() for index in indices])
        for index, norm in zip(indices, over_ranks(mine, spread, order), strict=True):
            norms[index] = norm
    return torch.stack([norm.to(norms[0].device) for norm in norms] or [torch.zeros(())])


def over_ranks(norms: Tensor, spread: Spread, order: float) -> Tensor:
    """The norms of whole tensors, from those of this rank's parts."""
    # Gathered rather than reduced: a maximum over ranks may lose a NaN, and a power overflow.
    for ranks in spread:
        everyones = [torch.empty_like(norms) for _ in range(ranks.size())]
        dist.all_gather(everyones, norms, ranks)
        norms = vector_norm(torch.stack(everyones), order, dim=0)
    return norms


def values_of(gradient: Tensor) -> Tensor:
    """Those on this rank."""
    return gradient.coalesce().values() if gradient.is_sparse else local(gradient)


def norms_of_batch(batch: list[Tensor], order: float) -> Sequence[Tensor]:
    """One for each tensor of one device and dtype. In fp32 at least, since fp16 may overflow."""
    if not is_half(batch[0]):
        return torch._foreach_norm(batch, order)  # noqa: SLF001
    if not batch[0].is_cpu:
        return torch._foreach_norm(batch, order, torch.float32)  # noqa: SLF001
    return [_norm_by_blocks(tensor, order) for tensor in batch]


def _norm_by_blocks(half: Tensor, order: float) -> Tensor:
    """On a CPU, torch makes an fp32 copy of all that it is given."""
    norms: list[Tensor] = [vector_norm(b, order, dtype=torch.float32) for (b,) in blocks([half])]
    return norms[0] if len(norms) == 1 else vector_norm(torch.stack(norms), order)


def _local_norm(share: Share, order: float) -> Tensor:
    tensors = map(values_of, share.tensors)
    norms = [
        torch.stack(list(norms_of_batch(batch, order))).to(share.device)
        for batch in batches((tensor for tensor in tensors if tensor.numel()), math.inf)
    ]
    if not norms:
        return torch.zeros((), device=share.device)
    return vector_norm(torch.cat(norms), order)  # type: ignore[no-any-return]
