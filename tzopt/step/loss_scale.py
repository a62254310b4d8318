"""Dynamic loss scaling, by the rule of torch's `GradScaler`.

That class cannot see the gradients of sharded tables, nor agree on an overflow across ranks.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from tzopt.distributed.layout import largest
from tzopt.resolve.recipe import LossScaling
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Skip, Stage, Update
from tzopt.tables.pipelines import as_plain_loss, scale_in_pipelines


class LossScale(Stage):
    closure_obstacle = "`grad_scaler`"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.recipe.loss_scaling
        self._settings = run.recipe.loss_scaling
        self.scale, self._good_updates = self._settings.init_scale, 0
        self._was_applied = self._scales_in_pipeline = False
        if "torchrec" in sys.modules:
            scale_in_pipelines(run.inventory.model, self._scaled_for_pipeline)

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.loss_scaling is not None

    def scaled(self, loss: Tensor) -> Tensor:
        self._was_applied = True
        return as_plain_loss(loss).to(torch.promote_types(loss.dtype, torch.float32)) * self.scale

    def _scaled_for_pipeline(self, loss: Tensor) -> Tensor:
        """Unless the model has called `scale` itself."""
        if self._was_applied and not self._scales_in_pipeline:
            return loss
        self._scales_in_pipeline = True
        return self.scaled(loss)

    def check_step(self, batch: MicroBatch) -> None:
        # Only the last stage of a pipeline has a loss.
        if not largest([self._was_applied], self.run.layout.stages)[0]:
            raise RuntimeError(
                "the config has a `grad_scaler`, but this step's loss was not scaled: call "
                "`optimizer.scale(loss).backward()`, or remove it and let the host scale"
            )
        self._was_applied = False

    def prepare(self, update: Update) -> None:
        update.divisor *= self.scale
        update.overflowed = self.scale > self._settings.min_scale

    def finish(self, update: Update) -> None:
        settings = self._settings
        if update.skip is Skip.NONFINITE:
            floor = min(settings.min_scale, self.scale)
            self.scale, self._good_updates = max(self.scale * settings.backoff_factor, floor), 0
        elif not update.skip:
            self._good_updates += 1
        if self._good_updates >= settings.growth_interval:
            grown = self.scale * settings.growth_factor
            self.scale = grown if grown <= torch.finfo(torch.float32).max else self.scale
            self._good_updates = 0

    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self.scale}

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["loss_scale"] = [self.scale, self._good_updates, self._settings.init_scale]

    def load(self, snapshot: Snapshot) -> None:
        self.scale = _scale_after_load(self._settings, snapshot)
        self._good_updates = snapshot.values.get("loss_scale", (1, 0))[1]


def _scale_after_load(settings: LossScaling, snapshot: Snapshot) -> float:
    start = settings.init_scale
    scale, _, old_start = snapshot.values.get("loss_scale", (start, 0, start))
    return float(max(scale, min(settings.min_scale, start)) if old_start == start else start)


def rescaling(run: Run, snapshot: Snapshot) -> float:
    """What brings the gradients of a saved window to the scale that the run goes on with."""
    settings = run.recipe.loss_scaling
    scale = _scale_after_load(settings, snapshot) if settings else 1.0
    return scale / float(snapshot.values.get("loss_scale", [1])[0])
