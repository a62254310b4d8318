"""A chart as a picture, drawn by matplotlib."""

from __future__ import annotations

import math
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tzopt.cli.chart import Panel, abbreviate, shortened
from tzopt.diagnostics import printable, warn

STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "grid.color": "#ebebeb",
    "savefig.dpi": 130,
    "svg.fonttype": "none",
    # A name is text, whatever dollars it has and whatever the user's matplotlibrc says.
    "text.parse_math": False,
    "text.usetex": False,
}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")
_DASHES = ("--", ":", "-.")
_LEGEND_LETTERS = 4000


def save_chart(panels: list[Panel], path: str) -> None:
    with matplotlib.rc_context(STYLE):
        legends = [_legend(panel) for panel in panels]
        heights = [3.4 + 0.2 * _rows(labels, columns) for labels, columns in legends]
        figure = Figure(figsize=(10, sum(heights)))
        rows = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
        for (row,), panel, (labels, columns) in zip(rows, panels, legends, strict=True):
            stops = panel.stops()
            widths = [3] + [1] * (len(stops) - 1)
            (views,) = row.subplots(1, len(stops), squeeze=False, width_ratios=widths)
            for axes, stop in zip(views, stops, strict=True):
                draw_view(axes, panel, stop)
            setting = panel.lines[0].trace.setting
            views[0].set_ylabel("learning rate" if setting == "lr" else printable(setting))
            row.legend(
                views[0].get_lines(),
                labels,
                loc="outside upper center",
                ncols=columns,
                frameon=False,
            )
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always", UserWarning)
            figure.savefig(path)
    # Such as a name whose letters the font lacks.
    for complaint in dict.fromkeys(str(c.message) for c in complaints if c.category is UserWarning):
        warn(f"matplotlib: {complaint}")


def _legend(panel: Panel) -> tuple[list[str], int]:
    """Its labels, and in how many columns they fit."""
    most = _LEGEND_LETTERS // panel.lines[0].trace.peers
    labels = [textwrap.fill(shortened(line.label, most), 110) for line in panel.lines]
    return labels, max(1, min(4, 100 // (max(map(len, labels)) + 6)))


def _rows(labels: list[str], columns: int) -> int:
    return math.ceil(sum(1 + label.count("\n") for label in labels) / columns)


def draw_view(axes: Axes, panel: Panel, stop: int) -> None:
    drawn: list[object] = []
    for line in panel.lines:
        points = line.points(stop)
        # Dashes let a line show through its twin, and set apart two of one colour.
        rivals = drawn.count(points) + line.style // len(_COLOURS)
        dashes = _DASHES[(rivals - 1) % len(_DASHES)] if rivals else "-"
        colour = _COLOURS[line.style % len(_COLOURS)]
        axes.plot(*points, color=colour, linestyle=dashes, linewidth=2, clip_on=False, zorder=3)
        drawn.append(points)
    axes.set_xlim(0, stop)
    axes.set_ylim(bottom=min(0, axes.dataLim.y0))
    axes.set_xlabel(panel.axis_label(stop))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: abbreviate(step)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:.4g}"))
