"""Passing reported metrics on to the rules whose schedule is at a plateau."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple

from tzopt.catalog.plateau import Progress
from tzopt.diagnostics import listing, warn
from tzopt.resolve.recipe import Recipe
from tzopt.runtime.clock import Clock
from tzopt.runtime.groups import RuleGroups
from tzopt.stateful import Snapshot, Stateful

_MOST_UPDATES_UNREPORTED = 10_000


class Plateaus(Stateful):
    def __init__(self, recipe: Recipe, rules: Mapping[str, RuleGroups], clock: Clock) -> None:
        self._rules = {name: own for name, own in rules.items() if own.rule.plateaus}
        self._clock, self._updates = clock, recipe.updates
        self._progress: dict[str, dict[str, Progress]] = {}
        """By the rule's name, and then by the place of the plateau among its phases."""
        self._has_warned = False

    def report(self, metric: float) -> None:
        if not (self._rules or self._has_warned):
            self._has_warned = True
            warn("`report` does nothing, since the config has no `plateau_learning_rate`")
        for name, own in self._rules.items():
            schedule, progress = own.rule.schedule, self._progress.setdefault(name, {})
            assert schedule
            place, part, t = schedule.part_at(self._clock.time(schedule.by_epoch))
            if part.spec.follows_reports and t >= part.warmup_size:
                progress.setdefault(place, Progress()).note(metric, dict(part.arguments))
        self._cut_rates()

    def check_is_fed(self) -> None:
        if self._progress or self._has_warned or not self._rules:
            return
        patience = self._updates / 2 if self._updates else _MOST_UPDATES_UNREPORTED
        if self._clock.epoch >= 2 or self._clock.updates >= patience:
            self._has_warned = True
            warn(
                f"nothing has been reported so far, so the plateau of {listing(self._rules)} "
                "cannot cut the rate: call `optimizer.report(metric)` after each evaluation"
            )

    def restart(self) -> None:
        self._progress = {}
        self._cut_rates()

    def save(self, snapshot: Snapshot) -> None:
        if self._rules:
            snapshot.manifest["plateaus"] = {
                name: {place: astuple(progress) for place, progress in own.items()}
                for name, own in self._progress.items()
            }

    def load(self, snapshot: Snapshot) -> None:
        self._progress = {
            name: {place: Progress(*values) for place, values in own.items()}
            for name, own in snapshot.manifest.get("plateaus", {}).items()
        }
        self._cut_rates()

    def _cut_rates(self) -> None:
        for name, own in self._rules.items():
            own.cut({place: seen.cuts for place, seen in self._progress.get(name, {}).items()})
