"""What stands at each place of a config, as text or JSON, however unfinished it is.

The compiler's scanners drop a half-typed name and give up on broken JSON, and those are just the
places where an editor asks for help. This one reports nothing and never gives up.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tzopt.diagnostics import Source, Span
from tzopt.syntax import schema

PIPELINE_KEYS = ("train_config", "trainConfig")

_STRING = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?"""
_TOKEN = re.compile(rf"#[^\n]*|{_STRING}|[\w.+-]+|[{{}}<>\[\]:]")
_NEXT_BRACE = re.compile(rf"""[^{{}}<>"'#]*(?:([{{}}<>])|#[^\n]*|{_STRING}|\Z)""")
_AFTER_A_NAME = re.compile(r"[ \t]*:|\s*[{<]")


@dataclass(eq=False)
class Block:
    """One pair of braces that the schema knows, or the whole file."""

    message: schema.Descriptor
    is_json: bool
    names: list[Span] = field(default_factory=list)
    """Those that a colon or a brace follows."""

    def field_named(self, name: str) -> schema.Field | None:
        return schema.field_named(self.message, name, json=self.is_json)


class Place(NamedTuple):
    """A name, a value or a comment; or an empty span, where one could be written."""

    role: Literal["name", "value", "comment"]
    span: Span
    block: Block
    field: schema.Field | None = None
    """The one that is named, or that takes the value."""
    in_list: bool = False


def unquoted(span: Span) -> str:
    return span.text.strip("\"'")


def is_closed_string(text: str) -> bool:
    return len(text) > 1 and text[0] in "\"'" and text[-1] == text[0]


@dataclass
class _OpenBlock:
    """A block, and how far its latest entry has got."""

    block: Block
    name: str = ""
    after_colon: bool = False
    in_list: bool = False

    def place(self, span: Span, is_value: bool) -> Place:
        if is_value:
            return Place("value", span, self.block, self.block.field_named(self.name), self.in_list)
        return Place("name", span, self.block, self.block.field_named(unquoted(span)))


class Outline:
    """The places in our blocks. Other blocks, which are most of a pipeline, are passed over."""

    def __init__(self, source: Source, cursor: int | None = None) -> None:
        self.source, self._cursor = source, cursor
        self.is_json = source.text.lstrip().startswith("{")
        self.top = self.config = Block(schema.ROOT, self.is_json)
        """`config` is a pipeline's `train_config`, or else the whole file."""
        self.places: list[Place] = []
        self.at_cursor: Place | None = None
        self._open = [_OpenBlock(self.top)]
        self._position = source.text.index("{") + 1 if self.is_json else 0
        for token in self._tokens():
            self._take(token)
        if self.at_cursor and self.at_cursor.block is self.top and self.config is not self.top:
            self.at_cursor = None  # beside `train_config`, every field is the trainer's

    @property
    def extends(self) -> Span | None:
        """The base's path, with its quotes."""
        for place in self.places:
            if place.role == "value" and place.field and place.field.name == "extends":
                return place.span
        return None

    def _tokens(self) -> Iterator[Span]:
        while match := _TOKEN.search(self.source.text, self._position):
            self._pass_gap(match.start())
            self._position = match.end()
            yield self.source.span(*match.span())
        self._pass_gap(len(self.source.text))

    def _pass_gap(self, end: int) -> None:
        if self.at_cursor or self._cursor is None or not self._position <= self._cursor <= end:
            return
        inner, span = self._open[-1], self.source.span(self._cursor, self._cursor)
        self.at_cursor = inner.place(span, inner.after_colon or inner.in_list)

    def _take(self, token: Span) -> None:
        inner, text = self._open[-1], token.text
        if text in ("{", "<"):
            inner.after_colon = False
            self._enter(inner)
        elif text in ("}", ">"):
            if len(self._open) > 1:
                self._open.pop()
        elif text == ":":
            inner.after_colon = True
        elif text in ("[", "]"):
            inner.after_colon, inner.in_list = False, text == "["
        elif text.startswith("#"):
            self._add(Place("comment", token, inner.block))
        else:
            self._take_word(inner, token)

    def _take_word(self, inner: _OpenBlock, token: Span) -> None:
        # What follows decides first, so that a missing value or `]` spoils only its own entry.
        if _AFTER_A_NAME.match(self.source.text, token.end):
            inner.block.names.append(token)
            is_value = False
        else:
            continues_string = token.text[0] in "\"'" and not self.is_json
            is_value = inner.after_colon or inner.in_list or continues_string
        self._add(inner.place(token, is_value))
        inner.after_colon = False
        if not is_value:
            inner.name, inner.in_list = unquoted(token), False

    def _add(self, place: Place) -> None:
        self.places.append(place)
        # At the end of a word, the cursor is still typing it. After a closing quote it is not.
        last = place.span.end - is_closed_string(place.span.text)
        if self._cursor is not None and place.span.start <= self._cursor <= last:
            self.at_cursor = place

    def _enter(self, outer: _OpenBlock) -> None:
        named = outer.block.field_named(outer.name)
        if outer.block is self.top and outer.name in PIPELINE_KEYS:
            self.config = Block(schema.ROOT, self.is_json)
            self._open.append(_OpenBlock(self.config))
        elif named and named.message_type:
            self._open.append(_OpenBlock(Block(named.message_type, self.is_json)))
        else:
            self._skip_block()

    def _skip_block(self) -> None:
        depth = 1
        for match in _NEXT_BRACE.finditer(self.source.text, self._position):
            if match[1]:
                depth += 1 if match[1] in "{<" else -1
                if depth == 0:
                    self._position = match.end()
                    return
        self._position = len(self.source.text) + 1  # it never closes, so the very end is in it too
