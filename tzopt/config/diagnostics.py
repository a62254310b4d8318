"""What is wrong with a config, where, and how to mend it."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from tzopt.config.source import Span

ERRORS = (
    "unreadable",
    "too-large",
    "wrong-format",
    "syntax",
    "unknown-field",
    "duplicate",
    "bad-value",
    "out-of-range",
    "missing",
    "conflict",
    "bad-list",
    "bad-regex",
    "bad-params",
    "bad-override",
    "bad-plugin",
    "too-many",
)
WARNINGS = (
    "unknown-setting",
    "default-lr",
    "unlikely-value",
    "no-effect",
    "run-length",
    "above-lr",
    "hidden-rule",
    "octal",
    "backspace",
    "wasted-state",
    "unseen-plugin",
    "changed-meaning",
)

_MAX_DIAGNOSTICS = 100
_MAX_ALIKE = 3
_EXCERPT_WIDTH = 100


class Diagnostic(NamedTuple):
    """One mistake. `str()` shows it as `tzopt check` does."""

    path: str
    line: int
    column: int
    severity: str
    code: str
    message: str
    help: str
    excerpt: str = ""
    """The source line, and under it the carets."""

    def _headline(self) -> str:
        place = f"{printable(self.path)}:{self.line}:{self.column}"
        return f"{place}: {self.severity}[{self.code}]: {self.message}"

    def __str__(self) -> str:
        lines = [self._headline()]
        gutter = " " * len(str(self.line))
        if self.excerpt:
            source, carets = self.excerpt.split("\n")
            lines += [f" {self.line} | {source}", f" {gutter} | {carets}"]
        return "\n".join([*lines, f" {gutter} = help: {self.help}"])


def render(diagnostics: Iterable[Diagnostic]) -> Iterator[str]:
    """Each as text, but in one line once its file has had the same remedy a few times."""
    given = Counter[tuple[str, str]]()
    for diagnostic in diagnostics:
        given[key := (diagnostic.path, diagnostic.help)] += 1
        yield f"{diagnostic}\n" if given[key] <= _MAX_ALIKE else diagnostic._headline()


class ConfigError(ValueError):
    """A config is wrong, or does not fit the model that it is given."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.diagnostics = list(diagnostics)


class ConfigWarning(UserWarning):
    """Something is legal, but almost surely not meant."""


def warn(message: str) -> None:
    """A `ConfigWarning`, from the line of the user's that led to it."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tzopt.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ConfigWarning, stacklevel=level)


class Abandoned(Exception):
    """Reading cannot go on; the report says why."""


class Report:
    """Collects the diagnostics of one config."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, int, str, str], Diagnostic] = {}

    def add(self, code: str, span: Span, message: str, help: str) -> None:
        if len(self._found) == _MAX_DIAGNOSTICS:
            self.abandon("too-many", span, "too many mistakes to go on", "mend those above first")
        self._record(code, span, message, help)

    def abandon(self, code: str, span: Span, message: str, help: str) -> NoReturn:
        self._record(code, span, message, help)
        raise Abandoned

    def withdraw(self, code: str, span: Span) -> None:
        place = (span.source.path, span.start, code)
        self._found = {key: found for key, found in self._found.items() if key[:3] != place}

    def _record(self, code: str, span: Span, message: str, help: str) -> None:
        # A block that several rules inherit is checked once for each, but reported once.
        key = (span.source.path, span.start, code, message)
        if key not in self._found:
            self._found[key] = Diagnostic(
                span.source.path,
                span.line,
                span.column,
                "warning" if code in WARNINGS else "error",
                code,
                printable(message),
                printable(help),
                _excerpt(span),
            )

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """In the order of the file, with those of overrides last."""
        return sorted(
            self._found.values(), key=lambda d: (d.path.startswith("<override"), d.path, d[1:3])
        )


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on, or could not print, spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(text: object, width: int = 60) -> str:
    """A config's own text, short enough for a message."""
    shown = str(text)
    return f"`{shown[:width]}...`" if len(shown) > width else f"`{shown}`"


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short where there are many."""
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(quote(name, 120) for name in every[:most]) + rest


def nearest(name: str, known: Iterable[str], most: int = 1, cutoff: float = 0.7) -> list[str]:
    """The known names that `name` is most likely a slip for, in any letter case."""
    import difflib

    folded = {candidate.lower(): candidate for candidate in known}
    return [folded[m] for m in difflib.get_close_matches(name[:200].lower(), folded, most, cutoff)]


def _excerpt(span: Span) -> str:
    text = span.source.text
    line_start = span.start - span.column + 1
    start = max(line_start, span.start - _EXCERPT_WIDTH * 2 // 3)
    line, *rest = text[start : start + _EXCERPT_WIDTH + 1].split("\n")
    if not line.strip():
        return ""
    more = "..." if not rest and len(line) > _EXCERPT_WIDTH else ""
    # One character for one, so that the carets stay in place.
    line = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in line)
    lead = "..." if start > line_start else ""
    offset = span.start - start
    carets = "^" * max(1, min(span.end - span.start, len(line) - offset))
    return f"{lead}{line}{more}\n{' ' * (len(lead) + offset)}{carets}"
