"""A text in the editor, and the way between its positions and a `Source`'s offsets."""

from __future__ import annotations

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from lsprotocol import types
from pygls.uris import to_fs_path
from pygls.workspace import PositionCodec

from tzopt.diagnostics import Diagnostic, Source, Span


class Document:
    """One version of a text. An edit makes a new one."""

    def __init__(self, uri: str, text: str, encoding: str, version: int | None = None) -> None:
        self.uri, self.encoding, self.version = uri, encoding, version
        self._codec = PositionCodec(encoding)
        self.path = to_fs_path(uri) or None  # None for a buffer that is no file
        self.source = Source(self.path or "<untitled>", text)
        # `Source` drops these two, but the client's text still has them.
        self._byte_order_mark = text[: len(text) - len(text.lstrip("\ufeff"))]
        self._line_end = "\r\n" if "\r\n" in text else "\n"

    @cached_property
    def _lines(self) -> list[str]:
        """As the client has them. pygls would also split at form feeds and the like."""
        return [f"{line}\n" for line in (self._byte_order_mark + self.source.text).split("\n")]

    @cached_property
    def _line_starts(self) -> list[int]:
        """As offsets into the source, so a byte order mark is before 0."""
        return list(accumulate(map(len, self._lines), initial=-len(self._byte_order_mark)))

    def offset(self, position: types.Position) -> int:
        """A position past the end of its line, or of the text, means that end."""
        at = self._codec.position_from_client_units(self._lines, position)
        column = min(at.character, len(self._lines[at.line]) - 1)
        return max(self._line_starts[at.line] + column, 0)

    def position(self, offset: int) -> types.Position:
        offset = min(offset, len(self.source.text))
        line = bisect_right(self._line_starts, offset) - 1
        at = types.Position(line, offset - self._line_starts[line])
        return self._codec.position_to_client_units(self._lines, at)

    def range(self, span: Span) -> types.Range:
        return types.Range(self.position(span.start), self.position(span.end))

    def edit(self, span: Span, text: str) -> types.TextEdit:
        return types.TextEdit(self.range(span), text.replace("\n", self._line_end))

    def span_of(self, found: Diagnostic) -> Span:
        start = max(self._line_starts[found.line - 1], 0) + found.column - 1
        end = max(self._line_starts[found.end_line - 1], 0) + found.end_column - 1
        return self.source.span(start, end)
