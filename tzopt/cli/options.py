"""Options that several commands share."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import tzopt
from tzopt.diagnostics import ConfigError, config_error, printable
from tzopt.resolve.read import read
from tzopt.resolve.recipe import Recipe

if TYPE_CHECKING:
    from tzopt.plan.trace import RateTrace

_MOST_CURVES, _MOST_TURNS = 2_500, 50_000
_LENGTHS = {
    "steps": "the run's calls to step()",
    "epochs": "the run's epochs",
    "tokens": "the run's tokens, under `schedule_unit: TOKENS`",
}


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="override a field, such as dense_optimizer.adam_optimizer.lr=3e-4",
    )


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module, which registers your optimizers or schedules",
    )


def add_recipe_options(parser: argparse.ArgumentParser) -> None:
    """Those that `load_recipe` reads."""
    for unit, meaning in _LENGTHS.items():
        length = partial(count, bits=64 if unit == "tokens" else 32)
        help = f"{meaning}; replaces `num_{unit}`"
        parser.add_argument(f"--{unit}", type=length, metavar="N", help=help)
    add_imports(parser)
    add_overrides(parser)


def count(text: str, bits: int = 32) -> int:
    try:
        number = int(text) if text.isdecimal() else float(text)  # a float has only 53 bits
    except ValueError:
        number = 0.0
    if not (1 <= number < 2**bits and number == int(number)):
        problem = f"is not a count below 2^{bits}, such as 5000 or 1e6"
        raise argparse.ArgumentTypeError(f"{text!r} {problem}")
    return int(number)


def load_recipe(path: str, options: argparse.Namespace) -> Recipe:
    """A config under `--import`, `--set` and the run's length, with its schedules loaded."""
    from tzopt.plan.planner import with_plugins_loaded

    for name in options.imports:
        import_user_module(name)
    lengths = [f"num_{unit}={n}" for unit in _LENGTHS if (n := getattr(options, unit))]
    _, recipe, report = read(path, options.overrides + lengths)
    report.conclude()
    _check_size(recipe)
    try:
        with users_code("a custom schedule fails"):
            return with_plugins_loaded(recipe)
    except ConfigError as error:
        if error.__cause__:
            raise
        raise ConfigError(f"{error}; here, pass `--import MODULE`", error.diagnostics) from error


def _check_size(recipe: Recipe) -> None:
    """Each rule's curves are traced one by one."""
    curves = sum(1 + len(rule.varying) for rule in recipe.rules)
    turns = sum(len(schedule.landmarks()) for schedule in recipe.schedules)
    if curves > _MOST_CURVES or turns > _MOST_TURNS:
        message = f"its rules have {curves:,} curves with {turns:,} turns, too many to trace"
        help = f"stay within {_MOST_CURVES:,} and {_MOST_TURNS:,}, or use `tzopt show`"
        raise config_error("too-large", message, help, recipe.written.span)


def sample(trace: RateTrace) -> None:
    """The first time, since a plugin's schedule may fail."""
    with users_code(f"the schedule of `{trace.rule.name}` fails"):
        trace.samples_until(trace.length)


def print_config(text: str) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # as configs are read, whatever the locale
    sys.stdout.write(text)


def import_user_module(name: str) -> ModuleType:
    """Import a module that the command line names, from the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with users_code(f"cannot import `{name}`"):
        return importlib.import_module(name)


@contextmanager
def users_code(failure: str, remedy: str = "") -> Iterator[None]:
    """Run code that may do anything: it prints to stderr, and fails with one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(":. ")
        message = f"{failure}: {cause}{_users_line(error)}" + (f". {remedy}" if remedy else "")
        raise ConfigError(printable(message)) from error


def _users_line(error: BaseException) -> str:
    """The last line in the traceback that is in no library."""
    import traceback

    libraries = [os.path.dirname(module.__file__ or "") + os.sep for module in (tzopt, os)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = frame.filename
        if not path.startswith(("<", *libraries)) and f"-packages{os.sep}" not in path:
            return f" (at {os.path.basename(path)}:{frame.lineno})"
    return ""
