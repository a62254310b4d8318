"""The text of a config, and places in it."""

from __future__ import annotations

import codecs
from typing import NamedTuple

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 200_000

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Source:
    """Named text, with its line ends made uniform."""

    def __init__(self, path: str, text: str, *, is_override: bool = False) -> None:
        self.path, self.is_override = path, is_override
        self.text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    def span(self, start: int = 0, end: int | None = None) -> Span:
        return Span(self, start, start + 1 if end is None else end)


class Span(NamedTuple):
    """A stretch of a source. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)


def decode(data: bytes) -> str:
    """Text from a file as any editor may have saved it.

    Bytes that are not UTF-8 become lone surrogates: harmless in a comment, reported in a value.
    """
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    first, second = data[:1], data[1:2]
    if second and (first == b"\0") != (second == b"\0"):
        return data.decode("utf-16-be" if first == b"\0" else "utf-16-le", "replace")
    return data.decode("utf-8", "surrogateescape")
