"""A config's own text and values, made fit for a message."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache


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


def spell(value: object) -> str:
    """A setting as a config would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return f"[{', '.join(map(spell, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def nearest(name: str, known: Iterable[str], most: int = 1, cutoff: float = 0.7) -> list[str]:
    """The known names that `name` is most likely a slip for, in any letter case."""
    return list(_nearest(name[:200].lower(), tuple(known), most, cutoff))


@lru_cache(maxsize=256)  # a slip that many rules inherit is looked up for each
def _nearest(name: str, known: tuple[str, ...], most: int, cutoff: float) -> list[str]:
    import difflib

    folded = {candidate.lower(): candidate for candidate in known}
    return [folded[m] for m in difflib.get_close_matches(name, folded, most, cutoff)]
