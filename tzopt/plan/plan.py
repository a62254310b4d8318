"""The Plan: every trainable parameter's one owner, and all that follows from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tzopt.catalog.optimizer import Shape
from tzopt.diagnostics import Diagnostic
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule, Update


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
    update: Update | None = None
    """For a table that trains."""
    update_reason: str | None = None
    other_bytes: tuple[tuple[str, int], ...] = ()
    """What the other stages of a step keep for it, by kind."""
    master_bytes: int = 0
    """The part of `state_bytes` that is its fp32 copy."""
    lr_factor: float = 1.0
    """That of `layer_decay`."""


class Group(NamedTuple):
    """One of the optimizer's `param_groups`."""

    name: str
    rule: Rule
    parameters: tuple[str, ...]
    no_decay: bool = False
    lr_factor: float = 1.0

    @property
    def settings(self) -> dict[str, Any]:
        return self.rule.settings | ({"weight_decay": 0.0} if self.no_decay else {})


class Instance(NamedTuple):
    """One dense optimizer object."""

    base: Rule
    """Its class is constructed with the settings of this, and each group has its differences."""
    groups: tuple[Group, ...]


@dataclass(frozen=True, repr=False)
class Plan:
    """What `build` made of a config and a model: all that the run needs. Print it."""

    rules: tuple[Rule, ...]
    assignments: tuple[Assignment, ...] = ()
    updates: int | None = None
    """The length of the run, where it is known."""
    epochs: int | None = None
    notes: tuple[str, ...] = ()
    """What else happens in a step, and where training depends on the placement."""
    recipe: Recipe = field(default_factory=Recipe)
    groups: tuple[Group, ...] = ()
    instances: tuple[Instance, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = field(default=(), compare=False)
    averaged_buffer_bytes: int = 0

    @property
    def state_bytes(self) -> int:
        """Those of the optimizers, with master weights. `bytes_by_kind` has the rest too."""
        return sum(assignment.state_bytes or 0 for assignment in self.assignments)

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        """All state: `moments`, and any `master_weights`, `averages` and `accumulation`."""
        masters = sum(assignment.master_bytes for assignment in self.assignments)
        total = {"moments": self.state_bytes - masters, "master_weights": masters}
        total["averages"] = self.averaged_buffer_bytes
        for assignment in self.assignments:
            for kind, size in assignment.other_bytes:
                total[kind] = total.get(kind, 0) + size
        return {kind: size for kind, size in total.items() if size or kind == "moments"}

    def by_rule(self) -> dict[str, list[Assignment]]:
        """What each rule owns, by the rule's name."""
        owned: dict[str, list[Assignment]] = {rule.name: [] for rule in self.rules}
        for assignment in self.assignments:
            owned[assignment.rule.name].append(assignment)
        return owned

    def __repr__(self) -> str:
        return f"<Plan: {len(self.rules)} rules for {len(self.assignments):,} tensors>"

    def __str__(self) -> str:
        from tzopt.plan.render import render_plan
        from tzopt.plan.summary import summarize

        return render_plan(summarize(self), "Plan")
