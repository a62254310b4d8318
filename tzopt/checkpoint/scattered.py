"""Copying live tensors into ours, however each is sharded."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.checkpoint.foreign import Kept
from tzopt.checkpoint.together import from_every_rank
from tzopt.model.shards import own_rank
from tzopt.tables.internals import local_pieces

Offset = tuple[int, ...]


@dataclass
class Scattered:
    """A sharded tensor, as every rank knows it. TorchRec tells only those that have a shard."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[tuple[int, Offset, torch.Size]]
    """The rank, offset and size of each."""
    own: dict[Offset, Tensor]

    def copy_into(self, target: Tensor | None, device: str) -> None:
        """On every rank, also one that has no part of the target."""
        for rank, offset, size in self.pieces:
            if rank == own_rank():
                piece = self.own[offset].to(device).contiguous()
            else:
                piece = torch.empty(size, dtype=self.dtype, device=device)
            dist.broadcast(piece, rank)
            if target is not None:
                copy_overlap(piece, offset, target)


def share_sharded(kept: dict[str, Kept]) -> None:
    """On every rank: put a `Scattered` in place of each tensor that is sharded on any."""
    sharded = {
        (name, key): (value, pieces)
        for name, own in kept.items()
        for key, value in own.state.items()
        if (pieces := local_pieces(value)) is not None
    }
    described = {
        place: (value.size(), value.dtype, {at: piece.shape for at, piece in pieces.items()})
        for place, (value, pieces) in sharded.items()
    }
    for rank, of_rank in enumerate(from_every_rank(described)):
        for (name, key), (shape, dtype, sizes) in of_rank.items():
            state = kept.setdefault(name, Kept({})).state
            if not isinstance(state.get(key), Scattered):
                own = sharded[name, key][1] if (name, key) in sharded else {}
                state[key] = Scattered(shape, dtype, [], {**own})
            state[key].pieces += [(rank, offset, size) for offset, size in sizes.items()]


def copy_overlap(source: Tensor, offset: Offset, target: Tensor) -> None:
    """`source` lies at `offset` of the whole `target`, of which this rank may have some pieces."""
    pieces = local_pieces(target)
    for at, piece in ({(0,) * target.dim(): target} if pieces is None else pieces).items():
        part = source
        for dim, (ours, theirs) in enumerate(zip(at, offset, strict=True)):
            start = max(ours, theirs)
            length = min(ours + piece.shape[dim], theirs + part.shape[dim]) - start
            if length <= 0:
                break
            piece, part = (
                piece.narrow(dim, start - ours, length),
                part.narrow(dim, start - theirs, length),
            )
        else:
            piece.copy_(part)
