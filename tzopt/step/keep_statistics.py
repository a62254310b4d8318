"""A batch with NaN has ruined such buffers as running statistics before `step()` can skip it."""

from __future__ import annotations

import torch
from torch import Tensor

from tzopt.inventory import Successors
from tzopt.model.batches import batches, copy_all, shards
from tzopt.model.copying import fill, fits
from tzopt.model.hooks import Hook
from tzopt.model.tensors import is_dtensor
from tzopt.model.wrappers import BufferSlot
from tzopt.resolve.recipe import is_running_statistic
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Skip, Stage, Update

# Observers and power iterations keep little. A larger buffer is rather a constant.
_MOST_VALUES = 2**14


class KeepStatistics(Stage):
    """It copies them at each update, and after a skip puts back the values that are not finite."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._copies: dict[BufferSlot, Tensor] = {}

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.checks_gradients and bool(_statistics(run))

    def follow_model(self, successors: Successors) -> None:
        earlier, self._names = self._copies, _statistics(self.run)
        self._copies = {
            slot: earlier[slot] if slot in earlier else _first_copy(slot) for slot in self._names
        }
        for module in {slot.module for slot in self._names} - {slot.module for slot in earlier}:
            module.register_load_state_dict_post_hook(Hook(self._copy_loaded))

    def _copy_loaded(self, module: torch.nn.Module, _: object) -> None:
        for slot in (BufferSlot(module, name) for name, _ in module.named_buffers(recurse=False)):
            if slot in self._copies:
                self._copies[slot] = slot.get().detach().clone()

    def finish(self, update: Update) -> None:
        if update.skip is Skip.SPIKE:  # a batch far off the usual has left its mark there too
            for slot, copy in self._copies.items():
                if is_running_statistic(slot.attribute) and _are_alike(slot.get(), copy):
                    copy_all([slot.get()], [copy])
        if update.skip:
            self.abandon()
            return
        copies = {}
        for slot, copy in self._copies.items():
            if _are_alike(live := slot.get(), copy):
                copies[live] = copy
            else:
                self._copies[slot] = live.detach().clone()
        for batch in batches(copies):
            copy_all((copies[live] for live in batch), batch)

    @torch.no_grad()
    def abandon(self) -> None:
        for slot, copy in self._copies.items():
            live, kept = shards([slot.get(), copy])
            live.copy_(_repaired(live, kept))

    def save(self, snapshot: Snapshot) -> None:
        if self.run.clock.micro_batches:  # this window may yet be skipped
            whole = {slot: copy for slot, copy in self._copies.items() if not is_dtensor(copy)}
            snapshot.tensors["statistics"] = {self._names[s]: c.cpu() for s, c in whole.items()}

    def load(self, snapshot: Snapshot) -> None:
        self._copies = {slot: _first_copy(slot) for slot in self._names}
        saved = snapshot.tensors.get("statistics", {})
        pairs = ((saved.get(name), self._copies[slot]) for slot, name in self._names.items())
        fill(pair for pair in pairs if fits(*pair))


def _statistics(run: Run) -> dict[BufferSlot, str]:
    return {
        slot: name
        for slot, name in run.inventory.floating_buffers().items()
        if is_running_statistic(name) or slot.get().numel() <= _MOST_VALUES
    }


def _first_copy(slot: BufferSlot) -> Tensor:
    """A norm that is new to us may have had the bad batch already, and then starts again."""
    live = slot.get().detach()
    if not is_running_statistic(slot.attribute):
        return live.clone()
    return _repaired(live, torch.full_like(live, slot.attribute == "running_var"))


def _are_alike(live: Tensor, copy: Tensor) -> bool:
    return (live.shape, live.device, live.dtype) == (copy.shape, copy.device, copy.dtype)


def _repaired(live: Tensor, kept: Tensor) -> Tensor:
    if live.shape != kept.shape or kept.is_meta:
        return live.detach().clone()
    return torch.where(live.isfinite(), live.detach(), kept.to(live))
