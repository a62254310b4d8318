"""A schedule's message, fitted to the length of the run."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tzopt import curves, registry
from tzopt.config import schema
from tzopt.config.checks.custom import advise_on_type
from tzopt.config.diagnostics import ConfigError, quote
from tzopt.config.literals import parse_params
from tzopt.config.values import spell

Curve = Callable[[int], float]

_SPANS = ("T_max", "decay_size")


@dataclass(frozen=True)
class Phase:
    start: int
    lr: float | None
    schedule: Schedule


@dataclass(frozen=True)
class Schedule:
    """A warmup, a hold, and then the function in `curves` that `kind` names."""

    kind: str = "constant"
    arguments: tuple[tuple[str, Any], ...] = ()
    by_epoch: bool = False
    warmup_size: float = 0
    warmup_learning_rate: float = 0
    hold_size: int = 0
    phases: tuple[Phase, ...] = ()

    def curve(self, lr: float) -> Curve:
        """The rate as a function of the update, or with `by_epoch` of the epoch."""
        if lr == 0:
            return partial(curves.constant, lr=0.0)
        if self.kind == "custom":
            return _plugin_curve(lr, self.by_epoch, **dict(self.arguments))
        if self.kind == "joined":
            parts = [p.schedule.curve(lr if p.lr is None else p.lr) for p in self.phases]
            return partial(_joined, [phase.start for phase in self.phases], parts)
        decay = partial(getattr(curves, self.kind), lr=lr, **dict(self.arguments))
        return partial(self._rate, lr, decay)

    def _rate(self, lr: float, decay: Callable[[float], float], t: int) -> float:
        if t < self.warmup_size:
            return curves.line(t, self.warmup_learning_rate, lr, self.warmup_size)
        since_hold = t - self.warmup_size - self.hold_size
        return lr if since_hold < 0 else decay(since_hold)

    @property
    def uses_lr(self) -> bool:
        """False where it has rates of its own throughout."""
        if self.phases:
            return any(phase.lr is None and phase.schedule.uses_lr for phase in self.phases)
        is_listed = self.kind == "piecewise_constant" and dict(self.arguments)["learning_rates"]
        return not (is_listed or self.kind == "relative_step")

    def landmarks(self) -> list[int]:
        """Steps at which the curve may turn or jump: where to look for its peak, or to plot it."""
        if self.phases:
            return [p.start + t for p in self.phases for t in (0, *p.schedule.landmarks())]
        arguments, start = dict(self.arguments), self.warmup_size + self.hold_size
        steps = [self.warmup_size, start]
        steps += [start + arguments[span] for span in (*_SPANS, "T_0") if span in arguments]
        steps += arguments.get("boundaries", ())
        steps += [size + 1 for size in arguments.get("schedule_sizes", ())]
        return sorted({math.ceil(step) for step in steps})

    def __str__(self) -> str:
        unit = "epochs" if self.by_epoch else "updates"
        if self.phases:
            return "; ".join(
                f"from {p.start}{'' if p.lr is None else f' at lr {p.lr:g}'}: {p.schedule}"
                for p in self.phases
            )
        words = []
        if self.warmup_size:
            start = self.warmup_learning_rate
            words.append(f"warm up from {start:g} for {self.warmup_size:.10g} {unit}")
        if self.hold_size:
            words.append(f"hold for {self.hold_size} {unit}")
        name = self.kind.replace("_", " ")
        shown = [f"{key} {spell(value)}" for key, value in self.arguments if value not in ((), "")]
        by_epoch = ", by epoch" if self.by_epoch and shown and not words else ""
        words.append(f"{name} ({', '.join(shown)}){by_epoch}" if shown else name)
        return ", then ".join(words)


def fit_schedule(
    owner: Any, updates: int | None, epochs: int | None, by_epoch: bool | None = None
) -> Schedule | None:
    """The schedule of a block, rule or phase, if it has one. `by_epoch` overrules its own."""
    field = owner.WhichOneof("learning_rate")
    if field is None:
        return None
    kind, message = field.removesuffix("_learning_rate"), getattr(owner, field)
    arguments = schema.settings(message)
    own_by_epoch = arguments.pop("by_epoch")
    by_epoch = own_by_epoch if by_epoch is None else by_epoch
    length = epochs if by_epoch else updates

    def run_length(setting: str, instead: str) -> int:
        if length is None:
            give = "set `num_epochs`" if by_epoch else "set `num_steps` in the file or in the call"
            raise ConfigError(
                f"`{field}` {setting} needs the length of the run: {give}, or write `{instead}`"
            )
        return length

    if kind == "joined":
        return Schedule(kind, by_epoch=by_epoch, phases=_fit_phases(message, length, by_epoch))
    if kind == "custom":
        plugin: Any = _plugin_curve(1.0, by_epoch, **arguments)
        return Schedule(kind, tuple(arguments.items()), plugin.by_epoch)
    warmup, hold = arguments.pop("warmup_size", 0), arguments.pop("hold_size", 0)
    if ratio := arguments.pop("warmup_ratio", 0):
        warmup = ratio * run_length("with `warmup_ratio`", "warmup_size")
    for span in _SPANS:
        if span in message.DESCRIPTOR.fields_by_name and span not in arguments:
            rest = run_length(f"without `{span}`", span) - warmup - hold
            arguments = {span: rest if rest > 0 else 1, **arguments}
    if kind == "inverse_sqrt":
        arguments["warmup_size"] = warmup or 1
    warmup_from = arguments.pop("warmup_learning_rate", 0)
    return Schedule(kind, tuple(arguments.items()), by_epoch, warmup, warmup_from, hold)


def _fit_phases(joined: Any, length: int | None, by_epoch: bool) -> tuple[Phase, ...]:
    phases, start = [], 0
    for phase in joined.phases:
        size = phase.size or (None if length is None else max(0, length - start))
        schedule = fit_schedule(phase, size, size, by_epoch) or Schedule(by_epoch=by_epoch)
        phases.append(Phase(start, phase.lr if phase.HasField("lr") else None, schedule))
        start += phase.size
    return tuple(phases)


def _joined(starts: list[int], parts: list[Curve], t: int) -> float:
    index = bisect_right(starts, t) - 1
    return parts[index](t - starts[index])


def load_plugin(kind: registry.Kind, name: str) -> Any:
    """The class that a custom block's `type` names."""
    try:
        cls = registry.load(kind, name)
    except Exception as error:
        raise ConfigError(f"the {kind} {quote(name)} does not load: {error}") from error
    if cls is None:
        raise ConfigError(f"no {kind} has the `type` {quote(name)}: {advise_on_type(kind, name)}")
    return cls


def _plugin_curve(lr: float, by_epoch: bool, type: str, params: str = "") -> Curve:
    cls = load_plugin("schedule", type)
    if not hasattr(cls, "_as_curve"):
        raise ConfigError(f"the schedule {quote(type)} is not a subclass of `tzopt.BaseLR`")
    curve: Curve = cls._as_curve(lr, by_epoch, parse_params(params))
    return curve
