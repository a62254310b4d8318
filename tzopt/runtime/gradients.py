"""From backward passes to the gradient of one update: accumulation, loss scaling and clipping."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tzopt.protos.train_pb2 import GradClipping, GradScaler
from tzopt.runtime.survey import is_distributed

Spread = tuple[ProcessGroup, ...]
"""The groups of ranks over which a tensor is split; none where each rank has all of it."""


def spread_of(parameter: Any) -> Spread:
    if not is_distributed(parameter):
        return ()
    mesh, placements = parameter.device_mesh, enumerate(parameter.placements)
    return tuple(mesh.get_group(dim) for dim, how in placements if not how.is_replicate())


class Gradients:
    """This rank's part of some gradients, to be measured over all ranks and changed in place."""

    def __init__(self) -> None:
        # A spread with no tensor here stays, since the other ranks wait for this one.
        self._parts: defaultdict[Spread, list[Tensor]] = defaultdict(list)
        self._devices: dict[Spread, torch.device] = {}

    def add(self, spread: Spread, device: torch.device, tensors: Sequence[Any]) -> None:
        local = (t.to_local() if is_distributed(t) else t for t in tensors)
        self._parts[spread] += [tensor for tensor in local if tensor.numel()]
        self._devices.setdefault(spread, device)

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensors in self._parts.values() for tensor in tensors]

    def multiply(self, factor: float | Tensor) -> None:
        by_device = defaultdict(list)
        for tensor in self._tensors():
            by_device[tensor.device].append(tensor)
        for device, tensors in by_device.items():
            torch._foreach_mul_(
                tensors, factor.to(device) if isinstance(factor, Tensor) else factor
            )

    def norm(self, order: float) -> Tensor:
        norms = [self._norm(spread, order) for spread in self._parts] or [torch.zeros(())]
        norm: Tensor = torch.linalg.vector_norm(torch.stack([n.to(norms[0]) for n in norms]), order)
        return norm

    def _norm(self, spread: Spread, order: float) -> Tensor:
        # The norm of finite halves may overflow a half.
        tensors = [
            t if t.element_size() > 2 else torch.linalg.vector_norm(t, order, dtype=torch.float32)
            for t in self._parts[spread]
        ]
        norm = nn.utils.get_total_norm(tensors, order).to(self._devices[spread])
        if not spread:
            return norm
        # Gathered rather than reduced: a maximum over ranks may lose a NaN, and a power overflow.
        norm = norm.float()
        for ranks in spread:
            norms = [torch.empty_like(norm) for _ in range(ranks.size())]
            dist.all_gather(norms, norm, ranks)
            norm = torch.linalg.vector_norm(torch.stack(norms), order)
        return norm

    def are_finite(self) -> bool:
        return bool(self.norm(math.inf).isfinite())

    def clip(self, clipping: GradClipping) -> None:
        limit = clipping.max_gradient
        if clipping.clipping_type.lower() == "norm":
            self.multiply((limit / (self.norm(clipping.norm_type) + 1e-6)).clamp(max=1.0))
        else:
            for tensor in self._tensors():
                tensor.clamp_(-limit, limit)


class Accumulator:
    """Dense gradients over a window. Hosts zero and unscale `.grad`, so they are kept apart."""

    def __init__(self) -> None:
        self.sums: dict[nn.Parameter, Tensor] = {}

    def take(self, parameters: Sequence[nn.Parameter], unscale: float) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if parameter in self.sums:
                self.sums[parameter].add_(gradient, alpha=unscale)
            else:
                dtype = torch.promote_types(gradient.dtype, torch.float32)
                self.sums[parameter] = gradient.to(dtype) * unscale
            parameter.grad = None

    def hand_back(self) -> None:
        while self.sums:
            parameter, total = self.sums.popitem()
            parameter.grad = total.to(parameter.dtype)


class LossScale:
    """Dynamic loss scaling, by the rule of torch's `GradScaler`.

    That class cannot see the gradients of sharded tables, nor agree on an overflow across ranks.
    """

    def __init__(self, settings: GradScaler) -> None:
        self._settings = settings
        self.scale, self.good_updates = settings.init_scale, 0
        self.was_applied = False

    def record(self, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed:
            self.scale *= self._settings.backoff_factor
        elif self.good_updates >= self._settings.growth_interval:
            grown = self.scale * self._settings.growth_factor
            self.scale = grown if grown <= torch.finfo(torch.float32).max else self.scale
            self.good_updates = 0
