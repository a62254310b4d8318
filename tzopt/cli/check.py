"""Report every mistake in config files, without importing torch.

Folders are searched for *.config files, and for *.json files that name an optimizer block.
Exit status: 0 when clean or only warned, 1 on errors, 2 on wrong use.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os

from tzopt.cli.folders import configs_in
from tzopt.cli.options import add_imports, add_overrides, import_user_module
from tzopt.diagnostics import Diagnostic, printable, render
from tzopt.diagnostics.codes import ERRORS, LIFTABLE, WARNINGS
from tzopt.resolve.read import read
from tzopt.terminal import has_colour

EXAMPLE = "tzopt check --strict configs/ train.config"

_COLOURS = {"error": "\x1b[1;31m", "warning": "\x1b[1;33m"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file or a folder")
    parser.add_argument(
        "--format", choices=("text", "json", "github"), default="text", help="how to print"
    )
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="silence this warning"
    )
    parser.add_argument(
        "--deep",
        action="store_true",
        help="import custom optimizers and schedules, and hold `params` against them",
    )
    parser.add_argument(
        "--for",
        dest="route",
        choices=("build", "dispatcher"),
        default="build",
        help="with dispatcher, also report what its calls would refuse or leave to the trainer",
    )
    add_imports(parser)
    add_overrides(parser)


def run(options: argparse.Namespace) -> int:
    ignored = {code for codes in options.ignore for code in codes.split(",")}
    for code in ignored - set(WARNINGS):
        is_error = code in ERRORS + LIFTABLE
        problem = "is an error, which cannot be ignored" if is_error else "is not a code"
        options.parser.error(f"{code!r} {problem}; the warnings are {', '.join(WARNINGS)}")
    if options.imports and not options.deep:
        options.parser.error("--import needs --deep")
    files: dict[str, None] = {}
    for path in options.paths:
        if not os.path.exists(path):
            options.parser.error(f"no such file or folder: {path}")
        inside = list(configs_in(path)) if os.path.isdir(path) else [path]
        if not inside:
            options.parser.error(f"no *.config file in {path}")
        files.update(dict.fromkeys(inside))
    for name in options.imports:
        import_user_module(name)
    extra = []
    if options.route == "dispatcher":  # it imports most of the planner, which slows every start
        from tzopt.plan.check_dispatcher import check_for_dispatcher

        extra.append(check_for_dispatcher)
    if options.deep:
        extra.append(import_user_module("tzopt.plugins.deep_check").check_plugins)
    found = [
        diagnostic
        for path in files
        for diagnostic in read(path, options.overrides, extra).report.diagnostics
        if diagnostic.code not in ignored
    ]
    if options.format == "json":
        _print_json(found)
    elif options.format == "github":
        _print_annotations(found)
    else:
        _print_text(found, len(files))
    return int(any(d.severity == "error" or options.strict for d in found))


def _print_text(found: list[Diagnostic], files: int) -> None:
    coloured = has_colour()
    for diagnostic, text in zip(found, render(found), strict=True):
        label = f"{diagnostic.severity}[{diagnostic.code}]"
        if coloured:
            text = text.replace(label, f"{_COLOURS[diagnostic.severity]}{label}\x1b[0m", 1)
        print(text)
    errors = sum(d.severity == "error" for d in found)
    tally = f"{_count(errors, 'error')}, {_count(len(found) - errors, 'warning')}"
    print(f"Checked {_count(files, 'file')}: {tally}.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _print_json(found: list[Diagnostic]) -> None:
    fields = [f.name for f in dataclasses.fields(Diagnostic) if f.name not in ("excerpt", "fixes")]
    print(json.dumps([{field: getattr(d, field) for field in fields} for d in found], indent=2))


def _print_annotations(found: list[Diagnostic]) -> None:
    in_message = {ord(c): f"%{ord(c):02X}" for c in "%\r\n"}
    in_property = in_message | {ord(c): f"%{ord(c):02X}" for c in ":,"}
    for d in found:
        path = printable(d.path.translate(in_property))
        place = f"file={path},line={d.line},col={d.column},title={d.code}"
        text = f"{d.message}\n{d.help}".translate(in_message)
        print(f"::{d.severity} {place}::{text}")
