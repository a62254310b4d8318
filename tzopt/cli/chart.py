"""Which lines share axes, and the points to draw: the same in a terminal and in a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tzopt.diagnostics import ConfigError, warn
from tzopt.plan.timeline import Unit
from tzopt.plan.trace import RateTrace, Samples

_VISIBLE_SHARE = 1 / 30  # of an axis; what takes less gets one of its own
_MOST_LINES, _MOST_AXES = 100, 16
_MOST_CLOSE_UPS = 2
_COLUMNS = 6000  # for all lines together: a stroke takes the libraries kilobytes and 0.1 ms
_LARGEST_RATE = 1e30  # near the end of the floats, an axis's own arithmetic overflows

_Point = tuple[int, float]


class Line(NamedTuple):
    label: str
    trace: RateTrace
    style: int
    """Its number among all lines, so that it looks the same in each view."""

    def points(self, stop: int) -> tuple[list[int], list[float]]:
        """A rate holds until the next step, so a jump is upright."""
        samples = _drawable(self.trace.samples_until(stop))
        points = []
        for step, rate in samples.items():
            holds = step + 1 in samples or step + 1 == min(stop, self.trace.length)
            points += [(step, rate), (step + 1, rate)] if holds else [(step, rate)]
        if len(points) > 2 * (columns := _COLUMNS // self.trace.peers):
            points = _outline(points, columns, stop)
        return [step for step, _ in points], [rate for _, rate in points]

    @property
    def height(self) -> float:
        return max(_drawable(self.trace.samples).values(), default=0)


class Panel(NamedTuple):
    """Lines that share a setting, a unit and a scale."""

    unit: Unit
    lines: list[Line]

    def stops(self) -> list[int]:
        """How far each view reaches: the whole run, then close-ups of its start."""
        stops = [max(line.trace.length for line in self.lines)]
        turns = {line.trace.first_turn for line in self.lines}
        for turn in sorted(filter(None, turns), reverse=True):
            if turn < stops[-1] * _VISIBLE_SHARE:
                stops.append(2 * turn)
        return stops[: 1 + _MOST_CLOSE_UPS]

    def axis_label(self, stop: int) -> str:
        return f"{self.unit}s" if stop == self.stops()[0] else f"the first {stop:,} {self.unit}s"


def lay_out(lines: list[Line]) -> list[Panel]:
    for line in lines:
        if lost := line.trace.samples.keys() - _drawable(line.trace.samples).keys():
            rate, place = line.trace.samples[min(lost)], f"{line.trace.unit} {min(lost):,}"
            warn(f"the rate of `{line.label}` is {rate:g} at {place}, too far out to draw")
    alike = defaultdict(list)
    for line in lines:
        setting, unit = line.trace.setting, line.trace.unit
        alike[setting != "lr", setting, unit == "epoch", unit].append(line)
    panels = [
        Panel(group[0].trace.unit, sorted(group, key=lambda line: line.style))
        for key in sorted(alike)
        for group in _of_like_height(alike[key])
    ]
    check_fits(len(lines), sum(len(panel.stops()) for panel in panels))
    return panels


def check_fits(lines: int, axes: int = 1) -> None:
    for count, most, what in (lines, _MOST_LINES, "lines"), (axes, _MOST_AXES, "sets of axes"):
        if count > most:
            raise ConfigError(
                f"the chart would have {count:,} {what}, and holds at most {most}: "
                "`-o rates.csv` writes the numbers, and `tzopt explain` sums them up"
            )


def abbreviate(step: float) -> str:
    """A tick's label.

    >>> abbreviate(2_500_000)
    '2.5M'
    """
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if step >= size:
            return f"{step / size:.4g}{letter}"
    return f"{step:g}"


def shortened(name: str, most: int) -> str:
    """Names that are alike tend to differ at one end."""
    return name if len(name) <= most else f"{name[: most // 2]}...{name[-most // 2 :]}"


def _outline(points: list[_Point], columns: int, stop: int) -> list[_Point]:
    """Both ends, and the lowest and the highest point in each column."""
    kept = {0, len(points) - 1}
    for _, column in groupby(range(len(points)), lambda i: points[i][0] * columns // stop):
        by_height = sorted(column, key=lambda i: points[i][1])
        kept |= {by_height[0], by_height[-1]}
    return [points[index] for index in sorted(kept)]


def _drawable(samples: Samples) -> Samples:
    return {step: rate for step, rate in samples.items() if abs(rate) < _LARGEST_RATE}


def _of_like_height(lines: list[Line]) -> Iterator[list[Line]]:
    group: list[Line] = []
    for line in sorted(lines, key=lambda line: -line.height):
        if group and 0 < line.height < group[0].height * _VISIBLE_SHARE:
            yield group
            group = []
        group.append(line)
    yield group
