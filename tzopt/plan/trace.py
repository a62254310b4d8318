"""One rule's rate over a run, sampled at a cost that does not grow with the run."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

from tzopt.catalog.curves import Curve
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

    @classmethod
    def of(cls, rule: Rule, updates: int | None, epochs: int | None) -> RateTrace:
        unit: Unit = "epoch" if rule.needs_epochs else "update"
        if (length := epochs if unit == "epoch" else updates) is not None:
            return cls(rule, unit, max(length, 1), is_guess=False)
        return cls(rule, unit, max(2 * max(_turns(rule), default=0), _SHORTEST_GUESS[unit]), True)

    @property
    def option(self) -> str:
        """The command-line option that gives its length."""
        return "--epochs N" if self.unit == "epoch" else "--steps N"

    @property
    def is_flat(self) -> bool:
        return self.rule.schedule is None or self.rule.schedule.is_flat

    @property
    def first_turn(self) -> int | None:
        """Where the warmup ends, or else the rate first changes its way."""
        return min(_turns(self.rule), default=None)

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
        steps |= {turn + side for turn in _turns(self.rule) for side in (-1, 0, 1)}
        curve = self.rule.curve()
        samples = {step: curve(step) for step in sorted(steps) if step <= last}
        _follow_bends(curve, samples)
        _climb_peak(curve, samples)
        return dict(sorted(samples.items()))


def _turns(rule: Rule) -> list[int]:
    return [step for step in rule.schedule.landmarks() if step] if rule.schedule else []


def _follow_bends(curve: Curve, samples: Samples) -> None:
    """Halve each gap that a straight line does not bridge. That pins a jump to its very step."""
    tolerance = _TOLERANCE * max(samples.values())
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
