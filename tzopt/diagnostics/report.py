"""Collecting diagnostics, and raising or warning of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from tzopt.diagnostics.codes import LIFTABLE, WARNINGS
from tzopt.diagnostics.diagnostic import ConfigError, Diagnostic, render, warn
from tzopt.diagnostics.places import MODEL, Fix, Span
from tzopt.diagnostics.wording import printable

_EXCERPT_WIDTH = 100


class Report:
    """The diagnostics of one config. Past `most` of them, it gives up."""

    def __init__(self, most: int | None = None) -> None:
        self._found: dict[tuple[str, int, str, str], Diagnostic] = {}
        self._most = most
        self._severity: str | None = None
        self._allowed: set[str] = set()
        self._chains: dict[str, str] = {}
        self._listed_last = {MODEL.source.path}

    def note_chain(self, paths: list[str]) -> None:
        """From now on, a mistake in the last of these files says how it was reached."""
        self._chains[paths[-1]] = f" ({' extends '.join(paths)})"

    def allow(self, codes: Iterable[str]) -> None:
        """Drop the warnings of these codes, past and future."""
        self._allowed.update(codes)
        self._found = {
            key: d for key, d in self._found.items() if not self._is_allowed(d.code, d.severity)
        }

    def _is_allowed(self, code: str, severity: str) -> bool:
        return (severity == "warning" or code in LIFTABLE) and code in self._allowed

    @contextmanager
    def as_severity(self, severity: str | None) -> Iterator[None]:
        """Inside, this takes the place of each code's own."""
        self._severity = severity
        yield
        self._severity = None

    def add(
        self, code: str, span: Span, message: str, help: str, fixes: Iterable[Fix] = ()
    ) -> None:
        severity = self._severity or _severity_of(code)
        if self._is_allowed(code, severity):
            return
        if span.source.is_override:
            self._listed_last.add(span.source.path)
        if code in LIFTABLE:
            help += f'. If you mean it, add `allow: "{code}"`'
        help += self._chains.get(span.source.path, "")
        if len(self._found) == self._most:
            self.abandon("too-many", span, "too many mistakes to go on", "mend those above first")
        # What several rules inherit is checked once for each, but reported once.
        if (key := (span.source.path, span.start, code, message)) not in self._found:
            self._found[key] = _diagnostic(code, span, message, help, severity, fixes)

    def abandon(
        self, code: str, span: Span, message: str, help: str, fixes: Iterable[Fix] = ()
    ) -> NoReturn:
        """Stop at an error that leaves nothing more to check."""
        self._most = self._severity = None
        self.add(code, span, message, help, fixes)
        raise _error(self.diagnostics)

    def withdraw(self, code: str, span: Span) -> bool:
        """Returns whether there was one."""
        place, count = (span.source.path, span.start, code), len(self._found)
        self._found = {key: found for key, found in self._found.items() if key[:3] != place}
        return len(self._found) < count

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """In the order of the file, with those of overrides and of the model last."""
        last = self._listed_last
        return sorted(
            self._found.values(), key=lambda d: (d.path in last, d.path, d.line, d.column)
        )

    def raise_errors(self) -> None:
        if any(found.severity == "error" for found in self._found.values()):
            raise _error(self.diagnostics)

    def conclude(self, already_given: Iterable[Diagnostic] = ()) -> None:
        """Raise if there is an error, and else give each warning that is new."""
        self.raise_errors()
        given = Counter((found.code, found.message) for found in already_given)
        for found in self.diagnostics:
            given[found.code, found.message] -= 1
            if given[found.code, found.message] < 0:
                warn(str(found), found)


def config_error(code: str, message: str, help: str, span: Span = MODEL) -> ConfigError:
    """The error to raise where no report is being collected."""
    return _error([_diagnostic(code, span, message, help, _severity_of(code))])


@contextmanager
def blaming(span: Span) -> Iterator[None]:
    """Give a place to a `config_error` from code that knows of none."""
    try:
        yield
    except ConfigError as error:
        for found in error.diagnostics:
            raise config_error(found.code, found.message, found.help, span) from error.__cause__
        raise


def _error(diagnostics: list[Diagnostic]) -> ConfigError:
    return ConfigError("\n".join(render(diagnostics)).rstrip(), diagnostics)


def _severity_of(code: str) -> str:
    return "warning" if code in WARNINGS else "error"


def _diagnostic(
    code: str, span: Span, message: str, help: str, severity: str, fixes: Iterable[Fix] = ()
) -> Diagnostic:
    place, end = (span.source.path, span.line, span.column), span.source.span(span.end)
    wording = printable(message), printable(help), _excerpt(span)
    return Diagnostic(*place, severity, code, *wording, end.line, end.column, tuple(fixes))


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
