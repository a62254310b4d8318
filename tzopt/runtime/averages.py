"""An exponential moving average of the dense weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tzopt.model.shards import fits, laid_out
from tzopt.model.wrappers import reshard
from tzopt.resolve.recipe import Averaging
from tzopt.stateful import Snapshot, Stateful


class MovingAverage(Stateful):
    """Kept in fp32 at least: in half precision a step of 0.001 would round to nothing."""

    def __init__(
        self, settings: Averaging, dense: Mapping[str, nn.Parameter], fsdp: Sequence[nn.Module]
    ) -> None:
        self._decay, self._dense, self._fsdp_modules = settings.decay, dense, fsdp
        self._averages = {
            name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
            for name, p in dense.items()
        }
        self._unstarted = set(dense)
        self.is_swapped_in = False

    def update(self) -> None:
        for name, parameter in self._dense.items():
            average = self._averages[name] = self._averages[name].to(parameter.device)
            if name in self._unstarted:
                average.copy_(parameter)
            else:
                average.lerp_(parameter.to(average.dtype), 1 - self._decay)
        self._unstarted.clear()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["ema_unstarted"] = sorted(self._unstarted)
        for name, average in self._averages.items():
            snapshot.entries.setdefault(name, {})["ema"] = average

    def check(self, snapshot: Snapshot) -> list[str]:
        saved = self._saved(snapshot)
        return [f"{name}.ema" for name in saved if not fits(saved[name], self._averages[name])]

    def load(self, snapshot: Snapshot) -> None:
        saved = self._saved(snapshot)
        for name, average in saved.items():
            self._averages[name].copy_(laid_out(average, self._averages[name]))
        self._unstarted = self._averages.keys() - saved.keys()

    def reset(self, names: Collection[str]) -> None:
        self._unstarted |= self._averages.keys() & names

    def _saved(self, snapshot: Snapshot) -> dict[str, Any]:
        if (unstarted := snapshot.manifest["ema_unstarted"]) is None:
            return {}
        kept = self._averages.keys() - {*unstarted, *snapshot.fresh}
        return {n: snapshot.entries.get(n, {}).get("ema") for n in self._averages if n in kept}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.is_swapped_in:
            yield
            return
        started = {p: self._averages[n] for n, p in self._dense.items() if n not in self._unstarted}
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
