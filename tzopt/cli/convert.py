"""Print the config that trains as another tool's file does.

It reads a Trainer's YAML or JSON (transformers, TRL, LLaMA-Factory, axolotl, ms-swift) and
EasyRec's `optimizer_config`. What cannot be carried over exactly is reported on stderr.
"""

from __future__ import annotations

import argparse
import sys

from tzopt.cli.options import count, print_config
from tzopt.convert.files import TOOLS, convert
from tzopt.diagnostics import Report
from tzopt.syntax.files import open_source

EXAMPLE = "tzopt convert sft.yaml --steps 2000 > sft.config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="FILE", help="a Trainer's arguments, or an EasyRec pipeline"
    )
    parser.add_argument(
        "--from", dest="tool", choices=TOOLS, help="whose file it is; left out, the keys tell"
    )
    parser.add_argument(
        "--steps",
        type=count,
        metavar="N",
        help="the run's length in updates, as Trainer's `max_steps` counts; replaces the file's",
    )


def run(options: argparse.Namespace) -> int:
    report = Report(most=100)
    text, tool = convert(open_source(options.path, report), options.tool, options.steps, report)
    report.conclude()
    if options.tool in (None, "trainer"):
        note = f"note: read as a file for {tool}, whose defaults fill in what it leaves out"
        print(f"{note}; `--from` chooses another tool", file=sys.stderr)
    print_config(text)
    return 0
