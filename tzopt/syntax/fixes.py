"""The fixes for slips of punctuation. Where the intent is unclear, there is none."""

from __future__ import annotations

import re

from tzopt.diagnostics import Fix, Span


def add_quotes(word: Span) -> list[Fix]:
    escaped = word.text.replace("\\", "\\\\").replace('"', '\\"')
    return [Fix.of(word, f'"{escaped}"', "Put it in quotes")]


def straighten_quotes(string: Span) -> list[Fix]:
    inside = re.fullmatch(r""".(.*)["'\u2018-\u201e]""", string.text)
    return [Fix.of(string, f'"{inside[1]}"', "Use straight quotes")] if inside else []


def close_string(unclosed: Span) -> list[Fix]:
    word, *others = unclosed.text.split()
    if others:  # there is no telling where it was meant to end
        return []
    string = unclosed._replace(end=unclosed.start + len(word))
    return [Fix.of(string, word + word[0], "Close the string")]


def double_backslashes(string: Span) -> list[Fix]:
    """Only those that make a control character."""
    text = re.sub(r"(\\[b0-7])|\\.", lambda m: f"\\{m[1]}" if m[1] else m[0], string.text)
    return [Fix.of(string, text, "Double the backslash")]


def use_hash(comment: Span) -> list[Fix]:
    title = "Start the comment with `#`"
    if comment.text.startswith("//"):
        return [Fix.of(comment, "#" + comment.text[2:], title)]
    # `#` would also comment out whatever follows the `*/` on its line.
    is_last = re.compile(r"[ \t]*(\n|\Z)").match(comment.source.text, comment.end)
    if not (comment.text.endswith("*/") and is_last):
        return []
    lines = comment.text[2:-2].strip().split("\n")
    return [Fix.of(comment, "\n".join(f"# {line.strip()}".rstrip() for line in lines), title)]


def replace_commas(number: Span) -> list[Fix]:
    """They may have been meant to set off thousands, or as a decimal point."""
    fixes = []
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", number.text):
        fixes.append(Fix.of(number, number.text.replace(",", "")))
    if number.text.count(",") == 1:
        fixes.append(Fix.of(number, number.text.replace(",", ".")))
    return fixes


def use_square_brackets(opener: Span) -> list[Fix]:
    if not (items := re.compile(r"\(([^(){}]*)\)").match(opener.source.text, opener.start)):
        return []
    return [Fix.of(opener._replace(end=items.end()), f"[{items[1]}]", "Use square brackets")]
