"""The text of a config, places in it, and the edits and settings that belong to those places."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Source:
    """Named text, with its line ends made uniform."""

    def __init__(self, path: str, text: str = "", *, is_override: bool = False) -> None:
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
    def is_quoted(self) -> bool:
        text = self.text
        return len(text) > 1 and text[0] in "\"'" and text[-1] == text[0]

    @property
    def unquoted(self) -> str:
        return self.text.strip("\"'")

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def seen_from(self, other: Span) -> str:
        """This place in words, for a diagnostic that stands at `other`."""
        if self.source.path == other.source.path:
            return f"line {self.line}"
        return f"line {self.line} of {self.source.path}"


MODEL = Source("<model>").span()
"""The place of a mistake that is in the model or the order of calls, and in no line of a config."""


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


@dataclass(eq=False)
class Section:
    """The settings inside one pair of braces, as plain values, each with its place."""

    name: str = ""
    span: Span = MODEL
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Each field that takes values, in the schema's order. None where it has no default."""
    values: dict[str, Any] = field(default_factory=dict)
    """What was written. Lists are tuples, and enums their names."""
    spans: dict[str, list[Span]] = field(default_factory=dict)
    children: dict[str, list[Section]] = field(default_factory=dict)
    """By the field's name. The member of a oneof is there under the oneof's name too."""
    damaged: set[str] = field(default_factory=set)
    """Fields and oneofs with a reported mistake. Checks pass them by, so it is reported once."""

    def __getitem__(self, name: str) -> Any:
        """The field's value or default; None if it has neither, or there is no such field."""
        return self.values.get(name, self.defaults.get(name))

    def settings(self) -> dict[str, Any]:
        """Each field that has a value or a default."""
        known = {name: self[name] for name in self.defaults if self[name] is not None}
        return known | self.values

    def has(self, name: str) -> bool:
        return name in self.spans and name not in self.damaged

    def lacks(self, *names: str) -> bool:
        """Whether the text surely has none of these fields or oneofs."""
        return not any(name in self.spans or name in self.damaged for name in names)

    def is_off(self, name: str) -> bool:
        """Whether it has this field, and its value is surely 0, false or NONE."""
        return self[name] in (0, "NONE") and name not in self.damaged

    def at(self, name: str, index: int = 0) -> Span:
        return self.spans.get(name, [self.span])[index]

    def child(self, field_or_oneof: str) -> Section | None:
        return self.children.get(field_or_oneof, [None])[0]

    def overridden(self, other: Section, *names: str) -> Section:
        """A copy in which these fields are those of `other`, wherever it has written them."""
        return replace(
            self,
            values=self.values | {n: other.values[n] for n in names if n in other.values},
            spans=self.spans | {n: other.spans[n] for n in names if n in other.spans},
            damaged=self.damaged | other.damaged.intersection(names),
        )


def from_python(origin: str, values: Mapping[str, Any]) -> Section:
    """Settings that came as arguments, with a text made up for diagnostics to point into."""
    pieces = {name: f"{name}={value!r}" for name, value in values.items()}
    source, spans, start = Source(origin, ", ".join(pieces.values())), {}, 0
    for name, piece in pieces.items():
        spans[name] = [source.span(start, start + len(piece))]
        start += len(piece) + len(", ")
    return Section(origin, source.span(), values=dict(values), spans=spans)
