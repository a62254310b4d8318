"""Dense gradients over a window of micro-batches."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Accumulator:
    """Hosts zero and unscale `.grad`, so the sums are kept apart from it."""

    def __init__(self) -> None:
        self.sums: dict[nn.Parameter, Tensor] = {}

    def take(self, parameters: Iterable[nn.Parameter], unscale: float) -> None:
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
