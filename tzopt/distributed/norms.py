"""The norms of gradients that may be split over ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tzopt.distributed.layout import Groups
from tzopt.model.batches import batches, blocks, upload, wide_dtype
from tzopt.model.tensors import is_half, local

UNCOUNTED = ""
"""The owner of a share that is only checked for NaN, and is part of no norm."""

Norm = float | Tensor
"""A tensor only while it is still on an accelerator."""

_ROW = 2**12


class Share(NamedTuple):
    """This rank's part of some gradients. It counts even if empty: the other ranks wait for it."""

    owner: str
    """A rule's name, or just its side where no rule's own norm is wanted."""
    split: Groups
    device: torch.device
    tensors: list[Tensor]


class Stages(NamedTuple):
    """The ranks that have other layers, and every owner that any of them may have."""

    groups: Groups = ()
    owners: Sequence[str] = ()


class Norms:
    """Of some shares, each times `factor`. Measuring never waits for a device unless `may_wait`."""

    def __init__(
        self, shares: Sequence[Share], stages: Stages, order: float, factor: float, may_wait: bool
    ) -> None:
        self._owners = stages.owners if stages.groups else [share.owner for share in shares]
        self._order, self.are_finite = order, True
        norms = _measure(shares, stages, order)
        self._norms: Sequence[Any]
        if not (may_wait or norms.is_cpu):
            self._norms = (norms * factor).unbind()
            return
        values = norms.tolist()  # far quicker to work with than tensors of one value
        if not all(map(math.isfinite, values)):
            values = _without_overflow(shares, stages, order).tolist()
        self._norms = [value * factor for value in values]
        self.are_finite = all(map(math.isfinite, self._norms))

    def total(self, counts: Callable[[str], bool] = UNCOUNTED.__ne__) -> Norm | None:
        """Over the owners that count, if there are any."""
        chosen = [n for owner, n in zip(self._owners, self._norms, strict=False) if counts(owner)]
        if len(chosen) < 2:
            return chosen[0] if chosen else None
        if isinstance(chosen[0], Tensor):
            return vector_norm(torch.stack(chosen), self._order)  # type: ignore[no-any-return]
        return float(
            vector_norm(torch.tensor(chosen, dtype=torch.float64, device="cpu"), self._order)
        )

    def by_owner(self) -> dict[str, float]:
        norms = {owner: self.total(owner.__eq__) for owner in self._owners if owner != UNCOUNTED}
        return {owner: float(norm) for owner, norm in norms.items() if norm is not None}


def _without_overflow(shares: Sequence[Share], stages: Stages, order: float) -> Tensor:
    """The powers of finite values may overflow, but not once the largest of them is 1."""
    largest = _measure(shares, stages, math.inf).cpu().double()
    if not largest.isfinite().all():
        return largest
    top = float(largest.max())
    shrunk = [share._replace(tensors=[t / top for t in share.tensors]) for share in shares]
    return _measure(shrunk, stages, order).cpu().double() * top


def _measure(shares: Sequence[Share], stages: Stages, order: float) -> Tensor:
    """One value for each share, or in a pipeline for each owner, the same on every rank."""
    norms = [_local_norm(share, order) for share in shares]
    for split in dict.fromkeys(share.split for share in shares if share.split):
        indices = [index for index, share in enumerate(shares) if share.split == split]
        mine = torch.stack([norms[index].float() for index in indices])
        for index, norm in zip(indices, _over_ranks(mine, split, order), strict=True):
            norms[index] = norm
    if len(norms) == 1:
        found = norms[0].view(1)
    else:
        found = torch.stack([norm.to(norms[0].device) for norm in norms] or [torch.zeros(())])
    if not stages.groups:
        return found
    is_of = [[share.owner == owner for share in shares] or [False] for owner in stages.owners]
    by_owner = found.double().where(upload(is_of, found.device, torch.bool), 0)
    return _over_ranks(vector_norm(by_owner, order, dim=1), stages.groups, order)


def _over_ranks(norms: Tensor, split: Groups, order: float) -> Tensor:
    """The norms of whole tensors, from those of this rank's parts."""
    # Gathered rather than reduced: a maximum over ranks may lose a NaN, and a power overflow.
    for ranks in split:
        norms = vector_norm(ranks.gather(norms), order, dim=0)
    return norms


def norm_of_each(gradients: Sequence[Tensor], split: Groups, order: float) -> Tensor:
    """Of the whole tensors, which are on one device and have one split."""
    values = [_values_of(gradient) for gradient in gradients]
    found: dict[Tensor, Tensor] = {}
    for batch in batches((tensor for tensor in values if tensor.numel()), math.inf):
        found |= zip(batch, _norms_of_batch(batch, order), strict=True)
    nothing = values[0].new_zeros((), dtype=torch.float32)
    return _over_ranks(torch.stack([found.get(tensor, nothing) for tensor in values]), split, order)


def _values_of(gradient: Tensor) -> Tensor:
    """Those on this rank."""
    return gradient.coalesce().values() if gradient.is_sparse else local(gradient)


def _norms_of_batch(batch: list[Tensor], order: float) -> Sequence[Tensor]:
    """One for each tensor of one device and dtype. In fp32 at least, since fp16 may overflow."""
    dtype = wide_dtype(batch[0]).to_real()
    options: dict[str, Any] = {"dtype": dtype} if is_half(batch[0]) else {}
    if not batch[0].is_cpu or max(map(Tensor.numel, batch)) <= 2 * _ROW:
        return torch._foreach_norm(batch, order, **options)  # noqa: SLF001
    return [_norm_by_rows(tensor, order, options) for tensor in batch]


def _norm_by_rows(tensor: Tensor, order: float, options: dict[str, Any]) -> Tensor:
    """On a CPU torch keeps one running sum, which is 1% off after 2^24 values."""
    if (size := tensor.numel()) <= 2 * _ROW:
        return vector_norm(tensor, order, **options)  # type: ignore[no-any-return]
    if not tensor.is_contiguous():  # in the order of its memory, for which it needs no copy
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    values, rest = tensor.reshape(-1), size % _ROW
    rows = (values[:-rest] if rest else values).view(-1, _ROW)
    # In blocks, since torch makes an fp32 copy of all the halves that it is given.
    pieces = [block for (block,) in blocks([rows])] if options else [rows]
    norms = [vector_norm(piece, order, dim=1, **options) for piece in pieces]
    norms += [vector_norm(values[-rest:], order, keepdim=True, **options)] if rest else []
    return _norm_by_rows(norms[0] if len(norms) == 1 else torch.cat(norms), order, {})


def _local_norm(share: Share, order: float) -> Tensor:
    tensors = filter(Tensor.numel, map(_values_of, share.tensors))
    norms = [
        torch.stack(list(_norms_of_batch(batch, order))).to(share.device)
        for batch in batches(tensors, math.inf)
    ]
    if not norms:
        return torch.zeros((), device=share.device)
    joined = norms[0] if len(norms) == 1 else torch.cat(norms)
    return vector_norm(joined, order)  # type: ignore[no-any-return]
