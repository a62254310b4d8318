"""An edit that may mend a mistake, for an editor to offer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tzopt.diagnostics.places import Span


class Fix(NamedTuple):
    """`text` takes the place of the characters from `start` to `end`. A line end counts as one."""

    title: str
    start: int
    end: int
    text: str

    @classmethod
    def of(cls, span: Span, text: str, title: str | None = None) -> Fix:
        return cls(title or f"Write `{text}`", span.start, span.end, text)


def respell(span: Span, words: Iterable[str]) -> list[Fix]:
    """A fix for each word that may have been meant. What was in quotes stays in quotes."""
    return [Fix.of(span, f'"{word}"' if span.is_quoted else word) for word in words]
