"""The Recipe: all that a config says, as typed values. It knows nothing of a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tzopt.catalog.choices import (
    AverageStart,
    ClippingType,
    HalfPrecision,
    OnNonfinite,
    Ramp,
    ScheduleUnit,
)
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section, Span
from tzopt.diagnostics.places import MODEL
from tzopt.resolve.rule import Origin, Rule, Side

MAX_SKIPPED_UPDATES = 100


def is_running_statistic(buffer: str) -> bool:
    return buffer.rpartition(".")[2].startswith("running_")


# These three have the fields of their messages.
class Clipping(NamedTuple):
    clipping_type: ClippingType
    max_gradient: float
    norm_type: float
    include_tables: bool
    enable_global_grad_clip: bool | None = None
    per_tensor: bool = False


class LossScaling(NamedTuple):
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float


class Spikes(NamedTuple):
    window: int
    sigmas: float


class LayerDecay(NamedTuple):
    decay: float
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Averaging:
    decay: float
    buffers: bool | None = None
    start: AverageStart = AverageStart.FIRST_UPDATE
    ramp: Ramp = Ramp.NONE
    ramp_size: float = 1
    ramp_power: float = 2 / 3
    varying_decay: Schedule | None = None
    written: Section = field(default_factory=Section, compare=False, repr=False)

    def takes_buffer(self, name: str) -> bool:
        """Of a floating-point one. Left out, `buffers` means the running statistics of norms."""
        return is_running_statistic(name) if self.buffers is None else self.buffers

    def ramped(self, decay: float, t: int) -> float:
        """The share that an average keeps, when it has had `t` updates."""
        k = t + 1
        if self.ramp is Ramp.POWER:
            return min(decay, 1 - math.pow(1 + t / self.ramp_size, -self.ramp_power))
        if self.ramp is Ramp.RATIO:
            return min(decay, (1 + k) / (10 + k))
        if self.ramp is Ramp.EXPONENTIAL:
            return decay * (1 - math.exp(-k / self.ramp_size))
        if self.ramp is Ramp.DEBIASED:
            return t / k if decay == 1 else decay * (1 - decay**t) / (1 - decay**k)
        return decay


@dataclass(frozen=True)
class Recipe:
    rules: tuple[Rule, ...] = ()
    """Each block's rules in order, and after them its own settings, if it names an optimizer."""
    steps: int | None = None
    """The run's calls to `step()`, where known."""
    updates: int | None = None
    epochs: int | None = None
    tokens: int | None = None
    unit: ScheduleUnit = ScheduleUnit.UPDATES
    length: int | None = None
    """Of the run, in the `unit` that its schedules count."""
    accumulation_steps: int = 1
    """The calls to `step()` for each update."""
    flushes: bool = False
    """Whether the end of an epoch closes a window that is not full, as that of the run does."""
    on_nonfinite: OnNonfinite = OnNonfinite.SKIP
    is_guard_written: bool = False
    """Whether `on_nonfinite` is written out as SKIP or RAISE."""
    spikes: Spikes | None = None
    max_skipped_updates: int = MAX_SKIPPED_UPDATES
    tracks_norms: bool = False
    clipping: Clipping | None = None
    loss_scaling: LossScaling | None = None
    averaging: Averaging | None = None
    no_decay: tuple[str, ...] | None = None
    """Its patterns; with none, biases and norms are exempt."""
    no_decay_also: tuple[str, ...] = ()
    no_decay_like_trainer: bool = False
    layer_decay: LayerDecay | None = None
    allowed: tuple[str, ...] = ()
    """The codes of warnings that are silent."""
    strict_sides: tuple[Side, ...] = ()
    shards_state: bool = False
    compiles: bool = False
    half_precision: HalfPrecision = HalfPrecision.MASTER_WEIGHTS
    rounds_tables_at_random: bool | None = None
    """None is as True, but gives way to `update: IN_BACKWARD`."""
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """All but those of rules, optimizers and schedules, by their paths in a config."""
    is_pipeline: bool = field(default=False, compare=False)
    """Whether it is from one of TorchEasyRec's files."""
    written: Section = field(default_factory=Section, compare=False, repr=False)

    @property
    def accumulates(self) -> bool:
        return self.accumulation_steps > 1

    @property
    def clips_by_norm(self) -> bool:
        return self.clipping is not None and self.clipping.clipping_type is ClippingType.NORM

    @property
    def clips_tables(self) -> bool:
        return self.clipping is not None and self.clipping.include_tables

    @property
    def checks_gradients(self) -> bool:
        """Whether a gradient that is not finite is kept from the weights."""
        return self.loss_scaling is not None or self.on_nonfinite is not OnNonfinite.APPLY

    @property
    def skips_tables_too(self) -> str | None:
        """Any setting that must decide on an update before a table may change."""
        return "`on_nonfinite`" if self.is_guard_written else self.spikes and "`skip_spikes`"

    @property
    def measures_norm(self) -> bool:
        """Whether `metrics()` has `grad_norm`."""
        return self.clips_by_norm or self.checks_gradients or self.tracks_norms or bool(self.spikes)

    @property
    def is_fitted_to_steps(self) -> bool:
        return any(s.length_field == "num_steps" and s.fitted_part() for s in self.schedules)

    @property
    def schedules(self) -> list[Schedule]:
        """Every curve of the run."""
        of_average = self.averaging.varying_decay if self.averaging else None
        return [*(s for rule in self.rules for s in rule.schedules), *filter(None, [of_average])]

    @property
    def needs_epochs(self) -> bool:
        """Whether the run would be wrong if nothing called `end_epoch()`."""
        by_epoch = any(schedule.by_epoch and not schedule.is_flat for schedule in self.schedules)
        return by_epoch or any(rule.frozen_epochs for rule in self.rules)

    @property
    def plateaus(self) -> list[Schedule]:
        return [plateau for rule in self.rules for plateau in rule.plateaus]

    @property
    def metric(self) -> str | None:
        """The name under which a host finds what to report."""
        return next(filter(None, (plateau.written["metric"] for plateau in self.plateaus)), None)

    @property
    def updates_in_fp32(self) -> bool:
        """Whether the optimizers of half-precision weights work in fp32."""
        return self.half_precision is not HalfPrecision.NATIVE

    def rules_of(self, side: Side) -> list[Rule]:
        return [rule for rule in self.rules if rule.side == side]

    def block(self, side: Side) -> Rule | None:
        return next((r for r in self.rules_of(side) if r.origin is Origin.BLOCK), None)

    def new_report(self) -> Report:
        """One that leaves out the warnings which the config allows."""
        report = Report()
        report.allow(self.allowed)
        return report

    def warn(self, code: str, message: str, help: str, span: Span = MODEL) -> None:
        """Unless the config allows it. With the code of an error, it raises."""
        report = self.new_report()
        report.add(code, span, message, help)
        report.conclude()

    def at(self, *path: str, index: int = 0) -> Span:
        """The place of a setting, or of the nearest section on the way to it."""
        section = self.written
        for name in path[:-1]:
            section = section.child(name) or section
        return section.at(path[-1], index)
