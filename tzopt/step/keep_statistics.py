"""A batch with NaN has ruined the norms' running statistics before `step()` can skip it."""

from __future__ import annotations

import torch

from tzopt.inventory import Successors
from tzopt.model.batches import batches, copy_all, shards
from tzopt.model.wrappers import BufferSlot
from tzopt.resolve.recipe import is_running_statistic
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class KeepStatistics(Stage):
    """It copies them at each update, and after a skip puts back those that are not finite."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.checks_gradients and bool(_statistics(run))

    def follow_model(self, successors: Successors) -> None:
        self._copies = {slot: slot.get().clone() for slot in _statistics(self.run)}

    def load(self, snapshot: Snapshot) -> None:
        self.follow_model({})

    def finish(self, update: Update) -> None:
        if update.skip:
            self.abandon()
            return
        copies = {slot.get(): copy for slot, copy in self._copies.items()}
        if any(live.shape != copy.shape for live, copy in copies.items()):
            self.follow_model({})
            return
        for batch in batches(copies):
            copy_all((copies[live] for live in batch), batch)

    @torch.no_grad()
    def abandon(self) -> None:
        for slot, copy in self._copies.items():
            live, kept = shards([slot.get(), copy])
            if live.shape == kept.shape:
                live.copy_(torch.where(live.isfinite(), live, kept.to(live)))


def _statistics(run: Run) -> list[BufferSlot]:
    buffers = run.inventory.floating_buffers().items()
    return [slot for slot, name in buffers if is_running_statistic(name)]
