"""Passing reported metrics on to the rules whose schedule is at a plateau."""

from __future__ import annotations

from dataclasses import astuple

from tzopt.catalog.plateau import Progress
from tzopt.diagnostics import listing
from tzopt.inventory import Successors
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.schedules import Schedules
from tzopt.step.stage import MicroBatch, Stage

_MOST_UPDATES_UNREPORTED = 10_000


class Plateaus(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._progress: dict[str, dict[str, Progress]] = {}
        """By the rule's name, and then by the place of the plateau among its phases."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.recipe.plateaus)

    def follow_model(self, successors: Successors) -> None:
        # Also those that have no parameter yet, or none on this rank.
        rules = self.run.recipe.rules
        self._schedules = {r.name: r.schedule for r in rules if r.schedule and r.plateaus}
        self._cut_rates()

    def report(self, metric: float) -> None:
        with Schedules.of(self.run).moving():
            for name, schedule in self._schedules.items():
                progress = self._progress.setdefault(name, {})
                place, part, t = schedule.part_at(self.run.clock.time(schedule))
                if part.spec.follows_reports and t >= part.warmup_size:
                    progress.setdefault(place, Progress()).note(metric, dict(part.arguments))
            self._cut_rates()

    def check_step(self, batch: MicroBatch) -> None:
        clock, updates = self.run.clock, self.run.recipe.updates
        patience = updates / 2 if updates else _MOST_UPDATES_UNREPORTED
        if not self._progress and (clock.epoch >= 2 or clock.updates >= patience):
            self.run.warn_once(
                "undriven",
                f"nothing has been reported so far, so the plateau of {listing(self._schedules)} "
                "cannot cut the rate",
                "call `optimizer.report(metric)` after each evaluation",
            )

    def save(self, snapshot: Snapshot) -> None:
        for group, saved in zip(self.run.groups, snapshot.groups, strict=True):
            if (progress := self._progress.get(group.planned.rule.name)) is not None:
                saved.values["plateaus"] = {
                    place: astuple(seen) for place, seen in progress.items()
                }

    def load(self, snapshot: Snapshot) -> None:
        self._progress, by_rule = {}, self.run.groups_by_rule()
        any_with_a_plateau = next((g for g in snapshot.groups if "plateaus" in g.values), None)
        for name in () if snapshot.restarts_schedules else self._schedules:
            names = (n for group in by_rule.get(name, ()) for n in self.run.names_in(group))
            saved = snapshot.group_of(names) or any_with_a_plateau
            if saved and "plateaus" in saved.values:
                places = saved.values["plateaus"].items()
                self._progress[name] = {place: Progress(*values) for place, values in places}
        self._cut_rates()

    def _cut_rates(self) -> None:
        cuts = {
            name: {place: seen.cuts for place, seen in self._progress.get(name, {}).items()}
            for name in self._schedules
        }
        Schedules.of(self.run).cut(cuts)
