"""The `tzopt` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import tzopt
from tzopt.config.diagnostics import ConfigError

_COMMANDS = {
    "check": "report every mistake in config files",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 when all is well, 1 for a bad config, 2 for wrong use."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tzopt", description="A config compiler for PyTorch and TorchRec optimizers."
    )
    parser.add_argument("--version", action="version", version=f"tzopt {tzopt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if arguments[:1] == [name]:  # the others' imports would only slow this one down
            module = importlib.import_module(f"tzopt.cli.{name}")
            command.description, command.epilog = module.__doc__, f"example:\n  {module.EXAMPLE}"
            command.set_defaults(run=module.run, parser=command)
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except ConfigError as error:
        print(error if error.diagnostics else f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
