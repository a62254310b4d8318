"""An exponential moving average of the dense weights, and of the buffers that go with them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.catalog.choices import AverageStart
from tzopt.inventory import Successors
from tzopt.model.batches import batches, copy_all, shards, wide_dtype, widened
from tzopt.model.copying import fill_over, fits, placed_like
from tzopt.model.hooks import Hook
from tzopt.model.tensors import plain_copy, unpacked
from tzopt.model.wrappers import BufferSlot, stages_of, unwrappings
from tzopt.snapshot import Snapshot
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update

_SHOWS_AVERAGES = "_tzopt_shows_averages"

Key = Tensor | BufferSlot


def shows_averages(model: nn.Module) -> bool:
    """Whether it is inside the `averaged_weights()` of any optimizer."""
    mark = _marks(model).get(_SHOWS_AVERAGES)
    return bool(mark and mark())


def _marks(model: nn.Module) -> dict[str, Any]:
    return vars(unwrappings(stages_of(model)[0])[-1])


class Average(Stage):
    """Kept in fp32 at least: in half precision a step of 0.001 would round to nothing."""

    needs_all_masters = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.recipe.averaging
        self._settings = run.recipe.averaging
        self._updates = 0
        """Its own count, which the ramp follows, and a restart of the schedules leaves alone."""
        self._averages: dict[Key, Tensor] = {}
        self._unstarted: set[Key] = set()
        self._masked: set[Tensor] = set()
        self._last_decay: float | None = None
        self.is_swapped_in = False
        self._hidden: dict[Tensor, Tensor] = {}
        """What the model had before the last swap."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.averaging is not None

    def follow_model(self, successors: Successors) -> None:
        slots = self.run.inventory.floating_buffers().items()
        self._buffers = {
            slot: name
            for slot, name in slots
            if self._settings.takes_buffer(name)
            # The average of a mask's infinities would be NaN.
            if slot in self._averages or slot.get().is_meta or slot.get().isfinite().all()
        }
        keys: dict[Any, Key] = {slot: slot for slot in self._buffers} | successors
        earlier = {keys[key]: average for key, average in self._averages.items() if key in keys}
        unstarted = {keys[key] for key in self._unstarted if key in keys}
        self._averages = {
            key: earlier[key] if key in earlier else plain_copy(tensor, wide_dtype(tensor))
            for key, tensor in self._live().items()
        }
        self._unstarted = unstarted & self._averages.keys()
        if not self._updates:  # else a newcomer has been frozen, and is its own average so far
            self._unstarted |= self._averages.keys() - earlier.keys()
        self._follow_pruning()
        self._await_first_pass()

    def _follow_pruning(self) -> None:
        """Making pruning permanent drops the mask that has hidden some of the average."""
        inventory, names = self.run.inventory, self.run.names
        traits = ChainMap(*inventory.traits_by_stage())
        as_written = {p: traits[inventory.trainable[p][0]].as_written for p in self.run.dense}
        # A parameter that a weight is computed from has another last name. PEFT changes the others.
        masked = {p for p in as_written if as_written[p].split(".")[-1] != names[p].split(".")[-1]}
        for parameter in (self._masked - masked).intersection(self.run.dense):
            self._averages[parameter].masked_fill_(parameter == 0, 0)
        self._masked = masked

    def _live(self) -> dict[Key, Tensor]:
        return {p: p for p in self.run.dense} | {slot: slot.get() for slot in self._buffers}

    @property
    def _starts_early(self) -> bool:
        return bool(self._unstarted) and self._settings.start is AverageStart.INITIAL_WEIGHTS

    def _await_first_pass(self) -> None:
        """Weights may be loaded after the build, and buffers have changed by the first step."""
        if self._starts_early and not self.hooks:
            modules = {slot.module for slot in self._buffers}
            self.hooks = [m.register_forward_pre_hook(Hook(self._start_buffers)) for m in modules]

    @torch.no_grad()
    def _start_buffers(self, module: nn.Module, _: object) -> None:
        if module.training:
            waiting = (slot for slot in self._buffers if slot in self._unstarted)
            self._move({slot: slot.get() for slot in waiting if slot.module is module}, {}, 0)

    def check_step(self, batch: MicroBatch) -> None:
        self.check_flush()

    def check_flush(self) -> None:
        if self.is_swapped_in:
            raise RuntimeError("`step()` inside `averaged_weights()` would train the averages")

    def prepare(self, update: Update) -> None:
        if self._starts_early and (dense := self.run.stage(DenseUpdate)):
            dense.precision.read_model(self.run.dense)
            waiting = {key: t for key, t in self._live().items() if key in self._unstarted}
            self._move(waiting, dense.precision.masters, 0)
        self.remove_hooks()

    def apply(self, update: Update) -> None:
        self._last_decay = self._decay()
        decay = self._settings.ramped(self._last_decay, self._updates)
        self._move(self._live(), update.masters, decay)
        self._updates += 1

    @torch.no_grad()
    def take_from_model(self) -> None:
        """For a host that has loaded saved averages into it."""
        self._unstarted = set(self._averages)
        self._move(self._live(), {}, 0)

    def _decay(self) -> float:
        """For the next update, before any ramp."""
        decay, schedule = self._settings.decay, self._settings.varying_decay
        return schedule.course(decay)(self.run.clock.time(schedule)) if schedule else decay

    def _move(
        self, live: Mapping[Key, Tensor], masters: Mapping[Tensor, Tensor], decay: float
    ) -> None:
        """An average that has not started copies its weights."""
        starting: dict[Tensor, Tensor] = {}
        moving: dict[Tensor, Tensor] = {}
        for key, tensor in live.items():
            source, average = unpacked(masters.get(tensor, tensor)), self._averages[key]
            if average.shape != source.shape:  # a buffer that its module has replaced
                average = torch.empty_like(source)
                self._unstarted.add(key)
            self._averages[key] = average = placed_like(average, source, wide_dtype(source))
            (starting if key in self._unstarted else moving)[source] = average
        for batch in batches(starting):
            copy_all((starting[source] for source in batch), batch)
        for batch in batches(moving):
            averages = shards(moving[source] for source in batch)
            torch._foreach_lerp_(averages, widened(shards(batch)), 1 - decay)
        self._unstarted -= live.keys()

    def metrics(self) -> dict[str, float]:
        if self._settings.varying_decay is None:
            return {}
        return {"decay/ema": self._decay() if self._last_decay is None else self._last_decay}

    def state_of(self, parameter: Tensor) -> Iterator[dict[str, Tensor]]:
        if parameter in self._averages:
            yield {"ema": self._averages[parameter]}

    def save(self, snapshot: Snapshot) -> None:
        if self.is_swapped_in:
            message = (
                "inside `averaged_weights()` the model has the averages: it will not resume exactly"
            )
            self.run.recipe.warn(
                "lost-state", message, "save outside it, or with `tzopt.save_checkpoint`"
            )
        names, unstarted = self.run.names, self._unstarted
        snapshot.values["ema_unstarted"] = sorted(
            names[p] for p in self.run.dense if p in unstarted
        )
        snapshot.values["ema_updates"] = self._updates
        for parameter in self.run.dense:
            snapshot.entries.setdefault(names[parameter], {})["ema"] = self._averages[parameter]
        started = (slot for slot in self._buffers if slot not in unstarted)
        if buffers := {self._buffers[slot]: self._averages[slot].cpu() for slot in started}:
            snapshot.tensors["ema"] = buffers

    def find_missing(self, snapshot: Snapshot) -> Iterator[str]:
        for parameter, average in self._saved(snapshot).items():
            name = self.run.names[parameter]
            if not fits(average, parameter, name in snapshot.grown):
                yield f"{name}.ema"

    def load(self, snapshot: Snapshot) -> None:
        live, of_buffers = self._live(), snapshot.tensors.get("ema", {})
        saved: dict[Key, Any] = dict(self._saved(snapshot).items())
        self._updates, self._last_decay = snapshot.values["ema_updates"] if saved else 0, None
        for slot, name in self._buffers.items():
            if fits(of_buffers.get(name), live[slot]):
                saved[slot] = of_buffers[name]
        for key, tensor in live.items():
            self._averages[key] = placed_like(self._averages[key], tensor, wide_dtype(tensor))
        fill_over(self._averages, saved, live)
        was_frozen = snapshot.fresh - snapshot.misfits.keys() if self._updates else set()
        thawed = {p for p in self.run.dense if self.run.names[p] in was_frozen}
        self._unstarted = live.keys() - saved.keys() - thawed
        self._await_first_pass()

    def _saved(self, snapshot: Snapshot) -> dict[Tensor, Any]:
        if "ema_unstarted" not in snapshot.values:
            return {}
        lacking = {*snapshot.values["ema_unstarted"], *snapshot.fresh}
        names = {p: name for p in self.run.dense if (name := self.run.names[p]) not in lacking}
        return {p: snapshot.entries.get(name, {}).get("ema") for p, name in names.items()}

    def _started(self) -> dict[Tensor, Tensor]:
        live = self._live().items()
        return {tensor: self._averages[key] for key, tensor in live if key not in self._unstarted}

    def by_name_in(self, module: nn.Module) -> dict[str, Tensor]:
        """The averages that have started, under the keys of a module's state dict."""
        started, live = self._started(), module.state_dict(keep_vars=True).items()
        return {
            key: started[t].to(t.dtype) for key, t in live if isinstance(t, Tensor) and t in started
        }

    def swapped_in(self) -> AbstractContextManager[None]:
        return self._swapped(to_averages=True)

    def swapped_out(self) -> AbstractContextManager[None]:
        """Inside, the model has the trained weights, even within `swapped_in`."""
        return self._swapped(to_averages=False)

    @contextmanager
    def _swapped(self, to_averages: bool) -> Iterator[None]:
        """Leaving undoes all that has happened to the weights and buffers inside."""
        if self.is_swapped_in == to_averages:
            yield
            return
        inventory, hidden = self.run.inventory, self._hidden
        inventory.reshard()
        buffers = {slot: slot.get() for slot in inventory.buffers}
        self._hidden = {t: t.detach().clone() for t in (*self.run.dense, *buffers.values())}
        try:
            self._mark(to_averages)
            _write(self._started() if to_averages else hidden)
            yield
        finally:
            self._mark(not to_averages)
            inventory.reshard()
            _write(self._hidden)
            for slot, tensor in buffers.items():
                slot.put_back(tensor)
            self._hidden = hidden

    def _mark(self, is_swapped_in: bool) -> None:
        self.is_swapped_in, marks = is_swapped_in, _marks(self.run.inventory.model)
        marks.pop(_SHOWS_AVERAGES, None)
        if is_swapped_in:
            marks[_SHOWS_AVERAGES] = Hook(lambda: True)  # a copy of the model is not marked


@torch.no_grad()
def _write(values: Mapping[Tensor, Tensor]) -> None:
    for tensor, value in values.items():
        tensor.copy_(value)
    torch.clear_autocast_cache()  # it has casts of the other weights
