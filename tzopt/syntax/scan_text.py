"""Text format to a tree. Unlike protobuf's parser, it keeps places and reads on past a mistake."""

from __future__ import annotations

import re
import warnings
from collections.abc import Container, Sequence

from google.protobuf import text_encoding

from tzopt.diagnostics import Fix, Report, Source, Span, quote
from tzopt.syntax import fixes
from tzopt.syntax.tokens import CLOSERS, GiveUp, Tokens, missing_closers
from tzopt.syntax.tree import (
    MAX_DEPTH,
    MAX_VALUES,
    NO_COMMAS,
    TOO_DEEP,
    TOO_MANY_VALUES,
    Braces,
    Scalar,
    TreeEntry,
)

_GLUED = re.compile(r"(?!//)[*/\\|^$?%][^\s{}]*")
_FORM = "write `name: value` or `name { ... }`"
_MAX_SURPRISES = 5
_MAX_MISTAKES = 50


def scan_text(source: Source, report: Report, wanted: Container[str] | None) -> Braces:
    """The tree of a file. Top-level blocks that are not `wanted` are skipped, and left empty."""
    # For a missing `}`, braces alone blame the outermost block, and take the rest of a pipeline for
    # its contents. The indentation knows which block it was, so it is believed if the counts agree.
    scanner = _Scanner(source, wanted, by_indent=True)
    tree = scanner.file()
    if scanner.unclosed and scanner.unclosed != missing_closers(source.text):
        scanner = _Scanner(source, wanted)
        tree = scanner.file()
    scanner.conclude(report)
    return tree


def scan_value(source: Source, start: int, name: str, report: Report) -> TreeEntry:
    """The one value that makes up the rest of `source`."""
    scanner = _Scanner(source, None, start)
    try:
        scanner.advance()
        entry = scanner.value(name, source.span(0, start - 1), depth=1)
        if scanner.kind != "end":
            scanner.surprise("the end of the value")
    except GiveUp as stop:
        scanner.stop = stop
    scanner.conclude(report)
    return entry


class _Scanner(Tokens):
    """It holds its mistakes back until `conclude`, since the text may be scanned again."""

    def __init__(
        self, source: Source, wanted: Container[str] | None, start: int = 0, by_indent: bool = False
    ) -> None:
        super().__init__(source, start)
        self.wanted, self.by_indent = wanted, by_indent
        self.mistakes: list[tuple[Span, str, str, Sequence[Fix]]] = []
        self.stop: GiveUp | None = None
        self.unclosed = self.surprises = self.values = 0

    def conclude(self, report: Report) -> None:
        for mistake in self.mistakes:
            report.add("syntax", *mistake)
        if self.stop:
            report.abandon(*self.stop.args)

    @property
    def spaces_before(self) -> Span:
        gap = self.source.text[self.previous_end : self.start]
        return self.source.span(self.previous_end + len(gap.rstrip(" \t")), self.start)

    def on_foreign_comment(self) -> None:
        message = f"{quote(self.token[:2])} does not start a comment"
        self.mistake(self.span, message, "comments start with `#`", fixes.use_hash(self.span))

    def take(self, *marks: str) -> bool:
        if self.token in marks:
            self.advance()
            return True
        return False

    def mistake(self, span: Span, message: str, help: str, edits: Sequence[Fix] = ()) -> None:
        self.mistakes.append((span, message, help, edits))
        if len(self.mistakes) > _MAX_MISTAKES:
            raise GiveUp("too-many", span, "too many mistakes to go on", "mend those above first")

    def surprise(self, expected: str, help: str = _FORM, edits: Sequence[Fix] = ()) -> None:
        """A mistake that says little about what was meant. A few of them end the reading."""
        found = "the end of the text" if self.kind == "end" else quote(self.token, 30)
        self.mistake(self.span, f"expected {expected}, found {found}", help, edits)
        self.surprises += 1
        if self.surprises == _MAX_SURPRISES:
            help = "mend those above first, and check that this is a text-format config"
            raise GiveUp("too-many", self.span, "too many syntax errors to go on", help)

    def skip_line(self) -> None:
        """Move on to the next line or brace, so that one slip is one mistake."""
        line_end = self.source.text.find("\n", self.start)
        self.advance()
        while self.kind != "end" and self.token not in "{}" and not 0 <= line_end < self.start:
            self.count_value()
            self.advance()

    def file(self) -> Braces:
        entries: list[TreeEntry] = []
        try:
            self.advance()
            while self.kind != "end":
                self.entry(entries, depth=0)
        except GiveUp as stop:
            self.stop = stop
        return Braces(entries, self.source.span())

    def entry(self, entries: list[TreeEntry], depth: int) -> None:
        if self.token in ("}", ">"):
            self.surprise("a name", "this closes nothing: remove it, or an earlier one")
            self.advance()
            return
        if self.kind != "word" or not (self.token[0].isalpha() or self.token[0] == "_"):
            self.surprise("a name")
            if self.token in CLOSERS:
                self.braces("{", self.span, depth + 1)
            else:
                self.skip_line()
            return
        name, span = self.token, self.span
        self.advance()
        if self.token in ("=", "\uff1a"):
            help = f"write {quote(name + ': ...')}, with a plain colon"
            colon = Fix.of(self.spaces_before._replace(end=self.end), ":")
            self.mistake(self.span, f"{quote(self.token)} after {quote(name)}", help, [colon])
        if not self.take(":", "=", "\uff1a") and self.token not in ("{", "<", "["):
            gap = self.spaces_before
            colons = [Fix.of(gap, ": ", "Add `:`")] if gap.text and gap.start == span.end else []
            self.surprise(f"`:` or `{{` after {quote(name)}", edits=colons)
        entries.append(self.value(name, span, depth))
        self.take(",", ";")

    def value(self, name: str, span: Span, depth: int) -> TreeEntry:
        if self.token not in ("[", "("):
            return TreeEntry(name, span, [self.item(name, span, depth, listed=False)])
        if self.token == "(":
            message = f"the list for {quote(name)} is in round brackets"
            help = "use square ones: `[1, 2]`"
            self.mistake(self.span, message, help, fixes.use_square_brackets(self.span))
        self.advance()
        values: list[Scalar | Braces] = []
        while self.token not in ("]", ")"):
            values.append(self.item(name, span, depth, listed=True))
            if not self.take(","):
                break
            if self.token == "]":
                message = f"a comma ends the list for {quote(name)}"
                removal = Fix.of(self.source.span(self.previous_end - 1), "", "Remove the comma")
                self.mistake(self.span, message, "remove it", [removal])
        if not self.take("]", ")"):
            self.surprise(f"`,` or `]` in the list for {quote(name)}", "write `[1, 2]`")
            values.append(Scalar("broken", "", self.span))
            if not self.starts_line:
                self.skip_line()
        return TreeEntry(name, span, values, listed=True)

    def item(self, name: str, span: Span, depth: int, listed: bool) -> Scalar | Braces:
        self.count_value()
        if self.token in CLOSERS:
            if depth == 0 and self.wanted is not None and name not in self.wanted:
                return self.skipped_braces(name, span)
            return self.braces(name, span, depth + 1)
        if self.kind == "string":
            return self.string()
        if self.kind == "word" and not self.is_next_name():
            return self.word(name, listed)
        broken = Scalar("broken", "", self.span)
        if self.kind == "curly":
            message, help = f"curly quotes in {quote(name)}", 'use straight ones: "..."'
            self.mistake(self.span, message, help, fixes.straighten_quotes(self.span))
            self.advance()
        elif self.kind == "unclosed":
            message = f"the string for {quote(name)} is not closed"
            help = f"end it with {self.token[0]} on the same line"
            self.mistake(self.span, message, help, fixes.close_string(self.span))
            self.advance()
        elif self.kind in ("word", "end") or self.token in ("}", ">"):
            self.mistake(span, f"{quote(name)} has no value", "give it one, or remove it")
        else:
            self.surprise(f"a value for {quote(name)}")
            self.skip_line()
        return broken

    def count_value(self) -> None:
        self.values += 1
        if self.values > MAX_VALUES:
            raise GiveUp("too-large", self.span, *TOO_MANY_VALUES)

    def is_next_name(self) -> bool:
        following = self.source.text[self.end : self.end + 20].lstrip(" ")
        return self.token[0].isalpha() and following.startswith((":", "{"))

    def word(self, name: str, listed: bool) -> Scalar:
        text = self.source.text
        if glued := _GLUED.match(text, self.end):  # such as a pattern with no quotes, or `1/3`
            self.end = glued.end()
        scalar = Scalar("word", self.span.text, self.span)
        if text.startswith(",", self.end) and self.token[-1].isdigit():
            # In a list `[1,2]` is two numbers, but no number is written as `000` or `05`.
            pattern = r"(?:,0\d[\w.+-]*)+" if listed else r"(?:,\d[\w.+-]*)+"
            if rest := re.compile(pattern).match(text, self.end):
                self.end = rest.end()
                number = self.span
                scalar = Scalar("broken", "", number)
                message = f"the number {quote(number.text)} for {quote(name)} has a comma in it"
                self.mistake(number, message, NO_COMMAS, fixes.replace_commas(number))
        self.advance()
        return scalar

    def string(self) -> Scalar:
        start, pieces = self.start, list[str]()
        while self.kind == "string":  # neighbouring strings are one, as in C
            if pieces:
                self.count_value()
            pieces.append(self.token[1:-1])
            self.advance()
        span = self.source.span(start, self.previous_end)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python's, about "\." and the like
                text = b"".join(map(text_encoding.CUnescape, pieces)).decode()
        except UnicodeError:
            return Scalar("undecodable", "", span)  # an error only if the field is ours
        return Scalar("string", text, span)

    def braces(self, name: str, span: Span, depth: int) -> Braces:
        if depth > MAX_DEPTH:
            raise GiveUp("too-large", self.span, *TOO_DEEP)
        closer, entries = CLOSERS[self.token], list[TreeEntry]()
        indent = self.indent(span.start) if self.by_indent else 0
        self.advance()
        while self.kind != "end" and not (self.by_indent and self.has_left(indent, closer)):
            if self.take(closer):
                return Braces(entries, span)
            self.entry(entries, depth)
        self.never_closed(name, span, closer)
        return Braces(entries, span)

    def skipped_braces(self, name: str, span: Span) -> Braces:
        if not self.skip_block():
            self.never_closed(name, span, CLOSERS[self.token])
        self.advance()
        return Braces([], span)

    def never_closed(self, name: str, span: Span, closer: str) -> None:
        self.unclosed += 1
        self.mistake(span, f"{quote(name)} is never closed", f"add `{closer}` where it ends")

    def indent(self, position: int) -> int:
        line = self.source.text[max(0, position - 200) : position].rpartition("\n")[2].expandtabs()
        return len(line) - len(line.lstrip())

    def has_left(self, indent: int, closer: str) -> bool:
        """Whether this token starts a line that is too far left to be in a block at `indent`."""
        return self.starts_line and self.indent(self.start) < indent + (self.token != closer)
