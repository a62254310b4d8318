"""Parameters of one shape along a new first axis, for formulas that need sums or norms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tzopt.distributed.layout import Ranks
from tzopt.model.batches import rows_in_a_block, wide_dtype
from tzopt.model.tensors import is_dtensor, local
from tzopt.torch_internals import dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


class Stack:
    """What a formula must know beyond its operands, which hold only this rank's shards."""

    def __init__(self, parameter: Tensor) -> None:
        """`parameter` is any one of them."""
        self.shape, self._parameter = parameter.shape, parameter
        shard = torch.atleast_1d(local(parameter))
        self._rows, self._block = len(shard), rows_in_a_block(shard)
        self._scratch: Tensor | None = None

    def blocks(self, *operands: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """The operands cut along the parameter's first axis, to which they need only broadcast.

        What a formula computes from one block stays in a CPU's cache, and bounds its memory.
        """
        if self._rows <= self._block:
            return [operands]
        expanded = (tensor.expand(-1, self._rows, *tensor.shape[2:]) for tensor in operands)
        return zip(*(tensor.split(self._block, dim=1) for tensor in expanded), strict=True)

    def product(self, block: Tensor, factor: Tensor) -> Tensor:
        """`block * factor`, in the memory of the last product: new memory is not in the cache."""
        if self._scratch is None:
            self._scratch = block * factor
            return self._scratch
        return torch.mul(block, factor, out=self._scratch[:, : block.shape[1]])

    def joined(self, results: list[Tensor]) -> Tensor:
        """The reverse of `blocks`."""
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def over_shards(self, partial_sum: Tensor, axis: int | None = None) -> Tensor:
        """Complete, in place, a sum along an axis that is counted from the end, or over all."""
        if is_dtensor(parameter := self._parameter):
            for mesh_axis, sharded in enumerate(_sharded_axes(parameter)):
                if sharded is not None and axis in (None, sharded - parameter.ndim):
                    ranks = Ranks.of(parameter.device_mesh.get_group(mesh_axis), partial_sum.device)
                    torch.distributed.all_reduce(
                        total := partial_sum.to(ranks.device), group=ranks.group
                    )
                    partial_sum.copy_(total)
        return partial_sum

    def norms(self, operand: Tensor) -> Tensor:
        """Each parameter's 2-norm over all ranks, in a shape that broadcasts to the operand's."""
        # Row by row first, which is both faster and more exact on a CPU.
        rows = row_norms(operand)
        norms: Tensor = torch.linalg.vector_norm(rows, dim=[*range(1, rows.ndim)], keepdim=True)
        return self.over_shards(norms.square_()).sqrt_() if is_dtensor(self._parameter) else norms

    def is_sharded_from(self, first_axis: int) -> bool:
        return self._spread(first_axis) is not None

    def whole(self, operand: Tensor, first_axis: int) -> Tensor:
        """With every rank's shard along the parameter's axes from `first_axis` on."""
        if not (spread := self._spread(first_axis)):
            return operand
        from torch.distributed.tensor import DTensor

        like = torch.empty(
            *operand.shape[: first_axis + 1], *self.shape[first_axis:], device="meta"
        )
        sharded = DTensor.from_local(operand, *spread, shape=like.shape, stride=like.stride())
        return sharded.full_tensor().to(operand.device)  # an offloaded shard went to the mesh's

    def own_part(self, whole: Tensor, first_axis: int) -> Tensor:
        """The reverse of `whole`, for a result that each of those ranks has."""
        if not (spread := self._spread(first_axis)):
            return whole
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, *spread, src_data_rank=None).to_local().to(whole.device)

    def _spread(self, first_axis: int) -> tuple[DeviceMesh, list[Placement]] | None:
        """How an operand is sharded along those axes, if it is. The others count as whole."""
        if not is_dtensor(parameter := self._parameter):
            return None
        from torch.distributed.tensor import Replicate

        placements = [
            Replicate() if axis is None or axis < first_axis else _along(how, axis + 1)
            for how, axis in zip(parameter.placements, _sharded_axes(parameter), strict=True)
        ]
        is_whole = all(isinstance(how, Replicate) for how in placements)
        return None if is_whole else (parameter.device_mesh, placements)


class UncutStack(Stack):
    """For compiled formulas, where the compiler fuses the passes. It cannot be sharded."""

    def __init__(self, weights: Tensor) -> None:
        self.shape, self._parameter = weights.shape[1:], weights

    def blocks(self, *operands: Tensor) -> Iterable[tuple[Tensor, ...]]:
        return [operands]

    def product(self, block: Tensor, factor: Tensor) -> Tensor:
        return block * factor


def _along(sharding: Any, axis: int) -> Any:
    """FSDP2 over tensor parallelism shards one axis twice, and then has a `split_factor`."""
    more = {"split_factor": sharding.split_factor} if hasattr(sharding, "split_factor") else {}
    return type(sharding)(axis, **more)


def row_norms(operand: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(operand, dim=-1, keepdim=True)
    return norms


def trust_ratio(numerator: Tensor, denominator: Tensor, otherwise: float = 1.0) -> Tensor:
    """The ratio, or `otherwise` where a zero would stall the weights for good or make them NaN."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, otherwise)


def zeros_without(axis: int, parameter: Tensor) -> Tensor:
    """State that is shaped and sharded as the parameter, but lacks one of its axes."""
    dropped = axis % parameter.ndim
    kept = [axis for axis in range(parameter.ndim) if axis != dropped]
    shard = local(parameter)
    zeros = shard.new_zeros([shard.shape[axis] for axis in kept], dtype=wide_dtype(parameter))
    if not is_dtensor(parameter):
        return zeros

    from torch.distributed.tensor import Replicate, Shard

    placements = list(parameter.placements)
    for mesh_axis, sharded in enumerate(_sharded_axes(parameter)):
        if sharded is not None and sharded >= dropped:
            placements[mesh_axis] = Replicate() if sharded == dropped else Shard(sharded - 1)
    # Uneven shards do not tell the whole shape.
    whole = torch.empty([parameter.shape[axis] for axis in kept], device="meta")
    return dtensor(zeros, parameter.device_mesh, placements, whole)


def zeros_along(parameter: Tensor, shape: tuple[int, ...]) -> Tensor:
    """State whose last axis is whole on every rank. The others are the parameter's first ones."""
    shard, kept = local(parameter), len(shape) - 1
    zeros = shard.new_zeros([*shard.shape[:kept], shape[-1]], dtype=wide_dtype(parameter))
    if not is_dtensor(parameter):
        return zeros

    from torch.distributed.tensor import Replicate

    placements = [
        Replicate() if axis is None or axis >= kept else how
        for how, axis in zip(parameter.placements, _sharded_axes(parameter), strict=True)
    ]
    return dtensor(zeros, parameter.device_mesh, placements, torch.empty(shape, device="meta"))


def _sharded_axes(parameter: DTensor) -> list[int | None]:
    """For each axis of the device mesh, the axis of the parameter that it splits."""
    return [getattr(placement, "dim", None) for placement in parameter.placements]
