"""Dynamic loss scaling, by the rule of torch's `GradScaler`.

That class cannot see the gradients of sharded tables, nor agree on an overflow across ranks.
"""

from __future__ import annotations

import torch

from tzopt.resolve.recipe import LossScaling
from tzopt.stateful import Snapshot, Stateful


class LossScale(Stateful):
    def __init__(self, settings: LossScaling) -> None:
        self._settings = settings
        self.scale, self.good_updates = settings.init_scale, 0
        self.was_applied = self._scales_gradients = False

    @property
    def is_at_floor(self) -> bool:
        return self.scale <= self._settings.min_scale

    def scale_gradient(self, of_loss: torch.Tensor) -> torch.Tensor:
        """For a loop that cannot call `scale`, unless the model has."""
        if self.was_applied and not self._scales_gradients:
            return of_loss
        self.was_applied = self._scales_gradients = True
        return of_loss * self.scale

    def record(self, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed:
            floor = min(self._settings.min_scale, self.scale)
            self.scale = max(self.scale * self._settings.backoff_factor, floor)
        elif self.good_updates >= self._settings.growth_interval:
            grown = self.scale * self._settings.growth_factor
            self.scale = grown if grown <= torch.finfo(torch.float32).max else self.scale
            self.good_updates = 0

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["loss_scale"] = [self.scale, self.good_updates]

    def load(self, snapshot: Snapshot) -> None:
        if saved := snapshot.manifest["loss_scale"]:
            scale, self.good_updates = saved
            start = self._settings.init_scale
            is_edited = float(snapshot.manifest["run_settings"]["grad_scaler.init_scale"]) != start
            self.scale = start if is_edited else max(scale, min(self._settings.min_scale, start))
