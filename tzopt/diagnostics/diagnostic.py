"""One diagnostic, and the error and the warning that carry it to a program."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tzopt.diagnostics.places import Fix
from tzopt.diagnostics.wording import printable

_MAX_ALIKE = 3
_NOT_THE_USERS = ("tzopt.", "torch.", "contextlib")


@dataclass(frozen=True)
class Diagnostic:
    """One mistake. `str()` shows it as `tzopt check` does.

    It has a `severity`, a `code`, a `message` and a remedy, `help`. Its place is in `path`, from
    `line` and `column` to `end_line` and `end_column`.
    """

    path: str
    line: int
    column: int
    severity: str
    code: str
    message: str
    help: str
    excerpt: str = ""
    """The source line, and under it the carets."""
    end_line: int = 0
    end_column: int = 0
    """Just past the last character."""
    fixes: tuple[Fix, ...] = ()
    """Edits to choose one from, the likeliest first."""

    def __str__(self) -> str:
        lines = [_headline(self)]
        gutter = " " * len(str(self.line))
        if self.excerpt:
            source, carets = self.excerpt.split("\n")
            lines += [f" {self.line} | {source}", f" {gutter} | {carets}"]
        return "\n".join([*lines, f" {gutter} = help: {self.help}"])


def _headline(d: Diagnostic) -> str:
    return f"{printable(d.path)}:{d.line}:{d.column}: {d.severity}[{d.code}]: {d.message}"


def render(diagnostics: Iterable[Diagnostic]) -> Iterator[str]:
    """Each as text, but in one line once its file has had the same remedy a few times."""
    given = Counter[tuple[str, str]]()
    for diagnostic in diagnostics:
        given[key := (diagnostic.path, diagnostic.help)] += 1
        yield f"{diagnostic}\n" if given[key] <= _MAX_ALIKE else _headline(diagnostic)


class ConfigError(ValueError):
    """A `ValueError`: a config is wrong, or does not fit the model that it is given."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.diagnostics = list(diagnostics)
        """A `Diagnostic` for each mistake."""


class ConfigWarning(UserWarning):
    """Something is legal, but almost surely not meant."""

    def __init__(self, message: str, diagnostic: Diagnostic | None = None) -> None:
        super().__init__(message)
        self.diagnostic = diagnostic


def warn(message: str, diagnostic: Diagnostic | None = None) -> None:
    """A `ConfigWarning`, from the line of the user's that led to it."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    warnings.warn(ConfigWarning(message, diagnostic), stacklevel=level)
