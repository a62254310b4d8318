"""The `tzopt` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import tzopt
from tzopt.diagnostics import ConfigError, ConfigWarning, printable

_COMMANDS = {
    "check": "report every mistake in config files",
    "explain": "say what each rule, and each parameter of a model, will get",
    "plot": "draw every rule's learning rate over the run",
    "show": "print a config as it will be used, with its defaults",
    "convert": "make a config of a Trainer's arguments, or of EasyRec's",
    "list": "list the optimizers and schedules, or the fields of one",
    "doctor": "check that torch, TorchRec and FBGEMM fit together",
    "lsp": "serve an editor with diagnostics, quick fixes and completion",
}
# With no width, argparse would import `shutil` to ask for one, even when it prints no help.
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, width=78)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it quotes arguments, such as the names from a glob


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 when all is well, 1 for a bad config, 2 for wrong use."""
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # closed, as by `>&-`; the exit status still counts
            setattr(sys, stream, io.StringIO())
    arguments = sys.argv[1:] if argv is None else [*argv]  # here, `list` may be the subcommand
    description = "A config compiler for PyTorch and TorchRec optimizers."
    parser = _Parser(prog="tzopt", description=description, formatter_class=_FORMATTER)
    parser.add_argument("--version", action="version", version=f"tzopt {tzopt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Setting up the other commands would only slow the chosen one down.
    chosen = _COMMANDS.keys() & arguments[:1]
    for name in chosen or _COMMANDS:
        command = commands.add_parser(name, help=_COMMANDS[name], formatter_class=_FORMATTER)
        if chosen:
            module = importlib.import_module(f"tzopt.cli.{name}")
            command.description, command.epilog = module.__doc__, f"example:\n  {module.EXAMPLE}"
            command.set_defaults(run=module.run, parser=command)
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _plain_warnings():
            status: int = options.run(options)
        if not sys.stdout.closed:  # pygls closes it
            sys.stdout.flush()
    except ConfigError as error:
        print(error if error.diagnostics else f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # such as a full disk under `tzopt show > record.config`
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print a config's warnings as diagnostics: Python's format would point into tzopt."""
    show_as_python = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not isinstance(message, ConfigWarning):
            show_as_python(message, category, *place)
        elif message.diagnostic:
            print(message, end="\n\n", file=sys.stderr)
        else:
            print(f"warning: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", ConfigWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
