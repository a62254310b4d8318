"""An exponential moving average of the dense weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from tzopt.runtime.survey import reshard


class MovingAverage:
    """Kept in fp32 at least: in half precision a step of 0.001 would round to nothing."""

    def __init__(
        self, decay: float, parameters: Sequence[nn.Parameter], fsdp_modules: Sequence[nn.Module]
    ) -> None:
        self._decay, self._fsdp_modules = decay, fsdp_modules
        self.averages = {
            p: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
            for p in parameters
        }
        self.unstarted = set(parameters)
        self.is_swapped_in = False

    def update(self) -> None:
        for parameter, average in self.averages.items():
            if average.device != parameter.device:
                average = self.averages[parameter] = average.to(parameter.device)
            if self.unstarted and parameter in self.unstarted:
                average.copy_(parameter)
            else:
                average.lerp_(parameter.to(average.dtype), 1 - self._decay)
        self.unstarted.clear()

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.is_swapped_in:
            yield
            return
        started = {p: average for p, average in self.averages.items() if p not in self.unstarted}
        weights = {parameter: parameter.detach().clone() for parameter in started}
        self._write(started, is_average=True)
        try:
            yield
        finally:
            self._write(weights, is_average=False)

    @torch.no_grad()
    def _write(self, values: dict[nn.Parameter, torch.Tensor], is_average: bool) -> None:
        for module in self._fsdp_modules:
            reshard(module)
        for parameter, value in values.items():
            parameter.copy_(value)
        self.is_swapped_in = is_average
