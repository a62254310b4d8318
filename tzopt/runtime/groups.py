"""A rule's parameter groups, kept at the values of its curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tzopt.diagnostics import warn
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
        self._curves = {n: (s.curve(rule.settings[n]), s.by_epoch) for n, s in rule.varying}
        if rule.schedule:
            self._curves["lr"] = rule.curve(), rule.schedule.by_epoch
        self.groups: list[ParamGroup] = [
            {"params": [tensors[name] for name in group.parameters], "name": group.name}
            | {"lr": rule.curve()(0)}
            for group in planned
        ]
        self.scheduled: dict[str, float] = {}
        """The value of each curve for the next update."""
        self._has_warned = False

    def follow(self, clock: Clock) -> None:
        for name, (curve, by_epoch) in self._curves.items():
            self.scheduled[name] = curve(clock.epoch if by_epoch else clock.updates)
        self._write()

    def current_rate(self) -> float:
        """The next update's rate, after undoing any write that a curve overrules."""
        if (overruled := self._write()) and not self._has_warned:
            self._has_warned = True
            warn(
                f"something wrote the {'rate' if overruled == 'lr' else overruled} of "
                f"`{self.rule.name}`, but its schedule overrules that. To use a scheduler of your "
                "own, remove the schedule from the config; a host that demands a scheduler should "
                "get `optimizer.scheduler`"
            )
        if "lr" in self.scheduled:
            return self.scheduled["lr"]
        rate = float(self.groups[0]["lr"])
        self._check_scale_survives(rate)
        return rate

    def rate_to_log(self) -> float | Tensor:
        """The same, but a caller's rate that is on an accelerator stays there."""
        rate = self.groups[0]["lr"]
        is_away = isinstance(rate, Tensor) and not rate.is_cpu and not self.scheduled
        return rate.clone() if is_away else self.current_rate()

    def _check_scale_survives(self, rate: float) -> None:
        """A scheduler starts from the scaled rate, but a loop may look for `lr_scale` in vain."""
        rule = self.rule
        is_scaled = rule.origin is Origin.CALLER and rule.lr_scale < 1
        is_by_hand = "initial_lr" not in self.groups[0] and not self._has_warned
        if is_scaled and is_by_hand and rate > 1.001 * rule.lr * rule.lr_scale:
            self._has_warned = True
            warn(
                f"something wrote the rate of `{rule.name}`, over its `lr_scale`, which `build` "
                "has applied and taken out of the group: put the schedule in the config"
            )

    def _write(self) -> str | None:
        """Returns a setting that had another value, if any had."""
        changed = None
        for name, value in self.scheduled.items():
            for planned, group in zip(self.planned, self.groups, strict=True):
                is_exempt = planned.no_decay and name == "weight_decay"
                if not is_exempt and set_option(group, name, value):
                    changed = name
        return changed


def set_option(group: ParamGroup, name: str, value: Any) -> bool:
    """Returns whether that was a change."""
    if name in _BETAS and "betas" in group:
        betas = dict(zip(_BETAS, group["betas"], strict=True)) | {name: value}
        name, value = "betas", tuple(betas.values())
    if isinstance(held := group.get(name), Tensor) and held.dim() == 0 and name == "lr":
        # It stays the same tensor, which compiled code reads. Off the CPU, a look would wait.
        is_change = held.is_cpu and bool(held != value)
        held.fill_(float(value))
        return is_change
    group[name] = value
    return held is not value and (isinstance(value, Tensor) or bool(held != value))
