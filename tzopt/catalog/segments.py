"""A curve of segments, which serves the rate and every other setting."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from tzopt.catalog.curves import OPEN, SHORTEN, BadLength, Curve, ScheduleSpec, spell_open
from tzopt.diagnostics import Report, Section, Span

_SHAPES: dict[str, Callable[[float, float, float], float]] = {
    "LINEAR": lambda a, b, x: a + (b - a) * x,
    "COSINE": lambda a, b, x: b + (a - b) * (1 + math.cos(math.pi * x)) / 2,
    "EXPONENTIAL": lambda a, b, x: a * math.pow(b / a, x) if a and b / a > 0 else a,
    "SQRT": lambda a, b, x: a + (b - a) * math.sqrt(x),
}


class Point(NamedTuple):
    """A value, or a multiple of the setting's own."""

    number: float
    is_factor: bool

    @classmethod
    def of(cls, written: Section, field: str) -> Point | None:
        if written[field] is not None:
            return cls(written[field], False)
        factor = written[f"{field}_factor"]
        return None if factor is None else cls(factor, True)

    def value(self, own: float) -> float:
        return self.number * own if self.is_factor else self.number

    def __str__(self) -> str:
        return f"x{self.number:.10g}" if self.is_factor else f"{self.number:.10g}"


class Segment(NamedTuple):
    size: float
    end: Point | None
    """None holds the value."""
    shape: str

    def __str__(self) -> str:
        size = spell_open(self.size)
        return f"{self.shape.lower()} to {self.end} in {size}" if self.end else f"hold for {size}"


class Segmented(ScheduleSpec, kind="segmented"):
    example = (
        "start_factor: 0.04 segments { to_factor: 1 ratio: 0.25 shape: COSINE }"
        " segments { to: 0 shape: COSINE }"
    )

    def fit(self, written: Section, length: float) -> tuple[dict[str, Any], str | None]:
        sections = written.children.get("segments", [])
        sizes = [_size(section, length) for section in sections]
        left = max(0.0, length - sum(filter(None, sizes))) if length < OPEN else OPEN
        segments = tuple(
            Segment(left if size is None else size, Point.of(section, "to"), section["shape"])
            for section, size in zip(sections, sizes, strict=True)
        )
        fitted = "ratio" if any(section["ratio"] for section in sections) else None
        if None in sizes and any(later.end for later in segments[sizes.index(None) :]):
            fitted = fitted or "size"
        return {"start": Point.of(written, "start") or Point(1, True), "segments": segments}, fitted

    def curve(self, lr: float, by_epoch: bool, fields: Mapping[str, Any]) -> Curve:
        """Each segment goes from where the last ended to its own end. The last value stays.

        >>> halve = Segment(2, Point(0.5, is_factor=True), "LINEAR")
        >>> curve = Segmented().curve(4.0, False, {"start": Point(1, True), "segments": [halve]})
        >>> [curve(t) for t in range(4)]
        [4.0, 3.0, 2.0, 2.0]
        """
        segments, values = fields["segments"], [fields["start"].value(lr)]
        for segment in segments:
            values.append(segment.end.value(lr) if segment.end else values[-1])
        return partial(_value_at, segments, [0, *self.landmarks(fields)], values)

    def describe(self, fields: Mapping[str, Any]) -> str:
        return ", ".join([f"from {fields['start']}", *map(str, fields["segments"])])

    def landmarks(self, fields: Mapping[str, Any]) -> Iterable[float]:
        return accumulate(segment.size for segment in fields["segments"])

    def own_rates(self, fields: Mapping[str, Any]) -> Sequence[float] | None:
        points = [fields["start"], *(segment.end for segment in fields["segments"] if segment.end)]
        return None if any(point.is_factor for point in points) else [p.number for p in points]

    def unreached(self, lr: float, fields: Mapping[str, Any]) -> Iterable[float]:
        segments = fields["segments"]
        is_open = any(segment.size == OPEN for segment in segments)
        return [segment.end.value(lr) for segment in segments if segment.end and is_open]

    def check(self, written: Section, report: Report) -> None:
        sections = written.children.get("segments", [])
        _check_only_one(written, "start", "start_factor", report)
        for section in sections:
            _check_only_one(section, "to", "to_factor", report)
            _check_only_one(section, "size", "ratio", report)
            if section.lacks("to", "to_factor") and section["shape"] != "LINEAR":
                message = "`shape` does nothing in a segment that holds its value"
                report.add("no-effect", section.at("shape"), message, "add `to` or `to_factor`")
        if len(unsized := [section for section in sections if section.lacks("size", "ratio")]) > 1:
            message = "only one segment can take what is left of the run"
            report.add("conflict", unsized[1].span, message, "give this one a `size` or a `ratio`")
        if (total := sum(section["ratio"] or 0 for section in sections)) > 1 + 1e-9:
            message = f"the segments' `ratio`s add up to {total:g} of the run"
            report.add("run-length", written.at("segments", -1), message, "lower them")

    def check_values(self, written: Section, own: float, report: Report) -> None:
        previous, points = None, list(written_points(written))
        if all(point.value(own) == own for point, _, _ in points) and not written.damaged:
            message = f"`{written.name}` never leaves the value {own:g}"
            report.add("no-effect", written.span, message, "add `to` or `start`, or remove it")
        for point, span, shape in points:
            value = point.value(own)
            if shape == "EXPONENTIAL" and previous is not None and previous * value <= 0:
                message = f"an EXPONENTIAL segment cannot go from {previous:g} to {value:g}"
                report.add("conflict", span, message, "keep both ends on one side of 0")
            previous = value

    def bad_lengths(self, written: Section, start: float, length: int) -> Iterator[BadLength]:
        sections, end = written.children.get("segments", []), 0.0
        sizes = [_size(section, length) for section in sections]
        has_sizes = any(section["size"] for section in sections)
        for index, size in enumerate(sizes):
            end += size or 0
            if end > length + 1 and has_sizes:
                yield BadLength("segments", f"last until {end:.15g}, too long", SHORTEN, index)
        if None in sizes and end >= length:
            yield BadLength("segments", "leave nothing for this one", SHORTEN, sizes.index(None))
        is_rate, last = written.name != "vary", list(written_points(written))[-1][0]
        if is_rate and None not in sizes and end < length - 1 and last.number == 0:
            problem = f"bring the rate to 0 at {end:.15g}, and nothing trains after that"
            yield BadLength("segments", problem, "leave out one `size`, and it takes the rest", -1)


def _value_at(
    segments: Sequence[Segment], starts: list[float], values: list[float], t: int
) -> float:
    index = bisect_right(starts, t) - 1
    if index == len(segments) or not segments[index].end:
        return values[index]
    size, _, shape = segments[index]
    return _SHAPES[shape](values[index], values[index + 1], (t - starts[index]) / size)


def written_points(written: Section) -> Iterator[tuple[Point, Span, str]]:
    """The values that a curve passes, each with its place and the shape that leads to it."""
    yield Point.of(written, "start") or Point(1, True), _place(written, "start"), ""
    for section in written.children.get("segments", []):
        if end := Point.of(section, "to"):
            yield end, _place(section, "to"), section["shape"]


def _place(written: Section, field: str) -> Span:
    return written.at(field if written.has(field) else f"{field}_factor")


def _size(segment: Section, length: float) -> float | None:
    size, ratio = segment["size"], segment["ratio"]
    return size if ratio is None else ratio and ratio * length  # type: ignore[no-any-return]


def _check_only_one(written: Section, first: str, second: str, report: Report) -> None:
    if written.has(first) and written.has(second):
        message = f"`{first}` and `{second}` say the same thing"
        report.add("conflict", written.at(second), message, "keep one of them")
