"""A schedule, fitted to the length of the run as far as that is known."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tzopt.catalog import segments  # noqa: F401 - it registers its spec
from tzopt.catalog.choices import ScheduleUnit
from tzopt.catalog.curves import OPEN, SCHEDULES, Curve, ScheduleSpec, line, spell_open
from tzopt.diagnostics import Section


class Phase(NamedTuple):
    start: int
    lr: float | None
    schedule: Schedule


@dataclass(frozen=True)
class Schedule:
    """A warmup, a hold, and then the formula of its spec; or phases, each a schedule."""

    kind: str = "constant"
    arguments: tuple[tuple[str, Any], ...] = ()
    by_epoch: bool = False
    warmup_size: float = 0
    warmup_learning_rate: float = 0
    hold_size: int = 0
    phases: tuple[Phase, ...] = ()
    length: float = field(default=OPEN, compare=False)
    """Of the run, or of the phase that it is in."""
    fitted_field: str | None = field(default=None, compare=False)
    """The field that was taken from that length, if one was."""
    written: Section = field(default_factory=Section, compare=False, repr=False)
    first_step: int = 0
    unit: ScheduleUnit = ScheduleUnit.UPDATES
    """What it counts, unless it is `by_epoch`."""

    @property
    def units(self) -> str:
        return "epochs" if self.by_epoch else self.unit.lower()

    @property
    def length_field(self) -> str:
        """The one that gives the run's length in what it counts."""
        return "num_steps" if self.units == "updates" else f"num_{self.units}"

    @property
    def spec(self) -> ScheduleSpec:
        return SCHEDULES[self.kind]

    @property
    def is_flat(self) -> bool:
        return self.spec.is_constant and not self.warmup_size

    @property
    def own_rates(self) -> Sequence[float] | None:
        """Its rates, if it has its own throughout; None if it starts from `lr` anywhere."""
        if not self.phases:
            return self.spec.own_rates(dict(self.arguments))
        parts = [p.schedule.own_rates if p.lr is None else [p.lr] for p in self.phases]
        return None if None in parts else [rate for part in parts for rate in part or ()]

    @property
    def uses_lr(self) -> bool:
        return self.own_rates is None

    def fitted_part(self) -> Schedule | None:
        """The schedule or last phase that would be another in a run of another length."""
        if self.phases:
            return self.phases[-1].schedule.fitted_part()
        return self if self.fitted_field else None

    @property
    def is_open(self) -> bool:
        """Whether it needs the length of the run, and does not have it."""
        return self.length == OPEN and self.fitted_part() is not None

    def parts(self) -> Iterator[Schedule]:
        """Itself, or else its phases' schedules."""
        for phase in self.phases:
            yield from phase.schedule.parts()
        if not self.phases:
            yield self

    def part_at(self, t: float) -> tuple[str, Schedule, float]:
        """The part that is running, after its place among the phases, and before its own `t`."""
        t += self.first_step
        if not self.phases:
            return "", self, t
        index = bisect_right([phase.start for phase in self.phases], t) - 1
        place, part, t = self.phases[index].schedule.part_at(t - self.phases[index].start)
        return f"/{index}{place}", part, t

    def with_cuts(self, cuts: Mapping[str, int], place: str = "") -> Schedule:
        """After its plateaus, by their places, have cut the rate so often."""
        phases = tuple(
            phase._replace(schedule=phase.schedule.with_cuts(cuts, f"{place}/{index}"))
            for index, phase in enumerate(self.phases)
        )
        own = (("cuts", cuts[place]),) if self.spec.follows_reports and place in cuts else ()
        return replace(self, phases=phases, arguments=self.arguments + own)

    def curve(self, lr: float) -> Curve:
        """The rate as a function of the update, or with `by_epoch` of the epoch."""
        return partial(SCHEDULES["constant"].rate, lr=0.0) if lr == 0 else self.course(lr)

    def course(self, own: float) -> Curve:
        """The same for any setting. Unlike a rate, that may rise from an own value of 0."""
        curve: Curve
        if self.phases:
            parts = [p.schedule.curve(own if p.lr is None else p.lr) for p in self.phases]
            curve = partial(_joined, [phase.start for phase in self.phases], parts)
        else:
            curve = self.spec.curve(own, self.by_epoch, dict(self.arguments))
            if self.warmup_size or self.hold_size:
                curve = partial(self._rate, own, curve)
        return partial(_shifted, curve, self.first_step) if self.first_step else curve

    def _rate(self, lr: float, formula: Callable[..., float], t: int) -> float:
        if t < self.warmup_size:
            return line(t, self.warmup_learning_rate, lr, self.warmup_size)
        since_hold = t - self.warmup_size - self.hold_size
        return lr if since_hold < 0 else formula(since_hold)

    def landmarks(self) -> list[int]:
        """Steps at which the curve may turn or jump: where to look for its peak, or to plot it."""
        start = self.warmup_size + self.hold_size
        own = (start + t for t in self.spec.landmarks(dict(self.arguments)))
        steps = sorted({math.ceil(t) for t in (self.warmup_size, start, *own) if t != OPEN})
        if self.phases:
            steps = [p.start + t for p in self.phases for t in (0, *p.schedule.landmarks())]
        return [max(0, step - self.first_step) for step in steps]

    def open_warmups(self, lr: float) -> Iterator[float]:
        """The rate at the end of each warmup whose length is open, which no sample would reach."""
        for phase in self.phases:
            yield from phase.schedule.open_warmups(lr if phase.lr is None else phase.lr)
        if self.warmup_size == OPEN:
            yield lr
        yield from self.spec.unreached(lr, dict(self.arguments))

    def __str__(self) -> str:
        return self._words() + (f", counted from {self.first_step}" if self.first_step else "")

    def _words(self) -> str:
        if self.phases:
            return "; ".join(
                f"from {p.start}{'' if p.lr is None else f' at lr {p.lr:g}'}: {p.schedule}"
                for p in self.phases
            )
        words = []
        if self.warmup_size:
            start = self.warmup_learning_rate
            words.append(f"warm up from {start:g} for {spell_open(self.warmup_size)} {self.units}")
        if self.hold_size:
            words.append(f"hold for {self.hold_size} {self.units}")
        name = self.kind.replace("_", " ")
        shown = self.spec.describe(dict(self.arguments))
        by_epoch = ", by epoch" if self.by_epoch and shown and not words else ""
        words.append(f"{name} ({shown}){by_epoch}" if shown else name)
        return ", then ".join(words)


def _shifted(curve: Curve, first_step: int, t: int) -> float:
    return curve(t + first_step)


def _joined(starts: list[int], parts: list[Curve], t: int) -> float:
    index = bisect_right(starts, t) - 1
    return parts[index](t - starts[index])
