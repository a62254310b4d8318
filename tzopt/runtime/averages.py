"""An exponential moving average of the dense weights, and of the buffers that go with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.model.batches import batches, copy_all, shards, wide_dtype, widened
from tzopt.model.shards import fits, laid_out
from tzopt.model.wrappers import unwrappings
from tzopt.resolve.recipe import Averaging
from tzopt.runtime.clock import Clock
from tzopt.runtime.inventory import Inventory
from tzopt.stateful import CheckpointError, Snapshot, Stateful

_SHOWING_AVERAGES: list[nn.Module] = []


def refuse_load_among_averages(model: nn.Module) -> None:
    if any(unwrappings(other)[-1] is unwrappings(model)[-1] for other in _SHOWING_AVERAGES):
        raise CheckpointError("leaving `averaged_weights()` would undo this load: load outside it")


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, wide_dtype(tensor), tensor.is_contiguous()


class MovingAverage(Stateful):
    """Kept in fp32 at least: in half precision a step of 0.001 would round to nothing."""

    def __init__(
        self,
        settings: Averaging,
        dense: Mapping[str, Tensor],
        masters: Mapping[Tensor, Tensor],
        inventory: Inventory,
        clock: Clock,
    ) -> None:
        self._settings, self._dense, self._masters = settings, dense, masters
        self._inventory, self._clock = inventory, clock
        self.varies = settings.varying_decay is not None
        self.updates = 0
        """Its own count, which the ramp follows, and a restart of the schedules leaves alone."""
        slots = inventory.floating_buffers() if settings.buffers else {}
        # The average of a mask's infinities would be NaN.
        self._buffers = {name: slot for name, slot in slots.items() if slot.get().isfinite().all()}
        self._averages = {
            name: tensor.detach().to(wide_dtype(tensor), copy=True)
            for name, tensor in self._live().items()
        }
        self._unstarted = set(self._averages)
        self.is_swapped_in = False

    def _live(self) -> dict[str, Tensor]:
        return {**self._dense, **{name: slot.get() for name, slot in self._buffers.items()}}

    def decay(self) -> float:
        """For the next update, before any ramp."""
        decay, schedule = self._settings.decay, self._settings.varying_decay
        return schedule.course(decay)(self._clock.time(schedule.by_epoch)) if schedule else decay

    @property
    def awaits_initial_weights(self) -> bool:
        return bool(self._unstarted) and self._settings.start == "INITIAL_WEIGHTS"

    def take_initial_weights(self) -> None:
        """Just before an update. Those of the buffers are from the build."""
        self._move({name: self._dense[name] for name in self._dense.keys() & self._unstarted}, 0)

    def update(self) -> None:
        self._move(self._live(), self._settings.ramped(self.decay(), self.updates))
        self.updates += 1

    def _move(self, live: Mapping[str, Tensor], decay: float) -> None:
        """An average that has not started copies its weights."""
        starting: dict[Tensor, Tensor] = {}
        moving: dict[Tensor, Tensor] = {}
        for name, tensor in live.items():
            source, average = self._masters.get(tensor, tensor), self._averages[name]
            if average.shape != source.shape:  # a buffer that its module has replaced
                average = torch.empty_like(source)
                self._unstarted.add(name)
            if _layout(average) != _layout(source):  # a host has moved or converted the model
                average = torch.empty_like(source, dtype=wide_dtype(source)).copy_(average)
            self._averages[name] = average
            (starting if name in self._unstarted else moving)[source] = average
        for batch in batches(starting):
            copy_all((starting[source] for source in batch), batch)
        for batch in batches(moving):
            averages = shards(moving[source] for source in batch)
            torch._foreach_lerp_(averages, widened(shards(batch)), 1 - decay)
        self._unstarted.clear()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["ema_unstarted"] = sorted(self._unstarted - self._buffers.keys())
        snapshot.manifest["ema_updates"] = self.updates
        for name in self._dense:
            snapshot.entries.setdefault(name, {})["ema"] = self._averages[name]
        for name in sorted(self._buffers.keys() - self._unstarted):
            snapshot.buffer_averages[name] = self._averages[name].cpu()

    def check(self, snapshot: Snapshot) -> list[str]:
        saved = self._saved(snapshot)
        return [f"{name}.ema" for name in saved if not fits(saved[name], self._averages[name])]

    def load(self, snapshot: Snapshot) -> None:
        saved = self._saved(snapshot)
        for name, average in saved.items():
            self._averages[name].copy_(laid_out(average, self._averages[name]))
        self._unstarted = self._averages.keys() - saved.keys()
        manifest = snapshot.manifest
        self.updates = manifest.get("ema_updates", manifest.get("updates", 0)) if saved else 0

    def reset(self, names: Collection[str]) -> None:
        for name, tensor in self._dense.items():
            if name in names:
                self._averages[name].copy_(tensor)  # for rows that a load leaves out
                self._unstarted.add(name)

    def _saved(self, snapshot: Snapshot) -> dict[str, Any]:
        if (unstarted := snapshot.manifest["ema_unstarted"]) is None:
            return {}
        kept = self._dense.keys() - {*unstarted, *snapshot.fresh}
        saved = {n: snapshot.entries.get(n, {}).get("ema") for n in self._dense if n in kept}
        buffers = {name: snapshot.buffer_averages.get(name) for name in self._buffers}
        return saved | {n: value for n, value in buffers.items() if fits(value, self._averages[n])}

    def by_name_in(self, module: nn.Module) -> dict[str, Tensor]:
        """The averages that have started, under the keys of a module's state dict."""
        started = {
            t: self._averages[n] for n, t in self._live().items() if n not in self._unstarted
        }
        live = module.state_dict(keep_vars=True).items()
        return {
            key: started[t].to(t.dtype) for key, t in live if isinstance(t, Tensor) and t in started
        }

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.is_swapped_in:
            yield
            return
        self._inventory.reshard()
        buffers = {slot: slot.get() for slot in self._inventory.buffers}
        before = {t: t.detach().clone() for t in (*self._dense.values(), *buffers.values())}
        started = {name: t for name, t in self._live().items() if name not in self._unstarted}
        try:
            self.is_swapped_in = True
            _SHOWING_AVERAGES.append(self._inventory.model)
            self._write({tensor: self._averages[name] for name, tensor in started.items()})
            yield
        finally:
            _SHOWING_AVERAGES.remove(self._inventory.model)
            self._inventory.reshard()
            self._write(before)
            for slot, tensor in buffers.items():
                slot.put_back(tensor)
            self.is_swapped_in = False

    @torch.no_grad()
    def _write(self, values: Mapping[Tensor, Tensor]) -> None:
        for tensor, value in values.items():
            tensor.copy_(value)
        torch.clear_autocast_cache()  # it has casts of the other weights
