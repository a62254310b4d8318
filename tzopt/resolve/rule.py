"""A rule, with all that it inherits filled in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple

from tzopt.catalog.choices import UpdateMode
from tzopt.catalog.curves import Curve
from tzopt.catalog.dense import DENSE, DenseSpec
from tzopt.catalog.optimizer import OptimizerSpec
from tzopt.catalog.schedule import Schedule
from tzopt.catalog.sparse import SPARSE, SparseSpec
from tzopt.diagnostics import Section, Span
from tzopt.diagnostics.places import MODEL
from tzopt.resolve.selector import Selector

Side = Literal["dense", "sparse"]


class Origin(Enum):
    BLOCK = auto()
    """A block's own settings, which take what no rule selects."""
    RULE = auto()
    CALLER = auto()
    """One of the groups in `build(params=...)`."""
    ADDED = auto()
    """A group from `add_param_group`."""
    MODEL = auto()
    """What has `requires_grad=False`."""


class Written(NamedTuple):
    """Where a rule's settings came from, for diagnostics to point at."""

    rule: Section = Section()
    optimizer: Section = Section()
    """Its own or the block's, under the settings that the rule replaces."""
    schedule: Schedule | None = None
    """Its own or the block's, even where the optimizer has one that takes its place."""
    update: Span = MODEL


class Clamp(NamedTuple):
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Rule:
    """How some parameters train."""

    name: str
    """`dense` or `sparse` for a block, and such as `dense/encoder` for a rule."""
    side: Side
    origin: Origin
    selector: Selector = field(default_factory=Selector)
    optimizer: str | None = None
    """Such as `adam` or `custom`; None for a frozen rule."""
    custom_type: str | None = None
    lr: float = 0.0
    lr_scale: float = 1.0
    schedule: Schedule | None = None
    values: tuple[tuple[str, Any], ...] = ()
    """`settings`, in a form that cannot be changed."""
    varying: tuple[tuple[str, Schedule], ...] = ()
    """The settings that follow a curve, as `lr` does `schedule`, each from its own value."""
    library: str | None = None
    """That of `custom_type`, if it is not a registered name."""
    update: UpdateMode | None = None
    """For tables. None leaves the choice to the plan."""
    frozen_updates: int = 0
    frozen_epochs: int = 0
    clamp: Clamp | None = None
    written: Written = field(default_factory=Written, compare=False, repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The optimizer's settings other than `lr`, by the schema's names."""
        return dict(self.values)

    @property
    def frozen(self) -> bool:
        return self.optimizer is None

    @property
    def spec(self) -> OptimizerSpec:
        return self.dense_spec if self.side == "dense" else self.sparse_spec

    @property
    def dense_spec(self) -> DenseSpec:
        assert self.optimizer
        return DENSE[self.optimizer].for_values(self.values)

    @property
    def sparse_spec(self) -> SparseSpec:
        """A frozen table has SGD's, which keeps no state."""
        return SPARSE[self.optimizer or "sgd"]

    @property
    def uses_lr(self) -> bool:
        return not self.frozen and (self.schedule is None or self.schedule.uses_lr)

    @property
    def inherits_optimizer(self) -> bool:
        return self.origin is not Origin.BLOCK and self.written.rule.lacks("optimizer")

    @property
    def is_callers(self) -> bool:
        """Whether it is a group that a program gave, and no part of the config."""
        return self.origin in (Origin.CALLER, Origin.ADDED)

    @property
    def needs_epochs(self) -> bool:
        """Whether its settings would be wrong if nothing called `end_epoch()`."""
        return bool(self.frozen_epochs) or any(s.by_epoch and not s.is_flat for s in self.schedules)

    @property
    def schedules(self) -> list[Schedule]:
        """Of the rate, and of the other settings."""
        return [*filter(None, [self.schedule]), *dict(self.varying).values()]

    @property
    def plateaus(self) -> list[Schedule]:
        parts = self.schedule.parts() if self.schedule else ()
        return [part for part in parts if part.spec.follows_reports]

    @property
    def may_decay(self) -> bool:
        decays = self.settings.get("weight_decay") or "weight_decay" in dict(self.varying)
        return not self.frozen and (self.spec.is_plugin or bool(decays))

    def own_value(self, setting: str) -> float | None:
        """What a curve of this setting starts from. A plugin's default is not known."""
        value = 1.0 if setting == "lr_scale" else self.settings.get(setting)
        if setting in ("beta1", "beta2") and isinstance(betas := self.settings.get("betas"), tuple):
            value = dict(zip(("beta1", "beta2"), betas, strict=False)).get(setting)
        return value if isinstance(value, int | float) else None

    @property
    def optimizer_class(self) -> str:
        """The class or update rule, for people to read."""
        if self.frozen:
            return "frozen"
        if self.library:
            return f"{self.library}.{self.custom_type}"
        return self.custom_type or self.spec.class_path or f"sparse {self.optimizer}"

    def curve(self, cuts: Mapping[str, int] | None = None) -> Curve:
        """The rate as a function of the update, or with `by_epoch` of the epoch.

        It is without a varying `lr_scale`, which may count in the other unit, and `layer_decay`.
        """
        schedule = self.schedule or Schedule()
        schedule = schedule.with_cuts(cuts) if cuts else schedule
        return partial(_scaled, schedule.curve(self.lr), self.lr_scale)


def with_settings(rule: Rule, **settings: Any) -> Rule:
    return replace(rule, values=tuple((rule.settings | settings).items()))


def _scaled(curve: Curve, scale: float, t: int) -> float:
    return scale * curve(t)
