"""Draw every rule's learning rate over the run. Several files overlay.

Rules that count epochs, and rates too small to see beside the others, get axes of their own. A
short warmup gets a close-up.
"""

from __future__ import annotations

import argparse
import csv
import os
from dataclasses import replace

from tzopt.cli.chart import Line, lay_out
from tzopt.cli.course import Course
from tzopt.cli.options import add_imports, add_overrides, add_run_length, load_run
from tzopt.cli.outline import outline
from tzopt.config.diagnostics import ConfigError, printable, quote, warn

EXAMPLE = "tzopt plot old.config new.config --steps 100000 -o rates.png"

_SUFFIXES = (".png", ".svg", ".csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a config")
    parser.add_argument(
        "-o", "--output", type=_output, metavar="OUT", help="write a .png, .svg or .csv file"
    )
    add_run_length(parser)
    add_imports(parser)
    add_overrides(parser)


def _output(path: str) -> str:
    if os.path.splitext(path)[1].lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{path!r} must end in one of {', '.join(_SUFFIXES)}")
    return path


def run(options: argparse.Namespace) -> int:
    paths = list(dict.fromkeys(options.paths))
    courses = _fill_lengths([(path, c) for path in paths for c in _courses(path, options)])
    lines = [
        Line(_label(path if len(paths) > 1 else None, course), course, index)
        for index, (path, course) in enumerate(courses)
    ]
    if options.output is None:
        from tzopt.cli.chart_terminal import print_chart

        print_chart(lay_out(lines))
        return 0
    try:
        if options.output.lower().endswith(".csv"):
            _write_csv(options.output, courses)
        else:
            _write_image(options.output, lines)
    except OSError as error:
        cause = f"cannot write {quote(options.output, 200)}: {error.strerror or error}"
        raise ConfigError(f"{cause}; give `-o` a file in a folder that you can write") from error
    return 0


def _courses(path: str, options: argparse.Namespace) -> list[Course]:
    planned = outline(load_run(path, options))
    courses = [planned.course(rule) for rule in planned.plan.rules]
    if unfitted := [course for course in courses if course.rule.name in planned.unfitted]:
        needed = " ".join(dict.fromkeys(course.option for course in unfitted))
        raise ConfigError(
            f"{path}: the schedule of {quote(unfitted[0].rule.name)} is fitted to the length of "
            f"the run: pass `{needed}`"
        )
    return courses


def _fill_lengths(courses: list[tuple[str, Course]]) -> list[tuple[str, Course]]:
    """Courses of unknown length reach as far as the others; flat ones join them on any axis."""
    moving = [course for _, course in courses if not course.is_flat]
    filled, guesses = [], {}
    for path, course in courses:
        if course.is_flat and moving and all(other.unit != course.unit for other in moving):
            course = replace(course, unit=moving[0].unit, length=1, is_guess=True)
        if course.is_guess:
            peers = [c for _, c in courses if c.unit == course.unit] or [course]
            telling = [c for c in peers if not (c.is_guess and c.is_flat)] or peers
            course = replace(course, length=max(c.length for c in telling))
            if not course.is_flat:
                guesses[course.option] = f"{course.length:,} {course.unit}s"
        filled.append((path, course))
    for option, extent in guesses.items():
        warn(f"the length of the run is unknown, so this shows {extent}; pass `{option}`")
    return filled


def _label(path: str | None, course: Course) -> str:
    name = course.rule.name + (" (frozen)" if course.rule.frozen else "")
    return printable(f"{path}: {name}" if path else name)


def _write_csv(output: str, courses: list[tuple[str, Course]]) -> None:
    rows = [
        (_inert(path), _inert(course.rule.name), course.unit, step, rate)
        for path, course in courses
        for step, rate in course.samples.items()
    ]
    with open(output, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "rule", "unit", "step", "lr"), *rows])


def _inert(text: str) -> str:
    """A cell that a spreadsheet will not take for a formula."""
    return ("'" if text.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(text)


def _write_image(output: str, lines: list[Line]) -> None:
    try:
        from tzopt.cli.chart_image import save_chart
    except ImportError as error:
        raise ConfigError(
            f"a picture needs matplotlib ({error}): run `pip install matplotlib`, or leave out "
            "`-o` to draw in the terminal"
        ) from error
    save_chart(lay_out(lines), output)
