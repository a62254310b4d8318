"""Print a config as it will be used: overrides applied, and defaults written out.

The output loads again and trains the same, so it is the record of a run and the thing to diff.
"""

from __future__ import annotations

import argparse

from tzopt.cli.options import add_overrides, print_config
from tzopt.resolve.read import read
from tzopt.resolve.show import as_record, fill_defaults

EXAMPLE = "tzopt show train.config --set num_steps=5000 > record.config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="a config, or a TorchEasyRec pipeline")
    parser.add_argument("--format", choices=("text", "json"), default="text", help="how to print")
    add_overrides(parser)


def run(options: argparse.Namespace) -> int:
    config, recipe, report = read(options.path, options.overrides)
    report.conclude()
    fill_defaults(config, recipe)
    print_config(as_record(config, options.format))
    return 0
