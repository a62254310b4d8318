"""The Plan: every trainable parameter's one owner, and all that follows from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tzopt.config.diagnostics import listing, printable
from tzopt.config.values import spell
from tzopt.plan.catalog import Shape
from tzopt.plan.rules import Rule
from tzopt.plan.updates import Update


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
    """Over all ranks, counting a replica once. None where a plugin's is unknown."""
    no_decay: bool = False
    update: Update | None = None
    """For a table that trains."""
    update_reason: str | None = None


@dataclass(frozen=True)
class Plan:
    """What `build` made of a config and a model. Print it."""

    rules: tuple[Rule, ...]
    assignments: tuple[Assignment, ...] = ()
    updates: int | None = None
    """The length of the run, where it is known."""
    epochs: int | None = None
    notes: tuple[str, ...] = ()
    """What else happens in a step, and where training depends on the placement."""

    @property
    def state_bytes(self) -> int:
        return sum(assignment.state_bytes or 0 for assignment in self.assignments)

    def by_rule(self) -> dict[str, list[Assignment]]:
        """What each rule owns, by the rule's name."""
        owned: dict[str, list[Assignment]] = {rule.name: [] for rule in self.rules}
        for assignment in self.assignments:
            owned[assignment.rule.name].append(assignment)
        return owned

    def __str__(self) -> str:
        values = sum(math.prod(assignment.shape) for assignment in self.assignments)
        run = "" if self.updates is None else f", for {self.updates:,} updates"
        lines = [f"Plan: {values:,} weights, {format_bytes(self.state_bytes)} of state{run}"]
        owned = self.by_rule()
        for rule in self.rules:
            lines.append(f"  {rule.name}: {_training(rule)}")
            lines += [f"    {line}" for line in _details(rule, owned[rule.name])]
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join(map(printable, lines))


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _training(rule: Rule) -> str:
    if rule.frozen:
        return "frozen"
    settings = rule.settings if rule.settings.get("relative_step") else {"lr": rule.lr}
    settings |= rule.settings | ({} if rule.lr_scale == 1 else {"lr_scale": rule.lr_scale})
    return f"{rule.optimizer_class}({', '.join(f'{k}={spell(v)}' for k, v in settings.items())})"


def _details(rule: Rule, owned: list[Assignment]) -> list[str]:
    lines = [] if rule.frozen else [f"schedule: {rule.schedule or 'none, so constant'}"]
    if not owned:
        return [*lines, "owns nothing"]
    weights = sum(math.prod(assignment.shape) for assignment in owned)
    sizes = [assignment.state_bytes for assignment in owned]
    state = "unknown" if None in sizes else format_bytes(sum(filter(None, sizes)))
    lines.append(f"owns {listing((a.aliases[0] for a in owned), 4)}")
    lines.append(f"{weights:,} weights, state {state}")
    if exempt := [a.name for a in owned if a.no_decay]:
        lines.append(f"no decay: {listing(exempt, 4)}")
    for update, reason in dict.fromkeys((a.update, a.update_reason) for a in owned if a.update):
        tables = listing((a.aliases[0] for a in owned if a.update_reason == reason), 4)
        lines.append(f"{update} for {tables}: {reason}")
    return lines
