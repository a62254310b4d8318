"""What each parameter gets, and the groups and optimizer objects that follow from that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tzopt.catalog.choices import UpdateMode
from tzopt.catalog.matrices import TensorKind
from tzopt.catalog.optimizer import Shape
from tzopt.resolve.rule import Rule


@dataclass(frozen=True)
class Assignment:
    """One parameter or table, and what it gets."""

    name: str
    """The parameter's name, without the prefixes that wrappers add."""
    aliases: tuple[str, ...]
    """What rules select it by: a table's name, or each name of a tied weight."""
    shape: Shape
    rule: Rule
    why: str
    state_bytes: int | None = 0
    """Its optimizer's, over all ranks, counting a replica once. None where that is unknown."""
    no_decay: bool = False
    update: UpdateMode | None = None
    """For a table that trains."""
    update_reason: str | None = None
    other_bytes: tuple[tuple[str, int], ...] = ()
    """What the other stages of a step keep for it, by kind."""
    master_bytes: int = 0
    """The part of `state_bytes` that is its fp32 copy."""
    lr_factor: float = 1.0
    """That of `layer_decay`."""
    kind: TensorKind | None = None
    """Where its optimizer must be told that."""


class Group(NamedTuple):
    """One of the optimizer's `param_groups`."""

    name: str
    rule: Rule
    parameters: tuple[str, ...]
    no_decay: bool = False
    lr_factor: float = 1.0
    kind: TensorKind | None = None

    @property
    def settings(self) -> dict[str, Any]:
        settings = self.rule.settings | (self.kind._asdict() if self.kind else {})
        return settings | ({"weight_decay": 0.0} if self.no_decay else {})


class Instance(NamedTuple):
    """One dense optimizer object."""

    base: Rule
    """Its class is constructed with the settings of this, and each group has its differences."""
    groups: tuple[Group, ...]
