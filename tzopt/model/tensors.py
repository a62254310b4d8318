"""Kinds of tensors: in half precision, split over ranks, or packed inside a subclass."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from tzopt.torch_internals import dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    # Not isinstance: DTensor is slow to import, and missing from builds without distributed.
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def as_real(tensor: Tensor) -> Tensor:
    """A view in which each complex value is two real ones, along a new last axis."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sharded_as(shard: Tensor, like: Tensor) -> Tensor:
    """The reverse of `local`."""
    if not is_dtensor(like):
        return shard
    return dtensor(shard, like.device_mesh, like.placements, like)


def stored_values(gradient: Tensor) -> Tensor:
    """Those on this rank, to read or write in place. A sparse one may repeat a row."""
    return gradient._values() if gradient.is_sparse else local(gradient)


def is_packed(value: object) -> bool:
    """Whether it is a tensor subclass that holds other tensors, as quantized state is."""
    is_subclass = isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")
    return is_subclass and not is_dtensor(value)  # type: ignore[arg-type]


def unpack(packed: Any) -> dict[str, Tensor]:
    return {name: getattr(packed, name) for name in packed.__tensor_flatten__()[0]}


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is packed with loss. Other subclasses only wrap their values."""
    return is_packed(shard := local(tensor)) and wrapped_values(shard) is None


def wrapped_values(packed: Tensor) -> Tensor | None:
    inner = unpack(packed).values()
    alike = [t for t in inner if (t.shape, t.dtype) == (packed.shape, packed.dtype)]
    return alike[0] if len(alike) == 1 and not is_packed(alike[0]) else None


def bare(tensor: Tensor) -> Tensor:
    """Without a subclass that has the values in its own storage, and only adds behaviour."""
    cls = type(tensor)
    has_own_storage = cls.__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if cls is not Tensor and has_own_storage else tensor


def blank_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.empty_like`, but of no subclass other than DTensor."""
    if not is_packed(shard := local(tensor)):
        return bare(torch.empty_like(tensor, dtype=dtype))
    blank = torch.empty(shard.shape, dtype=dtype or shard.dtype, device=shard.device)
    return sharded_as(blank, tensor)


def plain_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    values = tensor.detach()
    if is_quantized(values):
        values = values.to(dtype)  # first, or it would be dequantized in a narrower dtype
        if type(values).dequantize is not Tensor.dequantize:
            values = values.dequantize()
    return blank_like(tensor, dtype).copy_(values)


def unpacked(tensor: Tensor) -> Tensor:
    """Its values, to read from."""
    return plain_copy(tensor, tensor.dtype) if is_packed(local(tensor)) else tensor


def repack(inner: dict[str, Tensor], like: Any) -> Any:
    return like.__tensor_unflatten__(inner, like.__tensor_flatten__()[1], like.shape, like.stride())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in nested containers, and inside packed tensors."""
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is deque:
        return deque((map_tensors(function, item) for item in value), value.maxlen)
    if is_packed(value):
        return repack(map_tensors(function, unpack(value)), value)
    return function(value) if isinstance(value, Tensor) else value
