"""Keeping each rule's parameter groups at the values of its curves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import config_error, listing
from tzopt.groups import LiveGroup
from tzopt.inventory import Successors
from tzopt.model.param_groups import ParamGroup, options_of, set_option
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update

_BETAS = ("beta1", "beta2")


class Schedules(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rules: dict[str, _RuleCurves] = {}
        self._cuts: dict[str, Mapping[str, int]] = {}
        self._last_settings: dict[str, float | Tensor] = {}

    @staticmethod
    def of(run: Run) -> Schedules:
        """Every run has one."""
        schedules = run.stage(Schedules)
        assert schedules
        return schedules

    def follow_model(self, successors: Successors) -> None:
        for name, groups in self.run.groups_by_rule().items():
            if name not in self._rules:
                self._rules[name] = _RuleCurves(self.run, groups)
                self._rules[name].cut(self._cuts.get(name, {}))
            self._rules[name].groups = groups
        self._follow_outside_scheduler()
        self.follow_clock()

    def _follow_outside_scheduler(self) -> None:
        """A group that only a thaw has brought about starts where the scheduler has the others."""
        first, *others = (group.options for group in self.run.groups)
        for group, options in zip(self.run.groups[1:], others, strict=True):
            is_new = first.get("initial_lr") and "initial_lr" not in options
            if is_new and not group.planned.rule.is_callers:
                options["initial_lr"] = options["lr"]
                options["lr"] = options["lr"] * first["lr"] / first["initial_lr"]

    def follow_clock(self) -> None:
        for rule in self._rules.values():
            rule.follow_clock()

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Around a change of the clock or of a curve, between updates."""
        self.learning_rates()  # which reports a write before it is overwritten
        yield
        self.follow_clock()

    @contextmanager
    def yielding_rates(self) -> Iterator[None]:
        """For a host's sweep of rates, whose scheduler overrules the curves and then goes away."""
        rules = list(self._rules.values())
        for rule in rules:
            rule.yields_rate = True
        try:
            yield
        finally:
            for rule in rules:
                rule.yields_rate = False
            for options in self.run.param_groups:
                options.pop("initial_lr", None)
            self.follow_clock()

    def cut(self, rule: str, cuts: Mapping[str, int]) -> None:
        self._cuts[rule] = cuts
        if rule in self._rules:
            self._rules[rule].cut(cuts)

    def current_rate(self, rule: str) -> float:
        return self._rules[rule].current_rate()

    def learning_rates(self) -> dict[str, float]:
        return {name: rule.current_rate() for name, rule in self._rules.items()}

    def _settings(self) -> dict[str, float | Tensor]:
        """Each rate of the next update, and each other setting that follows a curve."""
        found = {f"lr/{name}": rule.rate_to_log() for name, rule in self._rules.items()}
        for name, rule in self._rules.items():
            found |= {f"{setting}/{name}": value for setting, value in rule.scheduled.items()}
        return found

    def prepare(self, update: Update) -> None:
        self._last_settings = self._settings()  # which undoes a write that a curve overrules

    def finish(self, update: Update) -> None:
        self.follow_clock()

    def abandon(self) -> None:
        self.follow_clock()

    def metrics(self) -> dict[str, float | Tensor]:
        return self._last_settings or self._settings()

    def save(self, snapshot: Snapshot) -> None:
        for group, saved in zip(self.run.groups, snapshot.groups, strict=True):
            settings = self._rules[group.planned.rule.name].scheduled
            saved.values["scheduled"] = [option_for(setting, group.options) for setting in settings]

    def load(self, snapshot: Snapshot) -> None:
        self._last_settings = {}
        self.follow_clock()


def option_for(setting: str, options: ParamGroup) -> str:
    """The key of a group that a curve of this setting writes."""
    return "betas" if setting in _BETAS and setting not in options else setting


class _RuleCurves:
    """A setting with no curve is never written again, so it is the user's to write."""

    def __init__(self, run: Run, groups: list[LiveGroup]) -> None:
        self._run, self.groups = run, groups
        self._rule = rule = groups[0].planned.rule
        self._curves: dict[str, tuple[Curve, Schedule | None]] = {}
        self.yields_rate = False
        self.cut({})
        for name, schedule in rule.varying:
            start = rule.own_value(name)
            start = self._plugins_value(name, schedule) if start is None else start
            self._curves[name] = schedule.course(start), schedule
        self.scheduled: dict[str, float] = {}
        """The value of each curve for the next update. `lr` is without any layer's factor."""

    def cut(self, cuts: Mapping[str, int]) -> None:
        """Set the rate's curve, after so many cuts of each of its plateaus."""
        rule = self._rule
        if rule.schedule or "lr_scale" in dict(rule.varying):
            self._curves["lr"] = rule.curve(cuts), rule.schedule

    def _plugins_value(self, name: str, schedule: Schedule) -> float:
        options = options_of(self.groups[0].options)
        options = dict(zip(_BETAS, options.get("betas", ()), strict=False)) | options
        numbers = {key: value for key, value in options.items() if type(value) in (int, float)}
        if name not in numbers:
            message = f"`{self._rule.custom_type}` has no number `{name}` in its groups"
            help = f"it has {listing(numbers, 20)}"
            raise config_error("bad-plugin", message, help, schedule.written.at("setting"))
        return float(numbers[name])

    def follow_clock(self) -> None:
        scheduled = self.scheduled
        for name, (curve, schedule) in self._curves.items():
            scheduled[name] = curve(self._run.clock.time(schedule))
        if "lr_scale" in scheduled:
            scheduled["lr"] *= scheduled["lr_scale"]
        self._write()

    def current_rate(self) -> float:
        """The next update's rate, after undoing any write that a curve overrules."""
        if overruled := self._write():
            self._run.warn_once(
                "overruled",
                f"something wrote the {'rate' if overruled == 'lr' else overruled} of "
                f"`{self._rule.name}`, but its schedule overrules that",
                "to use a scheduler of your own, remove the schedule from the config; a host that "
                "demands a scheduler should get `optimizer.scheduler`",
            )
        if "lr" in self.scheduled and not self.yields_rate:
            return self.scheduled["lr"]
        rate = float(self.groups[0].options["lr"])
        self._check_scales_survive(rate)
        return rate / (self.groups[0].planned.lr_factor or 1)

    def rate_to_log(self) -> float | Tensor:
        """The same, but a caller's rate that is on an accelerator stays there."""
        rate = self.groups[0].options["lr"]
        is_away = isinstance(rate, Tensor) and not rate.is_cpu and not self.scheduled
        return rate.clone() if is_away else self.current_rate()

    def _check_scales_survive(self, rate: float) -> None:
        """A scheduler starts from each group's scaled rate, but a loop may write one into all."""
        rule, first, last = self._rule, self.groups[0], self.groups[-1]
        if "initial_lr" in first.options:
            return
        if rule.lr_scale < 1 and rule.is_callers and rate > 1.001 * rule.lr * rule.lr_scale:
            message = (
                f"something wrote the rate of `{rule.name}`, over its `lr_scale`, which `build` "
                "has applied and taken out of the group"
            )
            self._run.warn_once("overruled", message, "put the schedule in the config")
        if first.planned.lr_factor != last.planned.lr_factor and last.options["lr"] == rate != 0:
            message = (
                f"something wrote one rate into all groups of `{rule.name}`, over its `layer_decay`"
            )
            self._run.warn_once("overruled", message, "put the schedule in the config")

    def _write(self) -> str | None:
        """Returns a setting that had another value, if any had."""
        changed = None
        for name, value in self.scheduled.items():
            if name == "lr" and self.yields_rate:
                continue
            for group in self.groups:
                if name == "lr_scale" or (name == "weight_decay" and group.planned.no_decay):
                    continue
                scaled = value * group.planned.lr_factor if name == "lr" else value
                if set_setting(group.options, name, scaled):
                    changed = name
        return changed


def set_setting(options: ParamGroup, setting: str, value: float) -> bool:
    if option_for(setting, options) == setting:
        return set_option(options, setting, value)
    betas = list(options["betas"])  # some plugins have a third
    betas[_BETAS.index(setting)] = value
    return set_option(options, "betas", tuple(betas))
