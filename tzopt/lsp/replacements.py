"""The replacements that a diagnostic's help proposes, as edits to the text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tzopt.diagnostics import Diagnostic, Span, nearest
from tzopt.lsp.outline import is_closed_string, unquoted


class Replacement(NamedTuple):
    span: Span
    text: str
    title: str


_Proposer = Callable[[Span, re.Match[str]], Iterator[Replacement]]


def propose(found: Diagnostic, span: Span) -> Iterator[Replacement]:
    """Candidates, best first. Whether one mends the text is for the caller to try."""
    for sign, proposer in _REMEDIES:
        if match := re.search(sign, f"{found.message}\n{found.help}", re.MULTILINE):
            yield from proposer(span, match)


def _write(span: Span, text: str) -> Replacement:
    return Replacement(span, text, f"Write `{text}`")


def _write_word(span: Span, word: str) -> Replacement:
    """A string stays a string, as does a name in JSON."""
    return _write(span, f'"{word}"' if is_closed_string(span.text) else word)


def _before(span: Span, pattern: str) -> Span | None:
    """The text that matches just before `span`."""
    match = re.compile(rf"{pattern}\Z").search(
        span.source.text, max(0, span.start - 200), span.start
    )
    return span.source.span(*match.span()) if match else None


def _named_word(span: Span, match: re.Match[str]) -> Iterator[Replacement]:
    yield _write_word(span, match[1])


def _nearest_plugins(span: Span, match: re.Match[str]) -> Iterator[Replacement]:
    for name in re.findall(r"`([^`]+)`", match[1]):
        yield _write_word(span, name)


def _nearest_choice(span: Span, match: re.Match[str]) -> Iterator[Replacement]:
    for choice in nearest(unquoted(span), re.findall(r'"([^"]+)"', match[1]), 3, 0.6):
        yield _write_word(span, choice)


def _warmup_as_ratio(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if before := _before(span, r'warmup(?:_s|S)ize"?\s*:\s*'):
        yield _write(
            before._replace(end=before.start + len(re.split(r"\W", before.text)[0])), "warmup_ratio"
        )


def _without_quotes(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    yield Replacement(span, unquoted(span), "Remove the quotes")


def _in_quotes(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    escaped = span.text.replace("\\", "\\\\").replace('"', '\\"')
    yield Replacement(span, f'"{escaped}"', "Put it in quotes")


def _straight_quotes(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if inside := re.fullmatch(r""".(.*)["'\u2018-\u201e]""", span.text):
        yield Replacement(span, f'"{inside[1]}"', "Use straight quotes")


def _closed_string(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    # With a space in it, there is no telling where the string was meant to end.
    if len(words := span.text.split()) == 1:
        string = span._replace(end=span.start + len(words[0]))
        yield Replacement(string, string.text + string.text[0], "Close the string")


def _doubled_backslash(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    text = re.sub(r"(\\[b0-7])|\\.", lambda m: f"\\{m[1]}" if m[1] else m[0], span.text)
    yield Replacement(span, text, "Double the backslash")


def _plain_colon(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    spaces = _before(span, r"[ \t]*") or span
    yield _write(span._replace(start=spaces.start), ":")


def _added_colon(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if spaces := _before(span, r"(?<=\w)[ \t]+"):
        yield Replacement(spaces, ": ", "Add `:`")


def _hash_comment(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if span.text.startswith("//"):
        yield Replacement(span, "#" + span.text[2:], "Start the comment with `#`")
        return
    # `#` would also comment out whatever follows the `*/` on its line.
    is_last = re.compile(r"[ \t]*(\n|\Z)").match(span.source.text, span.end)
    if span.text.endswith("*/") and is_last:
        lines = span.text[2:-2].strip().split("\n")
        text = "\n".join(f"# {line.strip()}".rstrip() for line in lines)
        yield Replacement(span, text, "Start the comment with `#`")


def _number_without_comma(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", span.text):
        yield _write(span, span.text.replace(",", ""))
    if span.text.count(",") == 1:
        yield _write(span, span.text.replace(",", "."))


def _square_brackets(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if items := re.compile(r"\(([^(){}]*)\)").match(span.source.text, span.start):
        yield Replacement(span._replace(end=items.end()), f"[{items[1]}]", "Use square brackets")


def _no_last_comma(span: Span, _: re.Match[str]) -> Iterator[Replacement]:
    if comma := _before(span, r",\s*"):
        yield Replacement(comma._replace(end=comma.start + 1), "", "Remove the comma")


# Each pattern is sought in a diagnostic's message and help. `tests/lsp` has a case for each, so
# that rewording one cannot lose its fix unnoticed.
_REMEDIES: tuple[tuple[str, _Proposer], ...] = (
    (r"(?:did you mean|write|here it is called|plain digits:) `([\w.+-]+)`(?![, ])", _named_word),
    (r"^the nearest are ([^;]+)", _nearest_plugins),
    (r'^it must be one of (".*")', _nearest_choice),
    (r"write `warmup_ratio: ", _warmup_as_ratio),
    (r"^remove the quotes", _without_quotes),
    (r"takes a quoted string, not", _in_quotes),
    (r"^curly quotes", _straight_quotes),
    (r"^the string for .* is not closed", _closed_string),
    (r"^double the backslash", _doubled_backslash),
    (r"with a plain colon", _plain_colon),
    (r"^expected `:` or", _added_colon),
    (r"^comments start with `#`", _hash_comment),
    (r"^use a decimal point", _number_without_comma),
    (r"^use square ones", _square_brackets),
    (r"^a comma ends the list", _no_last_comma),
)
