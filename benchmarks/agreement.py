"""The check, before any timing, that two optimizers do the same work."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

import tzopt

_TOLERANCE = 1e-3


@torch.no_grad()
def require_same_change(
    start: Iterable[Tensor],
    ours: Iterable[Tensor],
    theirs: Iterable[Tensor],
    tolerance: float = _TOLERANCE,
) -> None:
    """Held against how far the weights moved: against the weights, doing nothing would pass."""
    for first, mine, other in zip(start, ours, theirs, strict=True):
        error, change = float(torch.dist(mine, other)), float(torch.dist(first, other))
        if not error < tolerance * change:
            raise AssertionError(
                f"weights of shape {tuple(first.shape)} moved by {change:g}, "
                f"and the two sides are {error:g} apart"
            )


@torch.no_grad()
def require_same_change_on_average(
    start: Iterable[Tensor], ours: Iterable[Tensor], theirs: Iterable[Tensor]
) -> None:
    """For weights that are rounded at random: how far ours moved in the direction of theirs."""
    for first, mine, other in zip(start, ours, theirs, strict=True):
        change, expected = (mine.double() - first).flatten(), (other.double() - first).flatten()
        share = float(change @ expected / (expected @ expected))
        if not abs(share - 1) < _TOLERANCE:
            raise AssertionError(f"weights of shape {tuple(first.shape)} moved {share:g} as far")


def unguarded(text: str) -> tzopt.TrainConfig:
    """For a peer that does not look for NaN either."""
    return tzopt.loads(f"{text} on_nonfinite: APPLY")
