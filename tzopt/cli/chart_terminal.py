"""A chart in characters, drawn by plotext."""

from __future__ import annotations

import math
import shutil
import sys

import plotext

from tzopt.cli.chart import Line, Panel, abbreviate
from tzopt.terminal import has_colour

_COLOURS = ("blue+", "orange+", "green+", "red+", "magenta+", "cyan+")
_SYMBOLS = "*o+x#@%=~"
_HEIGHT, _CLOSE_UP_HEIGHT = 18, 11
_WIDTHS = (40, 120)
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤┬", "-|++++++")


def print_chart(panels: list[Panel]) -> None:
    for index, panel in enumerate(panels):
        print(end="\n" if index else "")
        # Dots are finer than letters, but only colour tells two dotted lines apart.
        dotted = _has_unicode() and len(panel.lines) <= (len(_COLOURS) if has_colour() else 1)
        for view, stop in enumerate(panel.stops()):
            _print_view(panel, stop, _CLOSE_UP_HEIGHT if view else _HEIGHT, dotted)
        for place, line in enumerate(panel.lines):
            key = plotext.colorize(("⠶" if dotted else _symbol(place)) * 3, _pixel(place))
            print(f"  {key.string(not has_colour())} {line.label}: {_rates(line)}")


def _print_view(panel: Panel, stop: int, height: int, dotted: bool) -> None:
    narrowest, widest = _WIDTHS
    width = min(max(shutil.get_terminal_size().columns - 1, narrowest), widest)
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, height)
    figure.theme("colorless")
    top = 0.0
    for place, line in enumerate(panel.lines):
        steps, rates = line.points(stop)
        if steps:
            marker = plotext.marker("braille" if dotted else _symbol(place), _pixel(place))
            figure.draw(figure.signal(steps, rates, marker=marker).lines().density("full"))
            top = max(top, *rates)
    step_ticks = [tick for tick in _ticks(stop, width // 12) if tick == int(tick)]
    rate_ticks = _ticks(top or 1, height // 3)
    figure.ruler("x").lim(0, stop).ticks(step_ticks, [abbreviate(tick) for tick in step_ticks])
    figure.ruler("y").lim(0, top or 1).ticks(rate_ticks, [f"{tick:7.3g}" for tick in rate_ticks])
    figure.label(panel.axis_label(stop), "x")
    for row in figure.build().string(not has_colour()).splitlines():
        print((row if _has_unicode() else row.translate(_ASCII_FRAME)).rstrip())


def _has_unicode() -> bool:
    return (sys.stdout.encoding or "utf-8").lower().startswith("utf")


def _ticks(end: float, most: int) -> list[float]:
    """Round values from 0 to `end`."""
    decade = 10.0 ** math.floor(math.log10(max(end / most, 1e-300)))
    gap = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * most >= end)
    return [gap * index for index in range(int(end / gap + 1e-9) + 1)]


def _symbol(place: int) -> str:
    return _SYMBOLS[place % len(_SYMBOLS)]


def _pixel(place: int) -> object:
    return plotext.pixel(_COLOURS[place % len(_COLOURS)])


def _rates(line: Line) -> str:
    rates = list(line.trace.samples.values())
    if line.trace.is_flat:
        return f"{rates[0]:.4g}"
    return f"first {rates[0]:.4g}, peak {max(rates):.4g}, last {rates[-1]:.4g}"
