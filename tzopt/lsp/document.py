"""A text in the editor, and the way between its positions and a `Source`'s offsets."""

from __future__ import annotations

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from lsprotocol import types
from pygls.uris import to_fs_path

from tzopt.diagnostics import Diagnostic, Source, Span

# A client counts columns in code units of one of these: Python's codec, and the bytes in a unit.
_UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Document:
    """One version of a text. An edit makes a new one."""

    def __init__(self, uri: str, text: str, encoding: str, version: int | None = None) -> None:
        self.uri, self.encoding, self.version = uri, encoding, version
        self.path = to_fs_path(uri) or None  # None for a buffer that is no file
        self.source = Source(self.path or "<untitled>", text)
        # `Source` drops these two, but the client's text still has them.
        self._byte_order_mark = text[: len(text) - len(text.lstrip("\ufeff"))]
        self._line_end = "\r\n" if "\r\n" in text else "\n"

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.source.text.split("\n"))]

    def offset(self, position: types.Position) -> int:
        """A position past the end of its line, or of the text, means that end."""
        if position.line + 1 >= len(self._line_starts):
            return len(self.source.text)
        start, following = self._line_starts[position.line : position.line + 2]
        line = self.source.text[start : following - 1]
        units = position.character - self._hidden_units(position.line)
        return start + bisect_right(
            range(len(line)), units, key=lambda i: self._units(line[: i + 1])
        )

    def position(self, offset: int) -> types.Position:
        offset = min(offset, len(self.source.text))
        line = bisect_right(self._line_starts, offset) - 1
        before = self.source.text[self._line_starts[line] : offset]
        return types.Position(line, self._hidden_units(line) + self._units(before))

    def range(self, span: Span) -> types.Range:
        return types.Range(self.position(span.start), self.position(span.end))

    def edit(self, span: Span, text: str) -> types.TextEdit:
        return types.TextEdit(self.range(span), text.replace("\n", self._line_end))

    def span_of(self, found: Diagnostic) -> Span:
        start = self._line_starts[found.line - 1] + found.column - 1
        end = self._line_starts[found.end_line - 1] + found.end_column - 1
        return self.source.span(start, end)

    def _units(self, text: str) -> int:
        codec, width = _UNITS[self.encoding]
        return len(text.encode(codec, "surrogatepass")) // width

    def _hidden_units(self, line: int) -> int:
        return self._units(self._byte_order_mark) if line == 0 else 0
