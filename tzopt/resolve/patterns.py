"""What can be told about a rule's pattern without the model, and without running the pattern."""

from __future__ import annotations

import math
import re
import warnings
from fnmatch import fnmatchcase
from functools import lru_cache

_PLAIN_PIECE = re.compile(r"\.\*|\\\.|[\w./-](?![*+?{])")
_ANYTHING = "\0"
_MAX_LENGTH = 100_000
_WIDE_RANGE = re.compile(r"-(?:[^\0-\xff]|\\[uUN])")
_COUNT = re.compile(r"(\)?)\{(\d{1,9})")
_MAX_REPEATS = 100_000
MAX_COST = 1_000_000


def cost(pattern: str) -> int:
    """About the microseconds that Python takes to compile it: it walks through each range."""
    pattern = pattern[:_MAX_LENGTH]  # a longer one is not compiled
    return len(pattern) + 20 * pattern.count("-") + 5000 * len(_WIDE_RANGE.findall(pattern))


def regex_problem(pattern: str) -> str | None:
    if len(pattern) > _MAX_LENGTH:
        return f"it is longer than {_MAX_LENGTH:,} characters"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        return str(error)[:100]
    if _repeats(pattern) > _MAX_REPEATS:
        return f"it repeats something more than {_MAX_REPEATS:,} times"
    return None


def _repeats(pattern: str) -> int:
    """At most how many pieces its counted repeats come to, which the matcher writes out."""
    counts = [(is_group, int(count)) for is_group, count in _COUNT.findall(pattern)]
    of_groups = math.prod(count for is_group, count in counts if is_group and count)
    return of_groups * max(1, sum(count for is_group, count in counts if not is_group))


def module_pattern(module: str) -> str:
    """The pattern for a dotted name and all under it."""
    return rf"{re.escape(module)}(\..*)?"


def covers(earlier: str, later: str) -> bool:
    """Whether `earlier` matches every name that `later` is meant for. In doubt, False.

    >>> covers("mlp.*", "mlp.0.*"), covers("mlp.2.*", "mlp.0.*")
    (True, False)
    """
    if earlier == later:
        return True
    globs = [glob for branch in _branches(earlier) if (glob := _glob(branch))]
    return all(any(fnmatchcase(_sample(b), glob) for glob in globs) for b in _branches(later))


@lru_cache(maxsize=1024)
def _branches(pattern: str) -> list[str]:
    pattern = pattern.removeprefix("^").removesuffix("$")
    if re.fullmatch(r"\([^()?]*\)", pattern):
        pattern = pattern[1:-1]
    is_nested = "|" in pattern and re.search(r"[(\[\\]", pattern.replace("\\.", ""))
    if is_nested or pattern.count("|") > 10:
        return ["("]  # too hard to split; stands for a branch that could match anything
    return pattern.split("|")


def _plain_start(branch: str) -> tuple[list[str], bool]:
    """The leading pieces that are letters, dots or `.*`, and whether they are all there is."""
    pieces, position = [], 0
    while position < 200 and (match := _PLAIN_PIECE.match(branch, position)):
        pieces.append(match[0])
        position = match.end()
    return pieces, position == len(branch)


@lru_cache(maxsize=1024)
def _glob(branch: str) -> str | None:
    pieces, whole = _plain_start(branch)
    wildcards = {".*": "*", "\\.": ".", ".": f"[!{_ANYTHING}]"}
    return "".join(wildcards.get(piece, piece) for piece in pieces) if whole else None


@lru_cache(maxsize=1024)
def _sample(branch: str) -> str:
    """A name that only a glob's `*` can match wherever the branch is open. A dot is a dot."""
    pieces, whole = _plain_start(branch)
    sample = "".join(_ANYTHING if piece == ".*" else piece[-1] for piece in pieces)
    return sample if whole else sample + _ANYTHING
