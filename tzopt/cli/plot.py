"""Draw every rule's learning rate over the run, and each setting that varies.

Several files overlay. Rules that count epochs, and rates too small to see beside the others, get
axes of their own. A short warmup gets a close-up.
"""

from __future__ import annotations

import argparse
import csv
import os
from dataclasses import replace

from tzopt.cli.chart import Line, check_fits, lay_out, shortened
from tzopt.cli.options import add_recipe_options, load_recipe, sample
from tzopt.diagnostics import ConfigError, printable, quote, warn
from tzopt.plan.notes import PLATEAU_NOTE
from tzopt.plan.timeline import Unit
from tzopt.plan.trace import RateTrace
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule

EXAMPLE = "tzopt plot old.config new.config --steps 100000 -o rates.png"

_SUFFIXES = (".png", ".svg", ".csv")
_LONGEST_NAME = 300  # each row repeats it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a config")
    parser.add_argument(
        "-o", "--output", type=_output, metavar="OUT", help="write a .png, .svg or .csv file"
    )
    add_recipe_options(parser)


def _output(path: str) -> str:
    if os.path.splitext(path)[1].lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{path!r} must end in one of {', '.join(_SUFFIXES)}")
    return path


def run(options: argparse.Namespace) -> int:
    paths = list(dict.fromkeys(options.paths))
    traces = _fill_lengths([(path, c) for path in paths for c in _traces(path, options)])
    is_csv = (options.output or "").lower().endswith(".csv")
    if not is_csv:
        check_fits(len(traces))
    for _, trace in traces:
        sample(trace)
    lines = [
        Line(_label(path if len(paths) > 1 else None, trace), trace, index)
        for index, (path, trace) in enumerate(traces)
    ]
    if options.output is None:
        from tzopt.cli.chart_terminal import print_chart

        print_chart(lay_out(lines))
        return 0
    try:
        if is_csv:
            _write_csv(options.output, traces)
        else:
            _write_image(options.output, lines)
    except OSError as error:
        cause = f"cannot write {quote(options.output, 200)}: {error.strerror or error}"
        raise ConfigError(f"{cause}; give `-o` a file in a folder that you can write") from error
    return 0


def _traces(path: str, options: argparse.Namespace) -> list[RateTrace]:
    recipe = load_recipe(path, options)
    settings = [(rule, "lr") for rule in recipe.rules]
    for rule in [*recipe.rules, *_average_as_rule(recipe)]:
        for setting, schedule in rule.varying:
            if rule.own_value(setting) is None and schedule.uses_lr:
                warn(f"`{rule.name}` varies `{setting}` from a default that only its class knows")
            else:
                settings.append((rule, setting))
    if recipe.plateaus:
        warn(PLATEAU_NOTE)
    traces = [RateTrace.of(rule, recipe, name) for rule, name in settings]
    if unfitted := [t for t in traces if any(schedule.is_open for schedule in t.schedules)]:
        needed = " ".join(dict.fromkeys(trace.option for trace in unfitted))
        raise ConfigError(
            f"{path}: the schedule of {quote(unfitted[0].rule.name)} is fitted to the length of "
            f"the run: pass `{needed}`"
        )
    if partial := next((trace for trace in traces if trace.missing_options), None):
        warn(
            f"{quote(partial.rule.name)} is drawn without its freezing or its `lr_scale` where "
            f"they do not count {partial.unit}s: pass `{' '.join(partial.missing_options)}`"
        )
    return traces


def _average_as_rule(recipe: Recipe) -> list[Rule]:
    if not (averaging := recipe.averaging) or not averaging.varying_decay:
        return []
    values, varying = (("decay", averaging.decay),), (("decay", averaging.varying_decay),)
    return [Rule("ema", "dense", Origin.BLOCK, values=values, varying=varying)]


def _fill_lengths(traces: list[tuple[str, RateTrace]]) -> list[tuple[str, RateTrace]]:
    """Traces of unknown length reach as far as the others; flat ones join them on any axis."""
    moving = [trace for _, trace in traces if not trace.is_flat]
    units, filled, guesses = {trace.unit for trace in moving}, [], {}
    reach: dict[Unit, int] = {}
    for _, trace in traces:
        if not (trace.is_guess and trace.is_flat):
            reach[trace.unit] = max(reach.get(trace.unit, 0), trace.length)
    for path, trace in traces:
        trace = replace(trace, peers=len(traces))
        if trace.is_flat and moving and trace.unit not in units:
            trace = replace(trace, unit=moving[0].unit, length=1, is_guess=True)
        if trace.is_guess:
            trace = replace(trace, length=reach.get(trace.unit, trace.length))
            if not trace.is_flat:
                guesses[trace.option] = f"{trace.length:,} {trace.unit}s"
        filled.append((path, trace))
    for option, extent in guesses.items():
        warn(f"the length of the run is unknown, so this shows {extent}; pass `{option}`")
    return filled


def _name(trace: RateTrace) -> str:
    return trace.rule.name if trace.setting == "lr" else f"{trace.setting}/{trace.rule.name}"


def _label(path: str | None, trace: RateTrace) -> str:
    name = _name(trace) + (" (frozen)" if trace.rule.frozen and trace.setting == "lr" else "")
    return printable(f"{path}: {name}" if path else name)


def _write_csv(output: str, traces: list[tuple[str, RateTrace]]) -> None:
    with open(output, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("file", "rule", "unit", "step", "lr"))
        for path, trace in traces:
            names = _inert(path), _inert(shortened(_name(trace), _LONGEST_NAME)), trace.unit
            writer.writerows((*names, *sample) for sample in trace.samples.items())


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
