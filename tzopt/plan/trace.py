"""A rule's rate or other setting over a run, sampled at a cost that does not grow with the run."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.plan.timeline import Conversion, Unit, conversion, length_in, option_for, unit_of
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule

Samples = dict[int, float]

# At most so many for one trace, and for all traces together.
_EVEN_SAMPLES = 1000, 100_000
_REFINEMENTS = 4000, 40_000
_TOLERANCE = 1e-3  # of the highest rate: about a pixel
_SHORTEST_GUESS = {"token": 10**6, "step": 1000, "update": 1000, "epoch": 10}


@dataclass(frozen=True)
class RateTrace:
    rule: Rule
    setting: str
    unit: Unit
    length: int
    is_guess: bool
    """Whether the run's length is unknown, and `length` only reaches past the last turn."""
    conversions: Mapping[Unit, Conversion]
    """To each unit that its schedules and its freezing count in, as far as the lengths tell."""
    missing_options: tuple[str, ...]
    """Those that would give the other conversions. It leaves out what counts in those units."""
    peers: int
    """How many traces share the samples."""

    @classmethod
    def of(cls, rule: Rule, recipe: Recipe, setting: str = "lr") -> RateTrace:
        scheduled = [unit_of(schedule) for schedule in _schedules(rule, setting)]
        units = list(dict.fromkeys([*scheduled, *_freezes(rule, setting)]))
        axes = [unit_of(recipe)] if len(units) > 1 or not scheduled else []
        complete = (axis for axis in axes if all(conversion(recipe, axis, u) for u in units))
        axis = next(complete, None) or units[0]
        conversions = {unit: way for unit in units if (way := conversion(recipe, axis, unit))}
        unknown = [unit for unit in (*axes, *units) if not length_in(recipe, unit)]
        missing = () if len(conversions) == len(units) else dict.fromkeys(map(option_for, unknown))
        length, peers = length_in(recipe, axis), len(recipe.rules)
        trace = cls(rule, setting, axis, length or 1, not length, conversions, (*missing,), peers)
        if length:
            return trace
        return replace(trace, length=max(2 * max(trace.turns, default=0), _SHORTEST_GUESS[axis]))

    @cached_property
    def schedules(self) -> list[Schedule]:
        """Those that it follows."""
        return [s for s in _schedules(self.rule, self.setting) if unit_of(s) in self.conversions]

    @cached_property
    def thaw(self) -> int:
        """The first step at which the rule is no longer frozen."""
        ways, freezes = self.conversions, _freezes(self.rule, self.setting)
        return max((ways[u].reaches(n) for u, n in freezes.items() if u in ways), default=0)

    @cached_property
    def turns(self) -> list[int]:
        """The steps at which it may turn or jump."""
        turns = [self.thaw]
        for schedule in self.schedules:
            turns += map(self.conversions[unit_of(schedule)].reaches, schedule.landmarks())
        return [step for step in turns if step and step >= self.thaw]

    @cached_property
    def curve(self) -> Curve:
        rule, varying, thaw = self.rule, dict(self.rule.varying), self.thaw
        if self.setting != "lr":
            return varying[self.setting].course(rule.own_value(self.setting) or 0)
        rate = self._on_axis(rule.curve(), rule.schedule)
        if (schedule := varying.get("lr_scale")) is None or schedule not in self.schedules:
            return (lambda step: rate(step) if step >= thaw else 0.0) if thaw else rate
        scale = self._on_axis(schedule.course(1), schedule)
        return lambda step: rate(step) * scale(step) if step >= thaw else 0.0

    def _on_axis(self, curve: Curve, schedule: Schedule | None) -> Curve:
        if schedule is None or schedule.is_flat or unit_of(schedule) == self.unit:
            return curve
        way = self.conversions[unit_of(schedule)]
        return lambda step: curve(way.at(step))

    @property
    def option(self) -> str:
        """The command-line option that gives its length."""
        return option_for(self.unit)

    @property
    def is_flat(self) -> bool:
        return not (self.schedules or self.thaw)

    @property
    def is_whole(self) -> bool:
        """Whether it follows all the rule's schedules."""
        return len(self.schedules) == len(_schedules(self.rule, self.setting))

    @property
    def first_turn(self) -> int | None:
        """Where the warmup ends, or else the rate first changes its way."""
        return min(self.turns, default=None)

    @property
    def first(self) -> float:
        return 0.0 if _freezes(self.rule, self.setting) else self.samples[0]

    @property
    def peak(self) -> float:
        rule = self.rule
        unreached = rule.schedule.open_warmups(rule.lr) if rule.schedule and rule.lr else ()
        return max([*self.samples.values(), *(rate * rule.lr_scale for rate in unreached)])

    @property
    def last(self) -> float | None:
        return None if self.is_guess and self.schedules else self.samples[self.length - 1]

    @cached_property
    def samples(self) -> Samples:
        return self._sample(self.length - 1)

    def samples_until(self, stop: int) -> Samples:
        """Rates by step, in order: every step of a short run, else enough to hold its shape."""
        return self.samples if stop >= self.length else self._sample(stop - 1)

    def _sample(self, last: int) -> Samples:
        even, more = (min(one, every // self.peers) for one, every in (_EVEN_SAMPLES, _REFINEMENTS))
        steps = {0, last, *(last * i // even for i in range(even))}
        steps |= {2**power for power in range(last.bit_length())}
        steps |= {turn + side for turn in self.turns for side in (-1, 0, 1)}
        curve = self.curve
        samples = {step: curve(step) for step in sorted(steps) if step <= last}
        _follow_bends(curve, samples, more)
        _climb_peak(curve, samples)
        return dict(sorted(samples.items()))


def _schedules(rule: Rule, setting: str) -> list[Schedule]:
    varying = dict(rule.varying)
    found = (rule.schedule, varying.get("lr_scale")) if setting == "lr" else (varying[setting],)
    return [schedule for schedule in found if schedule and not schedule.is_flat]


def _freezes(rule: Rule, setting: str) -> dict[Unit, int]:
    counts: dict[Unit, int] = {"update": rule.frozen_updates, "epoch": rule.frozen_epochs}
    return {unit: count for unit, count in counts.items() if count and setting == "lr"}


def _follow_bends(curve: Curve, samples: Samples, more: int) -> None:
    """Halve each gap that a straight line does not bridge. That pins a jump to its very step."""
    tolerance = _TOLERANCE * max(map(abs, samples.values()))
    gaps, most = deque(pairwise(sorted(samples))), len(samples) + more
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
