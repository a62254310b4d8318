"""The tokens of a text, for the scanner and for an editor. JSON's are among them."""

from __future__ import annotations

import re
from itertools import islice

from tzopt.diagnostics import Source, Span
from tzopt.syntax.tree import MAX_BLOCKS, MAX_DEPTH, TOO_DEEP, TOO_MANY_BLOCKS

CLOSERS = {"{": "}", "<": ">"}

# Repeats of a group are bounded, since `re` keeps memory for each.
# Beside \s: the zero-width characters that come with pasted text, and Latin-1's no-break space.
_TOKEN = re.compile(
    r"""(?:[\s\u200b\ufeff\udca0]+|\#[^\n]*){0,1000}
    (?:(?P<gap>[\s\u200b\ufeff\udca0]|\#[^\n]*)
      |(?P<word>[\w.+-]+)
      |(?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
      |(?P<unclosed>["'][^\n}]*)
      |(?P<curly>[“”‘’„][^“”‘’"'\n]*[“”‘’"']?)
      |(?P<slashes>//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))
      |(?P<end>\Z)
      |(?P<mark>.))""",  # noqa: RUF001
    re.VERBOSE,
)
_NEXT_BRACE = re.compile(
    r"""[^{}<>"'#]*(?:(?:"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?|#[^\n]*)"""
    r"""[^{}<>"'#]*){0,1000}([{}<>]?)"""
)


class GiveUp(Exception):
    """Carries the arguments for `Report.abandon`."""


class Tokens:
    """One token at a time. Its `kind` is a group's name in the pattern above."""

    def __init__(self, source: Source, start: int = 0) -> None:
        self.source = source
        self.kind = self.token = ""
        self.start = self.end = self.previous_end = start
        self._skipped = 0

    @property
    def span(self) -> Span:
        return Span(self.source, self.start, self.end)

    @property
    def starts_line(self) -> bool:
        return "\n" in self.source.text[self.previous_end : self.start]

    def advance(self) -> None:
        """Move to the next token, past any space and comments."""
        self.previous_end = self.end
        while True:
            match = _TOKEN.match(self.source.text, self.end)
            assert match and match.lastgroup
            self.kind = match.lastgroup
            self.token, (self.start, self.end) = match[self.kind], match.span(self.kind)
            if self.kind == "slashes":
                self.on_foreign_comment()
            elif self.kind != "gap":
                return

    def on_foreign_comment(self) -> None:
        """Called as a `//` or `/* */` is passed over."""

    def skip_block(self) -> bool:
        """Take all of the block that this token opens as one token. Returns whether it closes."""
        depth = 0
        for match in _NEXT_BRACE.finditer(self.source.text, self.start):
            depth += 1 if match[1] in CLOSERS else -1 if match[1] else 0
            if depth == 0:
                break
            self._skipped += 1
            if self._skipped > 2 * MAX_BLOCKS:
                raise GiveUp("too-large", self.source.span(match.start(1)), *TOO_MANY_BLOCKS)
            if depth > MAX_DEPTH:
                raise GiveUp("too-large", self.source.span(match.start(1)), *TOO_DEEP)
        self.end = match.end()
        return depth == 0


def missing_closers(text: str) -> int:
    depth = 0
    for match in islice(_NEXT_BRACE.finditer(text), 2 * MAX_BLOCKS):
        if match[1]:
            depth = depth + 1 if match[1] in CLOSERS else max(depth - 1, 0)
    return depth
