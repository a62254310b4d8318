"""JSON to a tree. The standard parser judges the syntax; a second pass finds the places."""

from __future__ import annotations

import json
import re
from collections.abc import Container

from tzopt.diagnostics import Report, Source, Span
from tzopt.syntax.tree import (
    MAX_BLOCKS,
    MAX_DEPTH,
    MAX_VALUES,
    NO_COMMAS,
    TOO_DEEP,
    TOO_MANY_BLOCKS,
    TOO_MANY_VALUES,
    Braces,
    Scalar,
    TreeEntry,
)

_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_TOKEN = re.compile(rf"{_STRING}|[^\s,:{{}}\[\]]+|[{{}}\[\]]")
_STRING_OR_ODD_SPACE = re.compile(rf"({_STRING})|[\xa0\u2000-\u200b\u202f\u3000\udca0]")
_NEXT_BRACKET = re.compile(rf'[^{{}}\[\]"]*(?:{_STRING}[^{{}}\[\]"]*){{0,1000}}([{{}}\[\]]?)')
# Numbers stay text until their field is known.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_CAUSES = (
    (r"//|/\*|#", "JSON has no comments; the text format has"),
    (r"[“”‘’']", 'use straight double quotes: "..."'),  # noqa: RUF001
    (r"None|True|False", "JSON spells these `true` and `false`; leave out what is `None`"),
    (r",?\s*[}\]]", "look for a comma after the last item, or a missing value"),
    (r"\d", NO_COMMAS),
    (r"=", "write `:` between a name and its value"),
)


def scan_json(source: Source, report: Report, wanted: Container[str] | None) -> Braces:
    """The tree of a file. Top-level objects that are not `wanted` come out empty."""
    text = source.text
    if not text.isascii():
        text = _STRING_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text)
    depth = 0
    for count, match in enumerate(_NEXT_BRACKET.finditer(text)):
        depth += 1 if match[1] in ("{", "[") else -1 if match[1] else 0
        if count > 2 * MAX_BLOCKS:
            report.abandon("too-large", source.span(match.start(1)), *TOO_MANY_BLOCKS)
        if depth > MAX_DEPTH:
            report.abandon("too-large", source.span(match.start(1)), *TOO_DEEP)
    try:
        top = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        causes = (help for sign, help in _CAUSES if re.match(sign, text[error.pos :]))
        help = next(causes, "look for a missing comma, quote or bracket here or just before")
        report.abandon("syntax", source.span(error.pos), f"not valid JSON: {error.msg}", help)
    if not isinstance(top, dict):
        help = 'write `{"dense_optimizer": {...}}`'
        report.abandon("wrong-format", source.span(), "this JSON is not an object", help)
    walker = _Walker(source, text, report)
    return walker.braces(walker.next_token(), wanted)


class _Walker:
    """Walks JSON that is known to be valid."""

    def __init__(self, source: Source, text: str, report: Report) -> None:
        self.source, self.text, self.report = source, text, report
        self.position = self.tokens = 0

    def next_token(self) -> Span:
        match = _TOKEN.search(self.text, self.position)
        assert match
        self.position = match.end()
        self.tokens += 1
        span = self.source.span(*match.span())
        if self.tokens > 2 * MAX_VALUES:  # a name and a value
            self.report.abandon("too-large", span, *TOO_MANY_VALUES)
        return span

    def braces(self, span: Span, wanted: Container[str] | None = None) -> Braces:
        entries = []
        while (key := self.next_token()).text != "}":
            name, first = json.loads(key.text), self.next_token()
            if first.text == "null":  # protobuf's way to leave a field out
                continue
            if wanted is not None and name not in wanted:
                entries.append(TreeEntry(name, key, [self.skip(first)], json=True))
            elif first.text == "[":
                values = []
                while (item := self.next_token()).text != "]":
                    values.append(self.value(item, key))
                entries.append(TreeEntry(name, key, values, listed=True, json=True))
            else:
                entries.append(TreeEntry(name, key, [self.value(first, key)], json=True))
        return Braces(entries, span)

    def value(self, first: Span, key: Span) -> Scalar | Braces:
        if first.text == "{":
            return self.braces(key)
        if first.text == "[":
            self.skip(first)
            return Scalar("word", "[...]", first, json=True)
        if first.text.startswith('"'):
            return Scalar("string", json.loads(first.text), first, json=True)
        return Scalar("word", first.text, first, json=True)

    def skip(self, first: Span) -> Braces:
        _, self.position = _DECODER.raw_decode(self.text, first.start)
        return Braces([], first)
