"""A measured figure, and the goal that it is held against."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Unit = Literal["s", "B"]


@dataclass(frozen=True)
class Figure:
    work: str
    peer: str
    kind: Literal["speedup", "cost", "amount", "excess"]
    """The peer's over ours, ours over the peer's, ours alone, or ours less the peer's."""
    goal: float
    """The least for a speedup, and otherwise the most."""
    unit: Unit
    ours: Sequence[float]
    theirs: Sequence[float] = ()
    """One for each of `ours`, from the same round."""

    @property
    def by_round(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        match self.kind:
            case "speedup":
                return [theirs / ours for ours, theirs in pairs]
            case "cost":
                return [ours / theirs for ours, theirs in pairs]
            case "excess":
                return [ours - theirs for ours, theirs in pairs]
            case "amount":
                return list(self.ours)

    @property
    def value(self) -> float:
        return statistics.median(self.by_round)

    @property
    def is_met(self) -> bool:
        return self.value >= self.goal if self.kind == "speedup" else self.value <= self.goal
