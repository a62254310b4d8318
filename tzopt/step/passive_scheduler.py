"""`optimizer.scheduler`, for hosts that demand one."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tzopt.step.run import Run


class PassiveScheduler(LRScheduler):
    """It reports the rates, and stepping it changes nothing."""

    def __init__(self, optimizer: Optimizer, run: Run) -> None:
        # Not the base's __init__, which would step the rates and patch the optimizer.
        self.optimizer, self._run = optimizer, run
        self._needs_epochs = run.recipe.needs_epochs
        self._step_count = 0  # accelerate counts on it
        self.base_lrs = self.get_lr()

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return self._run.clock.updates

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_last_lr = get_lr

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_lr()

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self._needs_epochs and not self._run.clock.epochs_are_driven:
            self._run.warn_once(
                "undriven",
                "a `by_epoch` schedule moves only with `end_epoch()`, which no host calls",
                "add `tzopt.TrainerCallback()` or `tzopt.LightningCallback()`, or call it",
            )

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
