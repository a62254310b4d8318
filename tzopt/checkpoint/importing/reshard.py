"""Copying another optimizer's live tensors into ours, however each is sharded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.checkpoint.importing.foreign import ForeignState
from tzopt.distributed.ranks import from_every_rank, own_rank
from tzopt.inventory import Inventory
from tzopt.model.copying import Copy, Offset, RemoteTensor, copy_piece, pieces_of
from tzopt.torch_internals import is_sharded_tensor


@dataclass
class ScatteredTensor(RemoteTensor):
    """A sharded tensor, as every rank knows it. TorchRec tells only those that have a shard."""

    shape: torch.Size
    dtype: torch.dtype
    device: str
    pieces: list[tuple[int, Offset, torch.Size]]
    """The rank, offset and size of each."""
    here: dict[Offset, Tensor]

    @classmethod
    def copy_all(cls, copies: Sequence[Copy]) -> None:
        """On every rank, also one that has no part of a target."""
        for source, target in copies:
            for rank, offset, size in source.pieces:
                if rank == own_rank():
                    piece = source.here[offset].to(source.device).contiguous()
                else:
                    piece = torch.empty(size, dtype=source.dtype, device=source.device)
                dist.broadcast(piece, rank)
                if target is not None:
                    copy_piece(piece, offset, target)


def share_sharded(states: dict[str, ForeignState], inventory: Inventory) -> None:
    """On every rank: put a `ScatteredTensor` in place of each tensor that is sharded on any."""
    devices = {table.facts.parameter: table.facts.device for table in inventory.tables}
    sharded = {
        (name, key): value
        for name, foreign in states.items()
        for key, value in foreign.state.items()
        if is_sharded_tensor(value)
    }
    described = {
        place: (value.size(), value.dtype, {at: p.shape for at, p in pieces_of(value).items()})
        for place, value in sharded.items()
    }
    for rank, of_rank in enumerate(from_every_rank(described)):
        for (name, key), (shape, dtype, sizes) in of_rank.items():
            state = states.setdefault(name, ForeignState({})).state
            if not isinstance(state.get(key), ScatteredTensor):
                here = pieces_of(sharded[name, key]) if (name, key) in sharded else {}
                state[key] = ScatteredTensor(shape, dtype, devices.get(name, "cpu"), [], here)
            state[key].pieces += [(rank, offset, size) for offset, size in sizes.items()]
