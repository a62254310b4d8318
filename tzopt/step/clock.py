"""The one clock that every schedule follows."""

from __future__ import annotations

from dataclasses import dataclass

from tzopt.catalog.choices import ScheduleUnit
from tzopt.catalog.schedule import Schedule
from tzopt.resolve.rule import Rule
from tzopt.snapshot import Snapshot


@dataclass
class Clock:
    updates: int = 0
    epoch: int = 0
    steps: int = 0
    """Calls to `step()` in all."""
    micro_batches: int = 0
    """Calls to `step()` since the last update."""
    left_over: int = 0
    """Those of them from before the schedules were restarted. They make this window longer."""
    tokens: int = 0
    """Those of the updates so far, if the schedules count them."""
    is_updating: bool = False
    skipped: int = 0
    skipped_in_a_row: int = 0
    earlier_updates: int = 0
    """Those before the schedules were last restarted."""
    epochs_are_driven: bool = False

    @property
    def seed(self) -> int:
        """For the random draws of the next update. It never repeats."""
        return self.earlier_updates + self.updates

    def time(self, schedule: Schedule | None) -> int:
        """Its `t`, for the update that is under way or else for the next."""
        if schedule and schedule.by_epoch:
            return self.epoch
        unit = schedule and schedule.unit
        if unit is ScheduleUnit.STEPS:
            return self.steps - self.is_updating
        return self.tokens if unit is ScheduleUnit.TOKENS else self.updates

    def freezes(self, rule: Rule) -> bool:
        """Whether the rule is in its `frozen_updates` or `frozen_epochs`."""
        return self.updates < rule.frozen_updates or self.epoch < rule.frozen_epochs

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values |= {
            "updates": self.updates,
            "epoch": self.epoch,
            "steps": self.steps,
            "skipped_updates": [self.skipped, self.skipped_in_a_row],
            "earlier_updates": self.earlier_updates,
        }
        if self.micro_batches:
            snapshot.values["window"] = {
                "micro_batches": self.micro_batches,
                "left_over": self.left_over,
            }

    def load(self, snapshot: Snapshot) -> None:
        values = snapshot.values
        self.updates, self.epoch, self.steps = values["updates"], values["epoch"], values["steps"]
        self.skipped, self.skipped_in_a_row = values.get("skipped_updates", (0, 0))
        self.earlier_updates = values.get("earlier_updates", 0)
        self.tokens = values.get("tokens", 0)
        window = values.get("window", {})
        self.micro_batches = window.get("micro_batches", 0)
        self.left_over = window.get("left_over", 0)
        if snapshot.restarts_schedules:
            self.left_over = self.micro_batches
            self.earlier_updates += self.updates
            self.updates = self.epoch = self.steps = self.tokens = 0
