"""Print a config as it will be used: overrides applied, and defaults written out.

The output loads again and trains the same, so it is the record of a run and the thing to diff.
"""

from __future__ import annotations

import argparse

from tzopt.cli.options import add_overrides, print_config
from tzopt.resolve.read import load
from tzopt.resolve.show import show

EXAMPLE = "tzopt show train.config --set num_steps=5000 > record.config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="a config, or a TorchEasyRec pipeline")
    parser.add_argument("--format", choices=("text", "json"), default="text", help="how to print")
    add_overrides(parser)


def run(options: argparse.Namespace) -> int:
    print_config(show(load(options.path, options.overrides), options.format))
    return 0
