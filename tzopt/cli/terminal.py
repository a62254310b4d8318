"""Tables and headings for a terminal or a pipe. What they are given is only ever text."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tzopt.cli.options import has_colour
from tzopt.config.diagnostics import printable

_ENDLESS = 1_000_000


def print_heading(text: str) -> None:
    _print(Text(printable(text), style="bold cyan"))


def print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), numbers: Collection[str] = ()
) -> None:
    """An indented table. The columns that `numbers` names are set flush right."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    if not cells:
        return
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    for title in header or [""] * len(cells[0]):
        table.add_column(title, justify="right" if title in numbers else "left", overflow="fold")
    # Let the prose wrap rather than the names, unless those would crowd it out.
    table.columns[0].no_wrap = max(row[0].cell_len for row in cells) <= _width() // 3
    for row in cells:
        table.add_row(*row)
    _print(Padding(table, (0, 0, 0, 2), expand=False))


def _width() -> int:
    """A pipe has no edge, so that `grep` finds each name whole and on one line."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _ENDLESS


def _print(renderable: RenderableType) -> None:
    console = Console(width=_width(), height=25, color_system="standard" if has_colour() else None)
    with console.capture() as captured:
        console.print(renderable)
    for line in captured.get().splitlines():
        print(line.rstrip())
