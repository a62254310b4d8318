"""A rule's parameter groups, kept at the values of its curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import listing, mistake, warn
from tzopt.plan.plan import Group
from tzopt.resolve.rule import Origin
from tzopt.runtime.clock import Clock

ParamGroup = dict[str, Any]

NOT_OPTIONS = ("params", "param_names", "name", "manifest", "buffer_averages")
_BETAS = ("beta1", "beta2")


def options_of(group: ParamGroup) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_OPTIONS}


class RuleGroups:
    """A setting with no curve is never written again, so it is the user's to write."""

    def __init__(self, planned: Sequence[Group], tensors: Mapping[str, Tensor]) -> None:
        self.rule = rule = planned[0].rule
        self.planned = planned
        self._curves: dict[str, tuple[Curve, bool]] = {}
        """Each with whether it counts epochs."""
        self.cut({})
        self.groups: list[ParamGroup] = [
            {"params": [tensors[name] for name in group.parameters], "name": group.name}
            | {"lr": rule.curve()(0) * group.lr_factor}
            for group in planned
        ]
        self.scheduled: dict[str, float] = {}
        """The value of each curve for the next update. `lr` is without any layer's factor."""
        self.is_waiting = False
        """Whether it is in its `frozen_updates` or `frozen_epochs`."""
        self._has_warned = False

    def cut(self, cuts: Mapping[str, int]) -> None:
        """Set the rate's curve, after so many cuts of each of its plateaus."""
        rule = self.rule
        if rule.schedule or "lr_scale" in dict(rule.varying):
            self._curves["lr"] = rule.curve(cuts), bool(rule.schedule and rule.schedule.by_epoch)

    def start_varying(self) -> None:
        """Call once the optimizer has filled in the groups, where a plugin's own values are."""
        for name, schedule in self.rule.varying:
            own = self.rule.own_value(name)
            own = self._plugins_value(name, schedule) if own is None else own
            self._curves[name] = schedule.course(own), schedule.by_epoch

    def _plugins_value(self, name: str, schedule: Schedule) -> float:
        options = options_of(self.groups[0])
        options |= dict(zip(_BETAS, options.get("betas", ()), strict=False))
        numbers = {key: value for key, value in options.items() if type(value) in (int, float)}
        if name not in numbers:
            message = f"`{self.rule.custom_type}` has no number `{name}` in its groups"
            help = f"it has {listing(numbers, 20)}"
            raise mistake("bad-plugin", message, help, schedule.written.at("setting"))
        return float(numbers[name])

    def follow(self, clock: Clock) -> None:
        rule, scheduled = self.rule, self.scheduled
        for name, (curve, by_epoch) in self._curves.items():
            scheduled[name] = curve(clock.time(by_epoch))
        if "lr_scale" in scheduled:
            scheduled["lr"] *= scheduled["lr_scale"]
        self.is_waiting = clock.updates < rule.frozen_updates or clock.epoch < rule.frozen_epochs
        self._write()

    def current_rate(self) -> float:
        """The next update's rate, after undoing any write that a curve overrules."""
        if overruled := self._write():
            self._warn_once(
                f"something wrote the {'rate' if overruled == 'lr' else overruled} of "
                f"`{self.rule.name}`, but its schedule overrules that. To use a scheduler of your "
                "own, remove the schedule from the config; a host that demands a scheduler should "
                "get `optimizer.scheduler`"
            )
        if "lr" in self.scheduled:
            return self.scheduled["lr"]
        rate = float(self.groups[0]["lr"])
        self._check_scales_survive(rate)
        return rate / (self.planned[0].lr_factor or 1)

    def rate_to_log(self) -> float | Tensor:
        """The same, but a caller's rate that is on an accelerator stays there."""
        rate = self.groups[0]["lr"]
        is_away = isinstance(rate, Tensor) and not rate.is_cpu and not self.scheduled
        return rate.clone() if is_away else self.current_rate()

    def _check_scales_survive(self, rate: float) -> None:
        """A scheduler starts from each group's scaled rate, but a loop may write one into all."""
        rule, (first, last) = self.rule, (self.planned[0], self.planned[-1])
        is_scaled = rule.origin is Origin.CALLER and rule.lr_scale < 1
        is_by_hand = "initial_lr" not in self.groups[0]
        if is_scaled and is_by_hand and rate > 1.001 * rule.lr * rule.lr_scale:
            self._warn_once(
                f"something wrote the rate of `{rule.name}`, over its `lr_scale`, which `build` "
                "has applied and taken out of the group: put the schedule in the config"
            )
        if is_by_hand and first.lr_factor != last.lr_factor and self.groups[-1]["lr"] == rate != 0:
            self._warn_once(
                f"something wrote one rate into all groups of `{rule.name}`, over its "
                "`layer_decay`: put the schedule in the config"
            )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _write(self) -> str | None:
        """Returns a setting that had another value, if any had."""
        changed = None
        for name, value in self.scheduled.items():
            for planned, group in zip(self.planned, self.groups, strict=True):
                is_exempt = name == "lr_scale" or (planned.no_decay and name == "weight_decay")
                own = value * planned.lr_factor if name == "lr" else value
                if not is_exempt and set_option(group, name, own):
                    changed = name
        return changed


def set_option(group: ParamGroup, name: str, value: Any) -> bool:
    """Returns whether that was a change."""
    if name in _BETAS and "betas" in group:
        betas = list(group["betas"])  # some plugins have a third
        betas[_BETAS.index(name)] = value
        name, value = "betas", tuple(betas)
    if isinstance(held := group.get(name), Tensor) and held.dim() == 0 and name == "lr":
        # It stays the same tensor, which compiled code reads. Off the CPU, a look would wait.
        is_change = held.is_cpu and bool(held != value)
        held.fill_(float(value))
        return is_change
    group[name] = value
    return held is not value and (isinstance(value, Tensor) or bool(held != value))
