"""A rule's rate or other setting over a run, sampled at a cost that does not grow with the run."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.resolve.rule import Rule

Unit = Literal["update", "epoch"]
Samples = dict[int, float]

_EVEN_SAMPLES = 1000
_MOST_REFINEMENTS = 4000
_TOLERANCE = 1e-3  # of the highest rate: about a pixel
_SHORTEST_GUESS = {"update": 1000, "epoch": 10}


@dataclass(frozen=True)
class RateTrace:
    rule: Rule
    unit: Unit
    length: int
    is_guess: bool
    """Whether the run's length is unknown, and `length` only reaches past the last turn."""
    setting: str = "lr"
    epochs: int | None = None
    """Of a run that is traced in updates."""

    @classmethod
    def of(
        cls, rule: Rule, updates: int | None, epochs: int | None, setting: str = "lr"
    ) -> RateTrace:
        moving = [schedule for schedule in _schedules(rule, setting) if not schedule.is_flat]
        by_epoch = {schedule.by_epoch for schedule in moving}
        if len(by_epoch) == 2 and updates and epochs:
            return cls(rule, "update", updates, False, setting, epochs)
        unit: Unit = "epoch" if moving and moving[0].by_epoch else "update"
        length = epochs if unit == "epoch" else updates
        trace = cls(rule, unit, max(length or 0, 1), length is None, setting)
        if length is None:
            return replace(
                trace, length=max(2 * max(trace.turns, default=0), _SHORTEST_GUESS[unit])
            )
        return trace

    @property
    def schedules(self) -> list[Schedule]:
        """Those that it can follow. One that counts in the other unit needs both lengths."""
        moving = [s for s in _schedules(self.rule, self.setting) if not s.is_flat]
        return [s for s in moving if self.epochs or s.by_epoch == (self.unit == "epoch")]

    @property
    def turns(self) -> list[int]:
        """The steps at which it may turn or jump."""
        return [
            -(-step * self.length // self.epochs) if self.epochs and schedule.by_epoch else step
            for schedule in self.schedules
            for step in schedule.landmarks()
            if step
        ]

    def curve(self) -> Curve:
        rule, varying = self.rule, dict(self.rule.varying)
        if self.setting != "lr":
            return varying[self.setting].course(rule.own_value(self.setting) or 0)
        rate = self._by_step(rule.curve(), rule.schedule)
        if (schedule := varying.get("lr_scale")) is None or schedule not in self.schedules:
            return rate
        scale = self._by_step(schedule.course(1), schedule)
        return lambda step: rate(step) * scale(step)

    def _by_step(self, curve: Curve, schedule: Schedule | None) -> Curve:
        if (epochs := self.epochs) and schedule and schedule.by_epoch:
            return lambda step: curve(step * epochs // self.length)
        return curve

    @property
    def option(self) -> str:
        """The command-line option that gives its length."""
        return "--epochs N" if self.unit == "epoch" else "--steps N"

    @property
    def is_flat(self) -> bool:
        return not self.schedules

    @property
    def first_turn(self) -> int | None:
        """Where the warmup ends, or else the rate first changes its way."""
        return min(self.turns, default=None)

    @property
    def first(self) -> float:
        return self.samples[0]

    @property
    def peak(self) -> float:
        rule = self.rule
        unreached = rule.schedule.open_warmups(rule.lr) if rule.schedule and rule.lr else ()
        return max([*self.samples.values(), *(rate * rule.lr_scale for rate in unreached)])

    @property
    def last(self) -> float | None:
        return None if self.is_guess and not self.is_flat else self.samples[self.length - 1]

    @cached_property
    def samples(self) -> Samples:
        return self.samples_until(self.length)

    def samples_until(self, stop: int) -> Samples:
        """Rates by step, in order: every step of a short run, else enough to hold its shape."""
        last = min(stop, self.length) - 1
        steps = {last * i // _EVEN_SAMPLES for i in range(_EVEN_SAMPLES + 1)}
        steps |= {2**power for power in range(last.bit_length())}
        steps |= {turn + side for turn in self.turns for side in (-1, 0, 1)}
        curve = self.curve()
        samples = {step: curve(step) for step in sorted(steps) if step <= last}
        _follow_bends(curve, samples)
        _climb_peak(curve, samples)
        return dict(sorted(samples.items()))


def _schedules(rule: Rule, setting: str) -> list[Schedule]:
    varying = dict(rule.varying)
    found = (rule.schedule, varying.get("lr_scale")) if setting == "lr" else (varying[setting],)
    return [schedule for schedule in found if schedule]


def _follow_bends(curve: Curve, samples: Samples) -> None:
    """Halve each gap that a straight line does not bridge. That pins a jump to its very step."""
    tolerance = _TOLERANCE * max(map(abs, samples.values()))
    gaps, most = deque(pairwise(sorted(samples))), len(samples) + _MOST_REFINEMENTS
    while gaps and len(samples) < most:
        start, end = gaps.popleft()
        if (middle := (start + end) // 2) == start:
            continue
        rate, share = curve(middle), (middle - start) / (end - start)
        if abs(rate - samples[start] - share * (samples[end] - samples[start])) > tolerance:
            samples[middle] = rate
            gaps += [(start, middle), (middle, end)]


def _climb_peak(curve: Curve, samples: Samples) -> None:
    """Close in on a peak that no landmark announces, such as Adafactor's or a plugin's."""
    steps = sorted(samples)
    top = steps.index(max(steps, key=samples.__getitem__))
    low, best, high = steps[max(top - 1, 0)], steps[top], steps[min(top + 1, len(steps) - 1)]
    while best - low > 1 or high - best > 1:
        left, right = (low + best) // 2, (best + high + 1) // 2
        if curve(left) > curve(best):
            best, high = left, best
        elif curve(right) > curve(best):
            low, best = best, right
        else:
            low, high = left, right
    samples[best] = curve(best)
