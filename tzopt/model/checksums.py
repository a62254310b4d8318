"""Telling whether two ranks have the same tensor, without sending it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from tzopt.model.batches import batches
from tzopt.model.tensors import is_packed, local, unpack

_WIDTH = 1024
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One of 32 bits for this rank's part of each. It waits for a device once."""
    digests = [_digest(local(tensor.detach())).view(torch.uint8) for tensor in tensors]
    found: dict[Tensor, int] = {}
    for batch in batches(digests, math.inf):
        pieces = torch.cat(batch).cpu().split([len(digest) for digest in batch])
        found |= {d: zlib.crc32(piece.numpy().data) for d, piece in zip(batch, pieces, strict=True)}
    return [found[digest] for digest in digests]


def _digest(tensor: Tensor) -> Tensor:
    """The sums of its bits by rows and by columns, so that a value's place counts too."""
    if is_packed(tensor):
        return torch.cat([_digest(inner).view(torch.uint8) for inner in unpack(tensor).values()])
    values = tensor.to_dense().reshape(-1).contiguous()
    bits = values.view(_INTEGERS.get(values.element_size(), torch.int32))
    whole = len(bits) // _WIDTH * _WIDTH
    if whole <= _WIDTH:
        return bits
    rows = bits[:whole].view(-1, _WIDTH)
    sums = [rows.sum(dim, dtype=bits.dtype) for dim in (0, 1)]  # which wrap round, with no copy
    return torch.cat([*sums, bits[whole:]])
