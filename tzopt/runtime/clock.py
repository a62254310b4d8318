"""The one clock that every schedule follows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tzopt.diagnostics import warn
from tzopt.stateful import Snapshot, Stateful


@dataclass
class Clock(Stateful):
    updates: int = 0
    epoch: int = 0
    micro_batches: int = 0
    """Calls to `step()` since the last update."""
    steps: int = 0
    """Calls to `step()` in all."""
    epochs_are_driven: bool = False

    def time(self, by_epoch: bool) -> int:
        return self.epoch if by_epoch else self.updates

    def restart(self) -> None:
        self.updates = self.epoch = self.steps = 0

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest |= {"updates": self.updates, "epoch": self.epoch, "steps": self.steps}

    def load(self, snapshot: Snapshot) -> None:
        self.updates, self.epoch = snapshot.manifest["updates"], snapshot.manifest["epoch"]
        self.steps = snapshot.manifest["steps"]


class PassiveScheduler(LRScheduler):
    """For hosts that demand a scheduler. It reports the rates, and stepping it changes nothing."""

    def __init__(self, optimizer: Optimizer, clock: Clock, needs_epochs: bool) -> None:
        # Not the base's __init__, which would step the rates and patch the optimizer.
        self.optimizer, self._clock, self._needs_epochs = optimizer, clock, needs_epochs
        self._step_count = 0  # accelerate counts on it
        self.base_lrs = self.get_lr()

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return self._clock.updates

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_last_lr = get_lr

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_lr()

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self._needs_epochs and not self._clock.epochs_are_driven:
            self._needs_epochs = False
            warn(
                "a `by_epoch` schedule moves only with `optimizer.end_epoch()`, which no host "
                "calls: add `tzopt.TrainerCallback()` or `tzopt.LightningCallback()`, or call it"
            )

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
