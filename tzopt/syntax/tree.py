"""A config as it was written: names and values with their places, not yet held to the schema."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tzopt.diagnostics import Span
from tzopt.syntax import schema

MAX_DEPTH = 100
MAX_VALUES = 200_000
MAX_BLOCKS = 1_000_000
"""With those of a pipeline that are not ours, whose values are not counted."""
TOO_MANY_BLOCKS = (f"more than {MAX_BLOCKS:,} blocks", "check that this is a config")
TOO_DEEP = (f"blocks are nested more than {MAX_DEPTH} deep", "look for braces that never close")
TOO_MANY_VALUES = (f"more than {MAX_VALUES:,} values", "check that this is a config")
NO_COMMAS = "use a decimal point (`0.001`) and no thousands separator (`1000`)"


class Scalar(NamedTuple):
    """A bare word or number, a string (unescaped), or something already reported as broken."""

    kind: Literal["word", "string", "undecodable", "broken"]
    text: str
    span: Span
    json: bool = False


class Braces(NamedTuple):
    """The entries inside one pair of braces, or of a whole file."""

    entries: list[TreeEntry]
    span: Span


class TreeEntry(NamedTuple):
    """`name: value`, `name { }`, or (`listed`) `name: [values]`. The span is the name's."""

    name: str
    span: Span
    values: list[Scalar | Braces]
    listed: bool = False
    json: bool = False

    @property
    def single(self) -> Scalar | Braces | None:
        """Its value, unless it has a list."""
        return None if self.listed else self.values[0]

    def field_in(self, descriptor: schema.Descriptor) -> schema.Field | None:
        return schema.field_named(descriptor, self.name, json=self.json)
