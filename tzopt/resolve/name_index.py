"""A model's names: which of them a pattern or a prefix takes, and which a slip was meant for."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tzopt.diagnostics import config_error, listing, nearest, quote

# The plain text that a pattern starts with, perhaps after `.*`.
_LITERAL_START = re.compile(r"(?P<anywhere>\.[*+])?(?P<text>(?:(?:\w|\\\.|\[\.\])(?![*?{]))*)")
_MOST_SECONDS = 2


def matches(pattern: str, names: Iterable[str], anywhere: bool = False) -> list[str]:
    """The names that it matches in full. A pattern that backtracks without end is refused."""
    import regex  # which, unlike `re`, can give up

    compiled = regex.compile(pattern)
    match = compiled.search if anywhere else compiled.fullmatch
    deadline = time.thread_time() + _MOST_SECONDS
    try:
        return [n for n in names if match(n, timeout=max(deadline - time.thread_time(), 0))]
    except TimeoutError:
        message = f"the pattern {quote(pattern)} takes more than {_MOST_SECONDS} s to match"
        help = r"take out a repeat inside a repeat: write `[\w.]+` for `(\w+\.?)+`"
        raise config_error("bad-regex", message, help) from None


class Traits(NamedTuple):
    """What else a rule may select a parameter by."""

    ndim: int
    module_types: frozenset[str]
    """The names of its module's class, and of that one's bases."""
    as_written: str
    """Its name in the model as its author wrote it, before PEFT or a parametrization."""
    convolution_groups: int
    in_norm: bool
    """Whether its module is one of torch's own normalisation layers."""


class NameIndex:
    """Sorted, so that a rule need only look at the names that start as it does."""

    def __init__(
        self,
        names: Iterable[str],
        paths: Iterable[str] = (),
        traits: Mapping[str, Traits] | None = None,
    ) -> None:
        """`paths` are names that no pattern takes."""
        self._sorted, self._paths = sorted(set(names)), set(paths)
        self.traits = traits or {}
        self._by_written: dict[str, list[str]] = {}
        written = [self.traits[n].as_written if n in self.traits else n for n in self._sorted]
        if written != self._sorted:
            for as_written, name in zip(written, self._sorted, strict=True):
                self._by_written.setdefault(as_written, []).append(name)
        self._written = NameIndex(self._by_written) if self._by_written else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._sorted)

    def matching(self, pattern: str) -> list[str]:
        """By either name. What a pattern rules out by one of them stays out."""
        found = self._matching(pattern)
        if not (self._written and (more := self._renamed(self._written.matching(pattern)))):
            return found
        rules_out = found and re.search(r"\(\?<?!", pattern)
        return sorted(more.intersection(found) if rules_out else more.union(found))

    def _renamed(self, as_written: list[str]) -> set[str]:
        return {name for written in as_written for name in self._by_written[written]}

    def _matching(self, pattern: str) -> list[str]:
        candidates = self._sorted
        if "|" not in pattern and (start := _LITERAL_START.match(pattern)):
            text = re.sub(r"[\\[\]]", "", start["text"])
            if start["anywhere"]:
                candidates = [name for name in candidates if text in name]
            else:
                candidates = self._starting(text)
        return matches(pattern, candidates)

    def named(self, given: str, is_module: bool) -> list[str]:
        """The name itself, and for a module all under it."""
        if given in self._paths:
            return [given]
        ends = ("", ".") if is_module else ("",)
        found = [name for name in self._starting(given) if name[len(given) :][:1] in ends]
        if self._written:
            return sorted(self._renamed(self._written.named(given, is_module)).union(found))
        return found

    def near(self, wanted: str, is_pattern: bool = False, modules: bool = False) -> str:
        """Advice for a name or pattern that matches nothing."""
        names = list(self._written or self)
        if is_pattern and (inside := matches(wanted, names, anywhere=True)):
            return f"a pattern must match the whole name; it is found inside {listing(inside, 3)}"
        if modules:
            names = sorted({n[: dot.start()] for n in names for dot in re.finditer(r"\.|$", n)})
        plain = re.sub(r"\.[*+]|[\\^$()]", "", wanted) if is_pattern else wanted
        related = [n for n in names if n.endswith(f".{plain}") or plain.endswith(f".{n}")]
        found = related[:3] or nearest(plain, names, most=3, cutoff=0.3) or names[:3]
        return f"the nearest names are {listing(found)}" if found else "the model has none"

    def _starting(self, prefix: str) -> list[str]:
        first = bisect_left(self._sorted, prefix)
        return self._sorted[first : bisect_left(self._sorted, prefix + "\U0010ffff")]
