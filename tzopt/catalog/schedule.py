"""A schedule, fitted to the length of the run as far as that is known."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tzopt.catalog.curves import SCHEDULES, Curve, ScheduleSpec, line
from tzopt.diagnostics import Section, spell

OPEN = math.inf
"""A length that is not known. A curve is then that of a run that never ends."""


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

    def curve(self, lr: float) -> Curve:
        """The rate as a function of the update, or with `by_epoch` of the epoch."""
        if lr == 0:
            return partial(SCHEDULES["constant"].rate, lr=0.0)
        if self.phases:
            parts = [p.schedule.curve(lr if p.lr is None else p.lr) for p in self.phases]
            return partial(_joined, [phase.start for phase in self.phases], parts)
        formula = self.spec.curve(lr, self.by_epoch, dict(self.arguments))
        return partial(self._rate, lr, formula) if self.warmup_size or self.hold_size else formula

    def _rate(self, lr: float, formula: Callable[[float], float], t: int) -> float:
        if t < self.warmup_size:
            return line(t, self.warmup_learning_rate, lr, self.warmup_size)
        since_hold = t - self.warmup_size - self.hold_size
        return lr if since_hold < 0 else formula(since_hold)

    def landmarks(self) -> list[int]:
        """Steps at which the curve may turn or jump: where to look for its peak, or to plot it."""
        if self.phases:
            return [p.start + t for p in self.phases for t in (0, *p.schedule.landmarks())]
        start = self.warmup_size + self.hold_size
        own = (start + t for t in self.spec.landmarks(dict(self.arguments)))
        return sorted({math.ceil(t) for t in (self.warmup_size, start, *own) if t != OPEN})

    def open_warmups(self, lr: float) -> Iterator[float]:
        """The rate at the end of each warmup whose length is open, which no sample would reach."""
        for phase in self.phases:
            yield from phase.schedule.open_warmups(lr if phase.lr is None else phase.lr)
        if self.warmup_size == OPEN:
            yield lr

    def __str__(self) -> str:
        unit = "epochs" if self.by_epoch else "updates"
        if self.phases:
            return "; ".join(
                f"from {p.start}{'' if p.lr is None else f' at lr {p.lr:g}'}: {p.schedule}"
                for p in self.phases
            )
        words = []
        if self.warmup_size:
            start = self.warmup_learning_rate
            words.append(f"warm up from {start:g} for {_spell(self.warmup_size)} {unit}")
        if self.hold_size:
            words.append(f"hold for {self.hold_size} {unit}")
        name = self.kind.replace("_", " ")
        shown = [f"{key} {_spell(value)}" for key, value in self.arguments if value not in ((), "")]
        by_epoch = ", by epoch" if self.by_epoch and shown and not words else ""
        words.append(f"{name} ({', '.join(shown)}){by_epoch}" if shown else name)
        return ", then ".join(words)


def _spell(value: object) -> str:
    return "?" if value == OPEN else spell(value)


def _joined(starts: list[int], parts: list[Curve], t: int) -> float:
    index = bisect_right(starts, t) - 1
    return parts[index](t - starts[index])
