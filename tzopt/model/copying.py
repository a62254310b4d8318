"""Copying saved tensors into live ones, wherever the saved ones are and however each is sharded."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tzopt.model.tensors import (
    blank_like,
    is_dtensor,
    is_packed,
    local,
    map_tensors,
    repack,
    unpack,
    unpacked,
)
from tzopt.torch_internals import dtensor_offset, is_sharded_tensor

Offset = tuple[int, ...]
Copy = tuple[Any, Tensor | None]
"""A saved tensor and its target. That may have more rows, or be None where a rank has no shard."""


class RemoteTensor:
    """One that is not in this process: on the disk, or on other ranks."""

    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def copy_all(cls, copies: Sequence[Copy]) -> None:
        raise NotImplementedError


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | RemoteTensor)


def fill(copies: Iterable[Copy]) -> None:
    remote: defaultdict[type[RemoteTensor], list[Copy]] = defaultdict(list)
    to_pack: list[tuple[Tensor, Tensor]] = []
    for source, target in copies:
        if isinstance(source, RemoteTensor):
            if target is not None and is_packed(local(target)):  # it cannot be written in pieces
                packed, target = target, blank_like(target)
                to_pack.append((packed, target))
            remote[type(source)].append((source, target))
        elif target is not None:
            for offset, piece in pieces_of(source).items():
                copy_piece(piece, offset, target)
    for kind, batch in remote.items():
        kind.copy_all(batch)
    for packed, values in to_pack:
        local(packed).copy_(local(values))


def fill_over(
    targets: Mapping[Any, Tensor], saved: Mapping[Any, Any], defaults: Mapping[Any, Tensor]
) -> None:
    """Each target gets what was saved for it, and its default wherever that does not reach."""
    lacking = (key for key, target in targets.items() if not fits(saved.get(key), target))
    fill((defaults[key], targets[key]) for key in lacking)
    fill((source, targets[key]) for key, source in saved.items())


def pieces_of(tensor: Any) -> dict[Offset, Tensor]:
    """What this rank has of a tensor, by where each piece lies in the whole."""
    if is_sharded_tensor(tensor):
        return {tuple(s.metadata.shard_offsets): s.tensor for s in tensor.local_shards()}
    return {dtensor_offset(tensor) if is_dtensor(tensor) else (0,) * tensor.dim(): local(tensor)}


def copy_piece(piece: Tensor, offset: Offset, target: Tensor) -> None:
    """`piece` lies at `offset` in the whole `target`, of which this rank may have some pieces."""
    for at, destination in pieces_of(target).items():
        source = piece
        for dim, (start, length) in enumerate(_overlap(at, destination.shape, offset, piece.shape)):
            if not length:
                break
            if length < destination.shape[dim]:
                destination = destination.narrow(dim, start - at[dim], length)
            if length < source.shape[dim]:
                source = source.narrow(dim, start - offset[dim], length)
        else:
            destination.copy_(source)


def fits(saved: Any, live: Any, may_grow: bool = False) -> bool:
    """Whether `saved` has the shape of `live`, and all the values that this rank needs."""
    if not (is_tensor(saved) and isinstance(live, Tensor)):
        return False
    shape = tuple(saved.shape)
    has_fewer_rows = may_grow and len(shape) == live.dim() and shape[1:] == live.shape[1:]
    if not (shape == live.shape or has_fewer_rows):
        return False
    if isinstance(saved, RemoteTensor) or not (is_dtensor(saved) or is_sharded_tensor(saved)):
        return True
    here = [(offset, piece.shape) for offset, piece in pieces_of(saved).items()]
    return _values_within(here, live) == _values_within([((0,) * len(shape), shape)], live)


def make_room(
    saved: Any, live: Any, copies: list[Copy], like: Tensor | None = None, may_grow: bool = False
) -> Any:
    """A copy of `saved`, which may be nested, that is complete after `fill(copies)`.

    It has the tensors of `live` where those fit, so that a load needs no second copy of the state.
    Any other tensor with the shape of `like` is laid out and sharded as that is.
    """
    if is_packed(saved) and (live is None or is_packed(live)):
        return map_tensors(Tensor.clone, saved)
    if isinstance(saved, dict):
        if is_packed(live):
            return repack(make_room(saved, unpack(live), copies), live)
        live = live if isinstance(live, dict) else {}
        keys = {str(key): key for key in live}  # a folder has made strings of them
        saved = {keys.get(key, key): value for key, value in saved.items()}
        return {
            key: make_room(value, live.get(key), copies, like, may_grow)
            for key, value in saved.items()
        }
    if type(saved) in (list, tuple):
        return type(saved)(make_room(value, None, copies, like) for value in saved)
    if not is_tensor(saved):
        return copy.deepcopy(saved)
    if is_packed(saved):
        saved = unpacked(saved)
    if not (fits(saved, live, may_grow) and _may_cast(saved, live)):
        template = like if fits(saved, like) else saved
        if isinstance(template, Tensor):
            live = blank_like(template, saved.dtype)
        else:
            live = torch.empty(saved.shape, dtype=saved.dtype)
    copies.append((saved, live))
    return live


def placed_like(tensor: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Its values on the device of `like`, and laid out and sharded as that is."""
    if (
        _placing(tensor) == _placing(like)
        and tensor.dtype == dtype
        and not is_packed(local(tensor))
    ):
        return tensor
    placed = blank_like(like, dtype)
    fill([(tensor.detach(), placed)])
    return placed


def _placing(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.stride(), is_dtensor(tensor)


def materialised(saved: Any) -> Any:
    """A copy of `saved` with all its tensors in this process."""
    copies: list[Copy] = []
    result = make_room(saved, None, copies)
    fill(copies)
    return result


def _may_cast(saved: Any, live: Tensor) -> bool:
    """Moments follow a change of precision. Counters and quantized state keep their dtype."""
    are_moments = saved.dtype.is_floating_point and live.is_floating_point() and live.dim() > 0
    return bool(saved.dtype == live.dtype or are_moments)


def _overlap(
    offset: Offset, size: Sequence[int], other_offset: Offset, other_size: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The start and length, along each axis, of what two blocks have in common."""
    for a, length_a, b, length_b in zip(offset, size, other_offset, other_size, strict=True):
        start = max(a, b)
        yield start, max(0, min(a + length_a, b + length_b) - start)


def _values_within(blocks: Sequence[tuple[Offset, Sequence[int]]], live: Tensor) -> int:
    return sum(
        math.prod(length for _, length in _overlap(at, piece.shape, *block))
        for at, piece in pieces_of(live).items()
        for block in blocks
    )
