"""From a schedule's section to a `Schedule`, fitted to the length of the run."""

from __future__ import annotations

from dataclasses import replace

from tzopt.catalog.choices import ScheduleUnit
from tzopt.catalog.curves import SCHEDULES
from tzopt.catalog.schedule import OPEN, Phase, Schedule
from tzopt.diagnostics import Section


def schedule_of(
    owner: Section,
    length: float,
    epochs: float,
    unit: ScheduleUnit = ScheduleUnit.UPDATES,
    by_epoch: bool | None = None,
) -> Schedule | None:
    """The schedule of a block, rule or phase, if it has one. `by_epoch` overrules its own."""
    written = owner.child("learning_rate")
    if written is None:
        return None
    kind = written.name.removesuffix("_learning_rate")
    by_epoch = written["by_epoch"] if by_epoch is None else by_epoch
    schedule = _fitted(kind, written, epochs if by_epoch else length, unit, by_epoch)
    return replace(schedule, first_step=owner["first_step"] or 0)


def varying_of(
    owner: Section, length: float, epochs: float, unit: ScheduleUnit = ScheduleUnit.UPDATES
) -> dict[str, Schedule]:
    """The curves of a block, a rule or `ema`, by their settings."""
    return {
        own["setting"]: _fitted(
            "segmented", own, epochs if own["by_epoch"] else length, unit, own["by_epoch"]
        )
        for own in owner.children.get("vary", [])
        if own.has("setting")
    }


def _fitted(
    kind: str, written: Section, length: float, unit: ScheduleUnit, by_epoch: bool
) -> Schedule:
    spec = SCHEDULES[kind]
    fields, fitted = spec.fit(written, length)
    fields.pop("by_epoch", None)

    warmup, hold = fields.pop("warmup_size", 0), fields.pop("hold_size", 0)
    warmup_from = fields.pop("warmup_learning_rate", 0)
    if ratio := fields.pop("warmup_ratio", 0):
        warmup, fitted = ratio * length, "warmup_ratio"
    if spec.span and spec.span not in fields:
        rest = OPEN if length == OPEN else length - warmup - hold
        fields, fitted = {spec.span: rest if rest > 0 else 1, **fields}, fitted or spec.span
    if spec.reads_warmup:
        fields["warmup_size"] = warmup or 1
    phases, arguments = _phases(written, length, unit, by_epoch), tuple(fields.items())
    schedule = Schedule(
        kind, arguments, by_epoch, warmup, warmup_from, hold, phases, length, fitted, written
    )
    return replace(schedule, unit=unit)


def _phases(
    written: Section, length: float, unit: ScheduleUnit, by_epoch: bool
) -> tuple[Phase, ...]:
    phases, start = [], 0
    for phase in written.children.get("phases", []):
        size = phase["size"] or max(0, length - start)
        schedule = schedule_of(phase, size, size, unit, by_epoch) or Schedule(by_epoch=by_epoch)
        phases.append(Phase(start, phase["lr"], schedule))
        start += phase["size"] or 0
    return tuple(phases)
