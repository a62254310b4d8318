"""Tables and headings as text, for a terminal or a pipe. What they are given is only ever text."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tzopt.diagnostics import printable


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


class Screen(NamedTuple):
    """By default a pipe, which has no edge, so that `grep` finds each name whole on one line."""

    width: int = 1_000_000
    colour: bool = False

    @classmethod
    def of_stdout(cls) -> Screen:
        return (
            cls(shutil.get_terminal_size().columns, has_colour()) if sys.stdout.isatty() else PIPE
        )

    def heading(self, text: str) -> str:
        return f"\x1b[1;36m{printable(text)}\x1b[0m" if self.colour else printable(text)

    def table(
        self,
        rows: Iterable[Sequence[str]],
        header: Sequence[str] = (),
        numbers: Collection[str] = (),
    ) -> str:
        """An indented table. The columns that `numbers` names are set flush right."""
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
