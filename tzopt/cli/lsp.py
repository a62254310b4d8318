"""Serve an editor over stdin and stdout: diagnostics, quick fixes, completion and hover.

The editor starts this command, and speaks the Language Server Protocol to it.
"""

from __future__ import annotations

import argparse
import sys

EXAMPLE = "tzopt lsp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stdio", action="store_true", help="the only transport; some editors pass this"
    )


def run(options: argparse.Namespace) -> int:
    try:
        from tzopt.lsp.server import server
    except ImportError:  # also under pygls 1, whose modules have other names
        print("error: `tzopt lsp` needs pygls: run `pip install 'pygls>=2'`", file=sys.stderr)
        return 1
    if sys.stdin.isatty():
        note = "Waiting for an editor, which should start this itself. Ctrl-D ends it."
        print(note, file=sys.stderr)
    server.start_io()
    return server.protocol.exit_status
