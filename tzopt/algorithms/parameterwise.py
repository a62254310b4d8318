"""What AdaBelief and Adafactor share: the step loop, full-precision state, chunks and shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from tzopt.model.shards import is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Group = dict[str, Any]
State = dict[str, Tensor]
# One step's constants, by value, and its scratch memory, which reuse keeps in cache.
Workspace = dict[tuple[torch.device, torch.dtype, float | None], Tensor]

# Large enough to hide the cost of a call, small enough that several chunks stay in cache.
_CHUNK_ELEMENTS_PER_THREAD = 1 << 18


class ParameterwiseOptimizer(torch.optim.Optimizer):
    """An optimizer that updates each parameter on its own, in float32 or better.

    A subclass says what state it keeps in `_moments` and does its arithmetic in `_update`.
    """

    def initial_state(self, param: Tensor, group: Group) -> State:
        """Return the state of `param` before its first update, without storing it."""
        step = torch.zeros((), dtype=torch.int64, device="cpu")
        return {"step": step, **self._moments(param, group)}

    def _moments(self, param: Tensor, group: Group) -> State:
        """Return the running averages that `param` needs, at zero."""
        raise NotImplementedError

    def _update(
        self,
        param: Tensor,
        grad: Tensor,
        moments: State,
        step: int,
        group: Group,
        workspace: Workspace,
    ) -> None:
        """Apply update number `step`, from 1. `grad` and `moments` are this rank's shards."""
        raise NotImplementedError

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update_all()
        return loss

    def _update_all(self) -> None:
        # Every gradient is checked first, so that a refused step changes nothing.
        pending = [
            (param, self._checked_gradient(param, param.grad), group)
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
        ]
        workspace: Workspace = {}
        for param, grad, group in pending:
            state = self.state[param]
            if not state:
                state.update(self.initial_state(param, group))
            step = int(state["step"]) + 1
            state["step"].fill_(step)
            if param.numel() > 0:
                moments = {name: local(value) for name, value in state.items() if name != "step"}
                self._update(param, grad, moments, step, group, workspace)

    def _checked_gradient(self, param: Tensor, grad: Tensor) -> Tensor:
        name, shape = type(self).__name__, tuple(param.shape)
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{name} cannot use the sparse gradient of the parameter of shape {shape}: "
                "build its embedding with sparse=False, or give it a sparse optimizer"
            )
        if grad.is_complex():
            raise RuntimeError(
                f"{name} cannot update the complex parameter of shape {shape}: "
                "store it as torch.view_as_real does"
            )
        if is_dtensor(param) and is_dtensor(grad) and grad.placements != param.placements:
            # Tensor parallelism can leave a gradient as partial sums.
            grad = grad.redistribute(placements=param.placements)
        return local(grad)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state at full precision; torch's would round it to the weights'."""
        saved: dict[Tensor, State] = {}

        def withhold(_: torch.optim.Optimizer, loading: dict[str, Any]) -> dict[str, Any]:
            keys = chain.from_iterable(group["params"] for group in loading["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            # If the two differ in length, torch says so next.
            for key, param in zip(keys, params, strict=False):
                if key in loading["state"]:
                    saved[param] = loading["state"][key]
            return {**loading, "state": {}}

        def restore(_: torch.optim.Optimizer) -> None:
            for param, state in saved.items():
                self.state[param] = {
                    name: value.to("cpu", torch.int64, copy=True)
                    if name == "step"
                    else value.to(param.device, working_dtype(param), copy=True)
                    for name, value in state.items()
                }

        # As the innermost hooks, so that the user's own see the state on both sides.
        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)


class Chunks:
    """A cut along the first axis, so that several passes over a chunk read main memory once.

    A tensor on an accelerator is not cut: the extra launches would cost more than the cache saves.
    """

    def __init__(self, like: Tensor, workspace: Workspace) -> None:
        threads, share = torch.get_num_threads(), _CHUNK_ELEMENTS_PER_THREAD
        self.whole = not like.is_cpu or like.numel() <= threads * share
        chunk = like if self.whole else like[: threads * (share // like[0].numel()) or 1]
        kind = like.device, working_dtype(like), None
        if kind not in workspace:
            workspace[kind] = like.new_empty(0, dtype=working_dtype(like))
        # `resize_` keeps the memory unless it must grow.
        self._shape, self._scratch = like.shape, workspace[kind].resize_(chunk.shape)
        self._workspace = workspace

    def constant(self, value: float) -> Tensor:
        """Return `value` as a tensor. Converting a float costs more than a small operation."""
        key = self._scratch.device, self._scratch.dtype, value
        if key not in self._workspace:
            self._workspace[key] = self._scratch.new_tensor(value)
        return self._workspace[key]

    def of(self, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """Return, chunk by chunk, scratch space (always the same) and a view of each tensor.

        A tensor need only broadcast to the shape that was cut.
        """
        if self.whole:
            return [(self._scratch, *tensors)]
        scratch, rows = self._scratch, self._scratch.shape[0]
        *full, last = zip(*(t.expand(self._shape).split(rows) for t in tensors), strict=True)
        return [*((scratch, *views) for views in full), (scratch[: len(last[0])], *last)]


def working_dtype(param: Tensor) -> torch.dtype:
    """Return the dtype of state and arithmetic: that of `param`, but at least float32."""
    return torch.promote_types(param.dtype, torch.float32)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`, without the cost of that call where it would do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@contextmanager
def widened(weights: Tensor) -> Iterator[Tensor]:
    """Lend `weights` in the working dtype, so that half precision rounds once per update."""
    wide = cast(weights, working_dtype(weights))
    yield wide
    if wide is not weights:
        weights.copy_(wide)


def zeros_like(param: Tensor, *, without: int | None = None) -> Tensor:
    """Return zeros in the working dtype, shaped and sharded as `param`, less axis `without`."""
    if without is None:
        return torch.zeros_like(param, dtype=working_dtype(param))

    dropped = without % param.ndim
    kept = [axis for axis in range(param.ndim) if axis != dropped]
    shard = local(param)
    zeros = shard.new_zeros([shard.shape[axis] for axis in kept], dtype=working_dtype(param))
    if not is_dtensor(param):
        return zeros

    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = list(param.placements)
    for mesh_axis, sharded in enumerate(_sharded_axes(param)):
        if sharded is not None and sharded >= dropped:
            placements[mesh_axis] = Replicate() if sharded == dropped else Shard(sharded - 1)
    # Uneven shards do not tell the whole shape.
    whole = torch.empty([param.shape[axis] for axis in kept], device="meta")
    return DTensor.from_local(
        zeros, param.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def sum_over_shards(partial: Tensor, param: Tensor, *, axis: int | None = None) -> Tensor:
    """Complete, in place, a sum that this rank took along `axis` of `param`, or over all of it."""
    if is_dtensor(param):
        for mesh_axis, sharded in enumerate(_sharded_axes(param)):
            if sharded is not None and (axis is None or sharded == axis % param.ndim):
                torch.distributed.all_reduce(partial, group=param.device_mesh.get_group(mesh_axis))
    return partial


def norm_over_shards(shard: Tensor, param: Tensor) -> Tensor:
    """Return the 2-norm of a tensor that is sharded as `param`, from this rank's part of it."""
    norm: Tensor = torch.linalg.vector_norm(shard)
    return sum_over_shards(norm.square_(), param).sqrt_() if is_dtensor(param) else norm


def _sharded_axes(param: DTensor) -> list[int | None]:
    """Return, for each axis of the device mesh, the axis of `param` that it splits."""
    return [getattr(placement, "dim", None) for placement in param.placements]
