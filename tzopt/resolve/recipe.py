"""The Recipe: all that a config says, as typed values. It knows nothing of a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tzopt.diagnostics import Section, Span
from tzopt.resolve.rule import Origin, Rule, Side

Update = Literal["IN_BACKWARD", "AT_STEP"]


# These three have the fields of their messages.
class Clipping(NamedTuple):
    clipping_type: Literal["norm", "value"]
    max_gradient: float
    norm_type: float
    include_tables: bool
    enable_global_grad_clip: bool | None = None


class LossScaling(NamedTuple):
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int


class Averaging(NamedTuple):
    decay: float


@dataclass(frozen=True)
class Recipe:
    rules: tuple[Rule, ...] = ()
    """Each block's rules in order, and after them its own settings, if it names an optimizer."""
    steps: int | None = None
    """The run's calls to `step()`, where known."""
    updates: int | None = None
    epochs: int | None = None
    window: int = 1
    """The calls to `step()` for each update."""
    clipping: Clipping | None = None
    loss_scaling: LossScaling | None = None
    averaging: Averaging | None = None
    no_decay: tuple[str, ...] | None = None
    """Its patterns; with none, biases and norms are exempt."""
    strict_sides: tuple[Side, ...] = ()
    shards_state: bool = False
    table_update: Update | None = None
    """None leaves the choice to the plan."""
    written: Section = field(default_factory=Section, compare=False, repr=False)

    @property
    def clips_tables(self) -> bool:
        return self.clipping is not None and self.clipping.include_tables

    def rules_of(self, side: Side) -> list[Rule]:
        return [rule for rule in self.rules if rule.side == side]

    def block(self, side: Side) -> Rule | None:
        return next((r for r in self.rules_of(side) if r.origin is Origin.BLOCK), None)

    def at(self, *path: str, index: int = 0) -> Span:
        """The place of a setting, or of the nearest section on the way to it."""
        section = self.written
        for name in path[:-1]:
            section = section.child(name) or section
        return section.at(path[-1], index)
