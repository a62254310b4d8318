"""Parameters of one shape along a new first axis, for formulas that need sums or norms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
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
        self._scratch: Tensor | None = None

    def blocks(self, *operands: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """The operands cut along the parameter's first axis, to which they need only broadcast.

        What a formula computes from one block stays in a CPU's cache, and bounds its memory.
        Compiled code needs no blocks, since it fuses the passes.
        """
        shard = torch.atleast_1d(local(self._parameter))
        if torch.compiler.is_compiling() or len(shard) <= (rows := rows_in_a_block(shard)):
            return [operands]
        expanded = (tensor.expand(-1, len(shard), *tensor.shape[2:]) for tensor in operands)
        return zip(*(tensor.split(rows, dim=1) for tensor in expanded), strict=True)

    def product(self, block: Tensor, factor: Tensor) -> Tensor:
        """`block * factor`, in the memory of the last product: new memory is not in the cache."""
        if self._scratch is None or torch.compiler.is_compiling():
            self._scratch = block * factor
            return self._scratch
        return torch.mul(block, factor, out=self._scratch[:, : block.shape[1]])

    def joined(self, results: list[Tensor]) -> Tensor:
        """The reverse of `blocks`."""
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def over_shards(self, partial_sum: Tensor, axis: int | None = None) -> Tensor:
        """Complete, in place, a sum along an axis that is counted from the end, or over all."""
        if not is_dtensor(parameter := self._parameter):
            return partial_sum
        for mesh_axis, placement in enumerate(parameter.placements):
            if hasattr(placement, "dim") and axis in (None, placement.dim - parameter.ndim):
                ranks = Ranks.of(parameter.device_mesh.get_group(mesh_axis), partial_sum.device)
                total = partial_sum.to(ranks.device)
                torch.distributed.all_reduce(total, group=ranks.group)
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
        moves = {axis: axis + 1 for axis in range(first_axis, parameter.ndim)}
        placements = _placements(parameter, moves)
        is_whole = all(placement.is_replicate() for placement in placements)
        return None if is_whole else (parameter.device_mesh, placements)


def row_norms(operand: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(operand, dim=-1, keepdim=True)
    return norms


def trust_ratio(numerator: Tensor, denominator: Tensor, otherwise: float = 1.0) -> Tensor:
    """The ratio, or `otherwise` where a zero would stall the weights for good or make them NaN."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, otherwise)


def zeros_along(parameter: Tensor, axes: Sequence[int], *lengths: int) -> Tensor:
    """State with these of the parameter's axes, sharded alike, and then whole ones so long."""
    shard = local(parameter)
    zeros = shard.new_zeros([*(shard.shape[a] for a in axes), *lengths], dtype=wide_dtype(shard))
    if not is_dtensor(parameter):
        return zeros
    placements = _placements(parameter, {axis: place for place, axis in enumerate(axes)})
    # Uneven shards do not tell the whole shape.
    whole = torch.empty([*(parameter.shape[a] for a in axes), *lengths], device="meta")
    return dtensor(zeros, parameter.device_mesh, placements, whole)


def _placements(parameter: DTensor, moves: Mapping[int, int]) -> list[Placement]:
    """Those of a tensor that has some of the parameter's axes, in the places that `moves` gives."""
    from torch.distributed.tensor import Replicate

    def moved(how: Any) -> Any:
        if getattr(how, "dim", None) not in moves:
            return Replicate()
        # FSDP2 over tensor parallelism shards one axis twice, and then has a `split_factor`.
        more = {"split_factor": how.split_factor} if hasattr(how, "split_factor") else {}
        return type(how)(moves[how.dim], **more)

    return [moved(placement) for placement in parameter.placements]
