"""Options that several commands share."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from types import ModuleType

from tzopt.config.diagnostics import ConfigError, printable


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


def import_user_module(name: str) -> ModuleType:
    """Import a module that the command line names, from the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(printable(f"cannot import `{name}`: {cause}")) from error
