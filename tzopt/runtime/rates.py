"""The one clock, and the rates that follow it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tzopt.config.diagnostics import warn
from tzopt.plan.rules import Rule

Group = dict[str, Any]

NOT_OPTIONS = ("params", "param_names", "name", "manifest")


def options_of(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_OPTIONS}


@dataclass
class Clock:
    updates: int = 0
    epoch: int = 0
    micro_batches: int = 0
    """Calls to `step()` since the last update."""
    epochs_are_driven: bool = False


class Rate:
    """One rule's rate, in each of its parameter groups."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.groups: list[Group] = []
        self.by_epoch = rule.schedule is not None and rule.schedule.by_epoch
        self._curve = rule.curve()
        self._scheduled = self._curve(0)
        self._has_warned = False

    def new_group(self, name: str, params: list[Any]) -> Group:
        self.groups.append({"params": params, "name": name, "lr": self._scheduled})
        return self.groups[-1]

    def follow(self, clock: Clock) -> None:
        """Set the next update's rate. With no schedule, the groups are the user's to write."""
        if self.rule.schedule:
            self._scheduled = self._curve(clock.epoch if self.by_epoch else clock.updates)
            for group in self.groups:
                group["lr"] = self._scheduled

    def current(self) -> float:
        """The next update's rate, after undoing any write that the schedule overrules."""
        for group in self.groups if self.rule.schedule else ():
            if group["lr"] != self._scheduled:
                group["lr"] = self._scheduled
                self._warn_of_write()
        return float(self.groups[0]["lr"])

    def _warn_of_write(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"something wrote the rate of `{self.rule.name}`, but its schedule overrules that. "
                "To use a scheduler of your own, remove the schedule from the config; a host that "
                "demands a scheduler should get `optimizer.scheduler`"
            )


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
