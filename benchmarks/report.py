"""Figures as lines for a terminal, and as a Markdown table."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from benchmarks.figures import Figure, Unit

_PACKAGES = (
    "torch",
    "torchrec",
    "transformers",
    "jax",
    "optax",
    "timm",
    "lion-pytorch",
    "protobuf",
)
_SCALES = {"s": [(1, "s"), (1e-3, "ms")], "B": [(1e6, "MB"), (1e3, "kB"), (1, "B")]}
_TIMES = "\N{MULTIPLICATION SIGN}"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    cpu = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    load = f"load {os.getloadavg()[0]:.1f}"  # beside other work, threads wait for one another
    return f"{cpu}, {load}; Python {platform.python_version()}, {versions}"


def line(figure: Figure, threads: int) -> str:
    against = f", against {figure.peer}" if figure.peer else ""
    verdict = "met   " if figure.is_met else "MISSED"
    return (
        f"{verdict} {figure.work}{against}, {_threads(threads)}\n"
        f"       {_result(figure)}; goal: {_goal(figure)}"
    ).replace("`", "")


def markdown(table: Iterable[dict[int, Figure]], thread_counts: list[int]) -> str:
    header = ["Work", "Against", "Goal", *map(_threads, thread_counts)]
    rows = [header, ["---"] * len(header)]
    for by_threads in table:
        first = by_threads[thread_counts[0]]
        cells = (_cell(by_threads[n]) if n in by_threads else "" for n in thread_counts)
        rows.append([first.work, first.peer, _goal(first), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(figure: Figure) -> str:
    return _result(figure) if figure.is_met else f"**Missed:** {_result(figure)}"


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _goal(figure: Figure) -> str:
    match figure.kind:
        case "speedup":
            return f"{figure.goal:g}{_TIMES} faster"
        case "cost":
            return f"at most {figure.goal:g}{_TIMES}"
        case "excess":
            return "no more"
        case "amount":
            return f"at most {_amount(figure.goal, figure.unit)}"


def _result(figure: Figure) -> str:
    sides = (side for side in (figure.ours, figure.theirs) if side)
    amounts = " vs ".join(_amount(statistics.median(side), figure.unit) for side in sides)
    if figure.kind in ("amount", "excess"):
        return amounts
    spread = ""
    if len(figure.ours) > 1:
        low, _, high = statistics.quantiles(figure.by_round, method="inclusive")
        spread = f" ({low:.2f} to {high:.2f})"
    return f"{figure.value:.2f}{_TIMES}{spread}, {amounts}"


def _amount(value: float, unit: Unit) -> str:
    scales = _SCALES[unit]
    size, name = next((scale for scale in scales if abs(value) >= scale[0]), scales[-1])
    return f"{value / size:.{3 if abs(value) < 999 * size else 4}g} {name}"
