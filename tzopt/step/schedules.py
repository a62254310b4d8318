"""Keeping each rule's parameter groups at the values of its curves, also across a load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import config_error, listing
from tzopt.groups import LiveGroup
from tzopt.inventory import Successors
from tzopt.model.param_groups import ParamGroup, options_of, set_option
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.saved_groups import restore_options, settings_of
from tzopt.step.stage import Stage, Update

_BETAS = ("beta1", "beta2")


@dataclass
class _RuleCurves:
    groups: list[LiveGroup]
    curves: dict[str, tuple[Curve, Schedule | None]]
    """By setting."""
    values: dict[str, float] = field(default_factory=dict)
    """Those for the next update. `lr` is without any layer's factor."""


class Schedules(Stage):
    """A setting with no curve is never written again, so it is the user's to write."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rules: dict[str, _RuleCurves] = {}
        self._last_settings: dict[str, float | Tensor] = {}
        self._yields_rates = False

    @staticmethod
    def of(run: Run) -> Schedules:
        """Every run has one."""
        schedules: Schedules = run.stages[Schedules]
        return schedules

    def follow_model(self, successors: Successors) -> None:
        for group in self.run.groups:
            group.note_configured()
        known, self._rules = self._rules, {}
        for name, groups in self.run.groups_by_rule().items():
            self._rules[name] = known.get(name) or _RuleCurves(groups, _curves_of(groups[0]))
            self._rules[name].groups = groups
        self._follow_outside_scheduler()
        self.follow_clock()

    def _follow_outside_scheduler(self) -> None:
        """A group that only a thaw has brought about starts where the scheduler has the others."""
        first = self.run.groups[0].options
        for group in self.run.groups if first.get("initial_lr") else ():
            options = group.options
            if "initial_lr" not in options and not group.planned.rule.is_callers:
                options["initial_lr"] = options["lr"]
                options["lr"] = options["lr"] * first["lr"] / first["initial_lr"]

    def follow_clock(self) -> None:
        for rule in self._rules.values():
            for setting, (curve, schedule) in rule.curves.items():
                rule.values[setting] = curve(self.run.clock.time(schedule))
            if "lr_scale" in rule.values:
                rule.values["lr"] *= rule.values["lr_scale"]
            self._write(rule)

    def _write(self, rule: _RuleCurves) -> str | None:
        """Returns a setting that had another value, if any had."""
        changed = None
        for setting, value in rule.values.items():
            if setting == "lr_scale" or (setting == "lr" and self._yields_rates):
                continue
            for group in rule.groups:
                if setting == "weight_decay" and group.planned.no_decay:
                    continue
                scaled = value * group.planned.lr_factor if setting == "lr" else value
                if set_setting(group.options, setting, scaled):
                    changed = setting
        return changed

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Around a change of the clock or of a curve, between updates."""
        self.learning_rates()  # which reports a write before it is overwritten
        yield
        self.follow_clock()

    @contextmanager
    def yielding_rates(self) -> Iterator[None]:
        """For a host's sweep of rates, whose scheduler overrules the curves and then goes away."""
        self._yields_rates = True
        try:
            yield
        finally:
            self._yields_rates = False
            for options in self.run.param_groups:
                options.pop("initial_lr", None)
            self.follow_clock()

    def cut(self, cuts: Mapping[str, Mapping[str, int]]) -> None:
        """Set the curves of these rules' rates, after so many cuts of each of their plateaus."""
        for name in cuts.keys() & self._rules.keys():
            rule = self._rules[name].groups[0].planned.rule
            self._rules[name].curves["lr"] = rule.curve(cuts[name]), rule.schedule
        self.follow_clock()

    def learning_rates(self) -> dict[str, float]:
        return {name: self.current_rate(name) for name in self._rules}

    def current_rate(self, name: str) -> float:
        """A rule's rate for the next update, after undoing any write that a curve overrules."""
        rule = self._rules[name]
        if overruled := self._write(rule):
            self.run.warn_once(
                "overruled",
                f"something wrote the {'rate' if overruled == 'lr' else overruled} of `{name}`, "
                "but its schedule overrules that",
                "to use a scheduler of your own, remove the schedule from the config; a host that "
                "demands a scheduler should get `optimizer.scheduler`",
            )
        if "lr" in rule.values and not self._yields_rates:
            return rule.values["lr"]
        first, last = rule.groups[0], rule.groups[-1]
        rate = float(first.options["lr"])
        if "initial_lr" not in first.options:
            self._check_scales_survive(first, last, rate)
        return rate / (first.planned.lr_factor or 1)

    def _check_scales_survive(self, first: LiveGroup, last: LiveGroup, rate: float) -> None:
        """A scheduler starts from each group's scaled rate, but a loop may write one into all."""
        rule = first.planned.rule
        if rule.lr_scale < 1 and rule.is_callers and rate > 1.001 * rule.lr * rule.lr_scale:
            message = (
                f"something wrote the rate of `{rule.name}`, over its `lr_scale`, which `build` "
                "has applied and taken out of the group"
            )
            self.run.warn_once("overruled", message, "put the schedule in the config")
        if first.planned.lr_factor != last.planned.lr_factor and last.options["lr"] == rate != 0:
            message = (
                f"something wrote one rate into all groups of `{rule.name}`, over its `layer_decay`"
            )
            self.run.warn_once("overruled", message, "put the schedule in the config")

    def _settings(self) -> dict[str, float | Tensor]:
        """Each rate of the next update, and each other setting that follows a curve."""
        found: dict[str, float | Tensor] = {}
        for name, rule in self._rules.items():
            rate = rule.groups[0].options["lr"]
            # Reading a caller's rate from an accelerator would wait for it.
            would_wait = isinstance(rate, Tensor) and not rate.is_cpu and not rule.values
            found[f"lr/{name}"] = rate.clone() if would_wait else self.current_rate(name)
        for name, rule in self._rules.items():
            found |= {f"{setting}/{name}": value for setting, value in rule.values.items()}
        return found

    def prepare(self, update: Update) -> None:
        self._last_settings = self._settings()  # which undoes a write that a curve overrules

    def clear_window(self) -> None:
        self.follow_clock()

    def metrics(self) -> dict[str, float | Tensor]:
        return self._last_settings or self._settings()

    def save(self, snapshot: Snapshot) -> None:
        for group, saved in zip(self.run.groups, snapshot.groups, strict=True):
            curves = self._rules[group.planned.rule.name].curves
            saved.values["settings"] = settings_of(group)
            saved.values["scheduled"] = [option_for(setting, group.options) for setting in curves]

    def load(self, snapshot: Snapshot) -> None:
        for group in self.run.groups:
            if saved := snapshot.group_of(self.run.names_in(group)):
                restore_options(group, saved, snapshot.restarts_schedules)
        self._last_settings = {}
        self.follow_clock()


def _curves_of(group: LiveGroup) -> dict[str, tuple[Curve, Schedule | None]]:
    rule, curves = group.planned.rule, {}
    if rule.schedule or "lr_scale" in dict(rule.varying):
        curves["lr"] = rule.curve(), rule.schedule
    for setting, schedule in rule.varying:
        if (start := rule.own_value(setting)) is None:
            start = _plugins_default(group, setting, schedule)
        curves[setting] = schedule.course(start), schedule
    return curves


def _plugins_default(group: LiveGroup, setting: str, schedule: Schedule) -> float:
    options = options_of(group.options)
    options = dict(zip(_BETAS, options.get("betas", ()), strict=False)) | options
    numbers = {key: value for key, value in options.items() if type(value) in (int, float)}
    if setting not in numbers:
        message = f"`{group.planned.rule.custom_type}` has no number `{setting}` in its groups"
        help = f"it has {listing(numbers, 20)}"
        raise config_error("bad-plugin", message, help, schedule.written.at("setting"))
    return float(numbers[setting])


def option_for(setting: str, options: ParamGroup) -> str:
    """The key of a group that a curve of this setting writes."""
    return "betas" if setting in _BETAS and setting not in options else setting


def set_setting(options: ParamGroup, setting: str, value: float) -> bool:
    if option_for(setting, options) == setting:
        return set_option(options, setting, value)
    betas = list(options["betas"])  # some plugins have a third
    betas[_BETAS.index(setting)] = value
    return set_option(options, "betas", tuple(betas))
