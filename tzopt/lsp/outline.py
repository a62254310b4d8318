"""What stands at each place of a config, as text or JSON, however unfinished it is.

It reads the scanner's tokens, and not its tree. A tree has no half-typed name and broken JSON has
no tree, and those are just the places where an editor asks for help.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tzopt.diagnostics import Source, Span
from tzopt.syntax import schema
from tzopt.syntax.files import PIPELINE_KEYS
from tzopt.syntax.tokens import CLOSERS, GiveUp, Tokens


@dataclass(eq=False)
class Block:
    """One pair of braces that the schema knows, or the whole file."""

    message: schema.Descriptor
    is_json: bool
    names: list[Span] = field(default_factory=list)
    """Those that a colon or a brace follows."""
    # How far its latest entry has got.
    latest: str = ""
    after_colon: bool = False
    in_list: bool = False

    def field_named(self, name: str) -> schema.Field | None:
        return schema.field_named(self.message, name, json=self.is_json)

    def place(self, span: Span, is_value: bool) -> Place:
        if is_value:
            return Place("value", span, self, self.field_named(self.latest))
        return Place("name", span, self, self.field_named(span.unquoted))


class Place(NamedTuple):
    """A name or a value; or an empty span, where one could be written."""

    role: Literal["name", "value"]
    span: Span
    block: Block
    field: schema.Field | None
    """The one that is named, or that takes the value."""


class Outline:
    """The places in our blocks. Other blocks, which are most of a pipeline, are passed over."""

    def __init__(self, source: Source, cursor: int = -1) -> None:
        self.is_json = source.text.lstrip().startswith("{")
        self.top = self.config = Block(schema.ROOT, self.is_json)
        """`config` is a pipeline's `train_config`, or else the whole file."""
        self.extends: Span | None = None
        """The base's path, with its quotes."""
        self.at_cursor: Place | None = None
        self._cursor = source.span(cursor, cursor)
        self._open = [self.top]
        self._tokens = Tokens(source, source.text.index("{") + 1 if self.is_json else 0)
        with suppress(GiveUp):
            self._walk()
        if self.at_cursor and self.at_cursor.block is self.top and self.config is not self.top:
            self.at_cursor = None  # beside `train_config`, every field is the trainer's

    def _walk(self) -> None:
        tokens = self._tokens
        tokens.advance()
        while True:
            inner = self._open[-1]
            if not self.at_cursor and self._is_cursor_before_token():
                self.at_cursor = inner.place(self._cursor, inner.after_colon or inner.in_list)
            if tokens.kind == "end":
                return
            if tokens.kind != "mark":
                self._take_word(inner)
                continue
            if tokens.token in CLOSERS:
                inner.after_colon = False
                if block := self._block_in(inner):
                    self._open.append(block)
                elif not tokens.skip_block():
                    return
            elif tokens.token in CLOSERS.values() and len(self._open) > 1:
                self._open.pop()
            elif tokens.token == ":":
                inner.after_colon = True
            elif tokens.token in ("[", "]"):
                inner.after_colon, inner.in_list = False, tokens.token == "["
            tokens.advance()

    def _is_cursor_before_token(self) -> bool:
        """In the space before it, and not in a comment there."""
        tokens, cursor = self._tokens, self._cursor.start
        if not tokens.previous_end <= cursor <= tokens.start:
            return False
        return not tokens.source.text[tokens.previous_end : cursor].rpartition("\n")[2].strip()

    def _take_word(self, inner: Block) -> None:
        tokens, word = self._tokens, self._tokens.span
        tokens.advance()
        # What follows decides first, so that a missing value or `]` spoils only its own entry.
        if tokens.token in CLOSERS or (tokens.token == ":" and not tokens.starts_line):
            inner.names.append(word)
            is_value = False
        else:
            continues_string = word.text[0] in "\"'" and not self.is_json
            is_value = inner.after_colon or inner.in_list or continues_string
        place = inner.place(word, is_value)
        # At the end of a word, the cursor is still typing it. After a closing quote it is not.
        if word.start <= self._cursor.start <= word.end - word.is_quoted:
            self.at_cursor = place
        if is_value and place.field and place.field.name == "extends":
            self.extends = self.extends or word
        inner.after_colon = False
        if not is_value:
            inner.latest, inner.in_list = word.unquoted, False

    def _block_in(self, outer: Block) -> Block | None:
        """The block that the latest name opens, if it is one of ours."""
        if outer is self.top and outer.latest in PIPELINE_KEYS:
            self.config = Block(schema.ROOT, self.is_json)
            return self.config
        named = outer.field_named(outer.latest)
        return Block(named.message_type, self.is_json) if named and named.message_type else None
