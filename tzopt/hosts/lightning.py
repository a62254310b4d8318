"""Lightning, under either of its names."""

from __future__ import annotations

import math
import sys
from typing import Any

from tzopt.hosts.agreement import Setting, check_host, ours_among
from tzopt.runtime.step import flush_epoch, reach_epoch

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class LightningCallback(Callback):
    """Advances `by_epoch` schedules, and refuses `Trainer` arguments that fight the config."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        accumulation = Setting("accumulate_grad_batches", trainer.accumulate_grad_batches)
        clipping = Setting("gradient_clip_val", trainer.gradient_clip_val)
        steps = trainer.estimated_stepping_batches
        is_known = math.isfinite(steps) and steps > 0 and module.automatic_optimization
        for parts in ours_among(trainer.optimizers):
            check_host(parts, accumulation, clipping, steps if is_known else None)
            reach_epoch(parts, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Not at the end of the epoch, which comes after its validation.
        if trainer.is_last_batch:
            for parts in ours_among(trainer.optimizers):
                flush_epoch(parts)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        for parts in ours_among(trainer.optimizers):
            reach_epoch(parts, trainer.current_epoch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if trainer.max_steps < 0:  # else the last epoch may have been cut short
            self.on_train_epoch_start(trainer, module)
