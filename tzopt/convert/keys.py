"""One block of another tool's file, read key by key. Each value keeps its place."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from tzopt.diagnostics import Report, Span, listing, quote
from tzopt.syntax.names import snake_case
from tzopt.syntax.tree import Braces, Scalar, TreeEntry

MAX_VALUES = 20_000
"""Of the training arguments. A dump of all of Trainer's has a few hundred."""
TOO_MANY_VALUES = f"more than {MAX_VALUES:,} values", "keep only the training arguments"
_LONGEST_TEXT = 10_000

Fields = dict[str, Any]
"""A block of our config. Its values are plain or `Given`, and blocks and lists of those."""


class Given(NamedTuple):
    """A value, with the place in the source to blame for it."""

    value: Any
    span: Span


class Keys:
    """As in the source tools, null leaves a key out, and the last of two equal keys counts."""

    def __init__(self, braces: Braces, report: Report) -> None:
        self.span, self.report = braces.span, report
        self.defaults: Mapping[str, Any] = {}
        """They take the place of those that the readers give."""
        self._entries: dict[str, list[TreeEntry]] = {}
        self._read: set[str] = set()
        for entry in braces.entries:
            name = snake_case(entry.name) if entry.json else entry.name
            self._entries.setdefault(name, []).append(entry)

    def __contains__(self, name: str) -> bool:
        values = self._entries[name][-1].values if name in self._entries else []
        return any(value[:2] != ("word", "null") for value in values)

    def is_null(self, name: str) -> bool:
        return name in self._entries and name not in self

    def is_file_name(self, name: str) -> bool:
        """Whether it has a text that is not JSON, where a block could stand."""
        value = self._last(name)
        return isinstance(value, Scalar) and not value.text.startswith("{")

    def is_on(self, name: str) -> bool:
        """Whether it is there, and is not false, 0 or empty."""
        match self._last(name):
            case Scalar(_, text):
                return text.lower() not in ("", "false", "0", "0.0")
            case Braces(entries):
                return bool(entries)
        return False

    def at(self, name: str) -> Span:
        return self._entries[name][-1].span if name in self._entries else self.span

    def unread(self) -> list[str]:
        return [name for name in self._entries if name in self and name not in self._read]

    def unread_entries(self) -> list[TreeEntry]:
        return [entries[-1] for name, entries in self._entries.items() if name not in self._read]

    def places(self) -> set[Span]:
        return {entries[-1].span for entries in self._entries.values()}

    def number(self, name: str, default: float | None = None) -> Given:
        return self._scalar(name, default, "a number", _number)

    def count(self, name: str, default: int | None = None) -> Given:
        return self._scalar(name, default, "a whole number", _whole_number)

    def flag(self, name: str, default: bool) -> Given:
        return self._scalar(name, default, "`true` or `false`", _truth)

    def text(self, name: str, default: str | None = None) -> Given:
        return self._scalar(name, default, "a name", str)

    def fields(self, **defaults: float | bool) -> Fields:
        """Numbers and flags that have the same names in a config."""
        return {
            name: self.flag(name, value) if isinstance(value, bool) else self.number(name, value)
            for name, value in defaults.items()
        }

    def choice(self, name: str, default: str, known: Collection[str]) -> Given:
        """If `known` is a dict, this gives what it has for the value."""
        value, span = self.text(name, default)
        if value not in known:
            message = f"`{name}` {quote(value)} has no equal in a config"
            self.refuse(name, message, f"those that convert are {listing(known, len(known))}")
        return Given(known[value] if isinstance(known, dict) else value, span)

    def block(self, name: str) -> Keys:
        """An empty one, where it is left out."""
        return self._as_block(name, self._last(name) or Braces([], self.span))

    def mapping(self, name: str) -> Keys:
        """A block, or one that is written as a JSON text."""
        value = self._last(name)
        if isinstance(value, Scalar) and len(value.text) <= _LONGEST_TEXT:
            with suppress(ValueError, RecursionError):
                if isinstance(fields := json.loads(value.text), dict):
                    return Keys(as_tree(fields, value.span), self.report)
        return self.block(name)

    def blocks(self, name: str) -> Iterator[Keys]:
        self._read.add(name)
        for entry in self._entries.get(name, ()):
            yield from (self._as_block(name, value) for value in entry.values)

    def pairs(self, name: str) -> Keys:
        """A block, or a text of the form `a=1, b=2`."""
        value = self._last(name)
        if not isinstance(value, Scalar) or len(value.text) > _LONGEST_TEXT:
            return self.block(name)
        pairs = (pair.partition("=") for pair in value.text.replace(" ", "").split(",") if pair)
        entries = [
            TreeEntry(key, value.span, [value._replace(text=text)]) for key, _, text in pairs
        ]
        return Keys(Braces(entries, value.span), self.report)

    def one_of(self, names: Collection[str], noun: str) -> str:
        """The one of these blocks that is there."""
        found = [name for name in names if name in self]
        if len(found) > 1:
            message = f"`{found[1]}` is given beside `{found[0]}`"
            self.report.abandon("duplicate", self.at(found[1]), message, "keep one of them")
        if not found:
            help = f"those that convert are {listing(names, len(names))}"
            self.report.abandon("missing", self.span, f"there is no {noun} that converts", help)
        return found[0]

    def refuse(self, name: str, message: str, help: str) -> NoReturn:
        """Without this key, the result would be another recipe."""
        self.report.abandon("unsupported", self.at(name), message, help)

    def refuse_key(self, name: str, help: str) -> NoReturn:
        self.refuse(name, f"{quote(name)} has no equal in a config", help)

    def refuse_unread(self) -> None:
        for name in self.unread():
            self.refuse_key(name, "remove it, and add what it does to the result")

    def warn(self, name: str, message: str, help: str, code: str = "inexact") -> None:
        self._read.add(name)  # so that it is reported once
        self.report.add(code, self.at(name), message, help)

    def _last(self, name: str) -> Scalar | Braces | None:
        *earlier, last = self._entries.get(name, [None])
        self._read.add(name)
        for entry in filter(None, earlier[:3]):
            message = f"this `{name}` does nothing, since line {self.at(name).line} has another"
            self.report.add("no-effect", entry.span, message, "keep one of them")
        return last.values[-1] if last and name in self else None

    def _as_block(self, name: str, value: Scalar | Braces) -> Keys:
        if isinstance(value, Scalar):
            message = f"`{name}` takes a block of names and values"
            self.report.abandon("bad-value", value.span, message, "write it as one")
        return Keys(value, self.report)

    def _scalar(self, name: str, default: Any, kind: str, parse: Callable[[str], Any]) -> Given:
        value, default = self._last(name), self.defaults.get(name, default)
        if value is None and default is None:
            self.report.abandon("missing", self.span, f"`{name}` is missing", "add it")
        if value is None:
            return Given(default, self.span)
        if isinstance(value, Scalar) and not self._entries[name][-1].listed:
            with suppress(ValueError):
                return Given(parse(value.text), value.span)
        message = f"`{name}` takes {kind}, not {quote(value.span.text)}"
        return self.report.abandon("bad-value", value.span, message, "write out its one value")


def as_tree(fields: Fields, span: Span) -> Braces:
    """Plain data as a tree whose places are the source's, so that diagnostics point there."""
    entries = []
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        entries += [
            TreeEntry(name, span, [_value(item, span)], isinstance(value, list)) for item in items
        ]
    return Braces(entries, span)


def _value(value: Any, span: Span) -> Scalar | Braces:
    if isinstance(value, Given):
        return _value(*value)
    if isinstance(value, dict):
        return as_tree(value, span)
    if isinstance(value, str):
        return Scalar("string", value, span, json=True)
    # Fifteen digits, so that a tenth of 2e-5 is written as 2e-6.
    text = f"{value:.15g}" if isinstance(value, float) else json.dumps(value)
    return Scalar("word", text, span, json=True)


def _number(text: str) -> float:
    number = float(text.removesuffix("f"))  # protobuf allows `0.1f`
    if not abs(number) < 1e30:
        raise ValueError(text)
    return number


def _whole_number(text: str) -> int:
    if (number := _number(text)) != math.floor(number):
        raise ValueError(text)
    return int(number)


def _truth(text: str) -> bool:
    return ("false", "true", "0", "1", "f", "t", "no", "yes").index(text.lower()) % 2 == 1
