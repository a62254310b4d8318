"""Measuring and clipping the gradient of one update, over all ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzopt.model.shards import Spread, local
from tzopt.resolve.recipe import Clipping


class Gradients:
    """This rank's part of some gradients, to be measured over all ranks and changed in place."""

    def __init__(self) -> None:
        # A spread with no tensor here stays, since the other ranks wait for this one.
        self._parts: defaultdict[Spread, list[Tensor]] = defaultdict(list)
        self._devices: dict[Spread, torch.device] = {}

    def add(self, spread: Spread, device: torch.device, tensors: Sequence[Tensor]) -> None:
        self._parts[spread] += [tensor for tensor in map(local, tensors) if tensor.numel()]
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

    def clip(self, clipping: Clipping) -> None:
        limit = clipping.max_gradient
        if clipping.clipping_type == "norm":
            self.multiply((limit / (self.norm(clipping.norm_type) + 1e-6)).clamp(max=1.0))
        else:
            for tensor in self._tensors():
                tensor.clamp_(-limit, limit)
