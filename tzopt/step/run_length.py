"""A run that goes on past its schedules, or whose epochs never end."""

from __future__ import annotations

from tzopt.diagnostics import listing
from tzopt.resolve.rule import Rule
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.schedules import Schedules
from tzopt.step.stage import MicroBatch, Stage


class RunLength(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._overrun: set[str] = set()
        self._has_just_resumed = False
        self._needs_epochs = run.recipe.needs_epochs

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.recipe.schedules) or run.recipe.needs_epochs

    def check_step(self, batch: MicroBatch) -> None:
        clock, recipe = self.run.clock, self.run.recipe
        if self._needs_epochs and not (clock.epoch or clock.epochs_are_driven):
            self._check_epochs_end()
        if self._has_just_resumed:
            self._has_just_resumed = False
            self._check_schedules_go_on()
        for field, unit, length, count in (
            ("num_steps", "updates", recipe.updates, clock.updates),
            ("num_tokens", "tokens", recipe.written["num_tokens"] or None, clock.tokens),
            ("num_epochs", "epochs", recipe.epochs, clock.epoch),
        ):
            if length is not None and count >= length and field not in self._overrun:
                self._overrun.add(field)
                self._report_overrun(f"the run is past the {length} {unit} that `{field}` gives it")

    def load(self, snapshot: Snapshot) -> None:
        self._has_just_resumed = True

    def _check_epochs_end(self) -> None:
        steps, epochs, taken = self.run.recipe.steps, self.run.recipe.epochs, self.run.clock.steps
        if epochs is None and taken + 1 == steps:
            self._report_epoch_0("this is the last of `num_steps`")
        # In a run of two epochs, its last step is the last chance to say so.
        elif steps and epochs and epochs > 1 and taken >= min(2 * steps / epochs, steps - 1):
            waiting = [rule.name for rule in self._rules() if rule.needs_epochs]
            raise RuntimeError(
                f"by `num_steps` and `num_epochs` two epochs have passed, but "
                f"{listing(waiting) or 'the run'} is still in epoch 0: call "
                "`optimizer.end_epoch()` after each, or give the host `tzopt.TrainerCallback` or "
                "`tzopt.LightningCallback`"
            )

    def _check_schedules_go_on(self) -> None:
        """Yesterday's checkpoint has used up yesterday's schedule."""
        if ended := [rule.name for rule in self._rules() if self._has_ended(rule)]:
            self._overrun |= {"num_steps", "num_tokens", "num_epochs"}
            self.run.recipe.warn(
                "run-length",
                f"the schedule of {listing(ended)} was over when the checkpoint was saved, and is "
                f"at a rate of {self._rate(ended[0]):g}",
                "to begin it again and keep the moments, load with `restart_schedules=True`; to "
                "draw it out, lengthen the run",
            )

    def _has_ended(self, rule: Rule) -> bool:
        if (schedule := rule.schedule) is None or not rule.lr_scale:
            return False
        now, curve = self.run.clock.time(schedule), rule.curve()
        length = self.run.recipe.epochs if schedule.by_epoch else self.run.recipe.length
        is_past_run = length is not None and now >= length and schedule.fitted_part()
        stays_at_0 = any(map(curve, (0, now // 2))) and not any(map(curve, (now, 2 * now + 1)))
        return bool(is_past_run or stays_at_0)

    def _report_epoch_0(self, when: str) -> None:
        if waiting := [rule.name for rule in self._rules() if rule.needs_epochs]:
            message = f"{when}, and {listing(waiting)} is still in epoch 0"
            self.run.warn_once("undriven", message, "call `optimizer.end_epoch()`")

    def _report_overrun(self, over: str) -> None:
        if not self.run.clock.epoch and self.run.recipe.epochs:
            self._report_epoch_0(over)
        for rule in self._rules():
            if rule.schedule and rule.lr and rule.lr_scale and not self._rate(rule.name):
                message = f"{over}, and the rate of `{rule.name}` is 0"
                self.run.warn_once("run-length", message, f"raise `{rule.schedule.length_field}`")

    def _rules(self) -> list[Rule]:
        return [groups[0].planned.rule for groups in self.run.groups_by_rule().values()]

    def _rate(self, rule: str) -> float:
        return Schedules.of(self.run).current_rate(rule)
