"""Serve an editor over stdin and stdout: diagnostics, quick fixes, completion and hover.

The editor starts this command, and speaks the Language Server Protocol to it.
"""

from __future__ import annotations

import argparse
import importlib
import sys

EXAMPLE = "tzopt lsp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stdio", action="store_true", help="the only transport; some editors pass this"
    )


def run(options: argparse.Namespace) -> int:
    try:
        # Before version 2, pygls has no such module.
        importlib.import_module("pygls.lsp.server")
    except ImportError:
        print("error: `tzopt lsp` needs pygls: run `pip install 'pygls>=2'`", file=sys.stderr)
        return 1
    from tzopt.lsp.server import make_server

    if sys.stdin.isatty():
        print(
            "Waiting for an editor, which should start this itself. Ctrl-D ends it.",
            file=sys.stderr,
        )
    server = make_server()
    server.start_io()
    return server.protocol.exit_status
