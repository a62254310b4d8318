"""Tables and headings as text, for a terminal or a pipe. What they are given is only ever text."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tzopt.diagnostics import printable

_WIDEST_COLUMN = 200  # a longer cell pushes on the rest of its own row


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


class Screen(NamedTuple):
    """By default a pipe, which has no edge, so that `grep` finds each name whole on one line."""

    width: int = 1_000_000
    colour: bool = False

    @classmethod
    def of_stdout(cls) -> Screen:
        if not sys.stdout.isatty():
            return PIPE
        import shutil  # slow, and `check` has no use for it

        return cls(shutil.get_terminal_size().columns, has_colour())

    def heading(self, text: str) -> str:
        return f"\x1b[1;36m{printable(text)}\x1b[0m" if self.colour else printable(text)

    def table(
        self,
        rows: Iterable[Sequence[str]],
        header: Sequence[str] = (),
        numbers: Collection[str] = (),
    ) -> str:
        """An indented table. The columns that `numbers` names are set flush right."""
        if self == PIPE:
            return _aligned(list(rows), header, numbers)
        from rich import console, padding, table, text  # slow, and `check` has no use for it

        if not (cells := [[text.Text(printable(cell)) for cell in row] for row in rows]):
            return ""
        grid = table.Table(box=None, show_header=bool(header), pad_edge=False)
        for title in header or [""] * len(cells[0]):
            grid.add_column(title, justify="right" if title in numbers else "left", overflow="fold")
        # Let the prose wrap rather than the names, unless those would crowd it out.
        grid.columns[0].no_wrap = max(row[0].cell_len for row in cells) <= self.width // 3
        for row in cells:
            grid.add_row(*row)
        out = console.Console(
            width=self.width,
            height=25,
            color_system="standard" if self.colour else None,
            force_jupyter=False,
        )
        with out.capture() as captured:
            out.print(padding.Padding(grid, (0, 0, 0, 2), expand=False))
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


PIPE = Screen()


def _aligned(rows: list[Sequence[str]], header: Sequence[str], numbers: Collection[str]) -> str:
    """For a pipe. rich takes a millisecond for each row, and a plan may have thousands."""
    cells = [list(map(printable, row)) for row in ([header, *rows] if header and rows else rows)]
    columns = []
    for title, column in zip_longest(header if rows else (), zip(*cells, strict=True)):
        width = min(max(map(len, column)), _WIDEST_COLUMN)
        columns.append([c.rjust(width) if title in numbers else c.ljust(width) for c in column])
    return "\n".join(f"  {'  '.join(row)}".rstrip() for row in zip(*columns, strict=True))
