"""A schedule: its own consistency, and its fit to the rate and the run."""

from __future__ import annotations

from collections.abc import Iterator

from tzopt.catalog.curves import SHORTEN, BadLength
from tzopt.catalog.schedule import OPEN, Schedule
from tzopt.catalog.segments import written_points
from tzopt.diagnostics import Report, Section


def check_schedule(schedule: Schedule, lr: float | None, report: Report, noun: str = "run") -> None:
    """`lr` is None where it is unknown. `noun` is what the schedule's length is that of."""
    written = schedule.written
    if written.has("by_epoch") and written["by_epoch"] != schedule.by_epoch:
        message = "a phase's `by_epoch` differs from that of `joined_learning_rate`"
        report.add("conflict", written.at("by_epoch"), message, "set it there only")
    _check_warmup(schedule, report)
    _check_unit(schedule, report)
    schedule.spec.check(written, report)
    if lr is not None and not written.damaged:
        schedule.spec.check_values(written, lr, report)
    if written.name == "segmented_learning_rate":
        for point, span, _ in written_points(written):
            if point.number < 0:
                report.add("out-of-range", span, f"a rate of {point}", "it must be at least 0")
    for field in ("min_learning_rate", "warmup_learning_rate"):
        if lr and written.has(field) and written[field] > lr:
            message = f"`{field}` ({written[field]:g}) is above `lr` ({lr:g})"
            report.add("above-lr", written.at(field), message, "lower it, or raise `lr`")
    if 0 < schedule.length < OPEN and not written.damaged:
        whole = f"the {noun} has {schedule.length} {schedule.units}"
        if bad := next(_bad_lengths(schedule, int(schedule.length) + schedule.first_step), None):
            message = f"`{bad.field}` {bad.problem}: {whole}"
            report.add("run-length", written.at(bad.field, bad.item), message, bad.help)
    _check_phases(schedule, lr, report)


def check_lr_is_used(owner: Section, schedule: Schedule, report: Report) -> None:
    """Warn where `schedule` and the `lr` that `owner` has cancel each other."""
    lr, rates, name = owner["lr"], schedule.own_rates, schedule.written.name
    if lr == 0 and not schedule.is_flat:
        help = "set it above 0; to freeze parameters, use a rule with `frozen: true`"
        report.add("no-effect", owner.at("lr"), f"`lr` is 0, which stays 0 under `{name}`", help)
    elif rates and lr not in rates:
        message = f"`lr` does nothing, since `{name}` has rates of its own"
        report.add("no-effect", owner.at("lr"), message, "remove it; `lr_scale` scales a curve")


def check_length_is_known(schedule: Schedule | None, remedy: str, report: Report) -> None:
    """Only what will train needs it: `check` and `explain` leave it open."""
    if schedule and schedule.is_open and (part := schedule.fitted_part()):
        field, length = part.fitted_field, part.length_field
        is_left_out = field in (part.spec.span, "size")
        how = f"without `{field}`" if is_left_out else f"with `{field}`"
        instead = field if is_left_out else str(field).replace("ratio", "size")
        message = f"`{part.written.name}` {how} needs the length of the run, `{length}`"
        report.add("missing", part.written.span, message, f"{remedy}, or write `{instead}`")


def _check_unit(schedule: Schedule, report: Report) -> None:
    """Sizes that were written for another unit."""
    written, units = schedule.written, schedule.units
    if units == "tokens" and written.has("type"):
        message = "a custom schedule is stepped one by one, and cannot count tokens"
        report.add("unsupported", written.span, message, "use `segmented_learning_rate`")
    for section, field, size in _sizes(written):
        if units != "tokens" and size >= 2**32 and isinstance(size, int):
            help = "lower it, or if it counts tokens, add `schedule_unit: TOKENS`"
            report.add(
                "out-of-range", section.at(field), f"`{field}` is 2^32 {units} or more", help
            )
        elif units == "tokens" and 1 < size < 1e-6 * schedule.length < OPEN:  # 1 makes a jump
            message = f"`{field}` comes to {size:.15g} tokens, of {schedule.length:,}"
            help = "if it counts updates, multiply it by the tokens in an update"
            report.add("unlikely-value", section.at(field), message, help)


def _sizes(written: Section) -> Iterator[tuple[Section, str, float]]:
    """Each field that counts in the schedule's unit, with its value, or the largest in its list."""
    parts = (*written.children.get("segments", ()), *written.children.get("phases", ()))
    for section in (written, *parts):
        for field, value in section.values.items():
            if field.endswith(("size", "sizes")) or field in ("T_max", "T_0", "boundaries"):
                yield section, field, max(value) if isinstance(value, tuple) else value


def _check_warmup(schedule: Schedule, report: Report) -> None:
    written = schedule.written
    given = [field for field in ("warmup_size", "warmup_ratio") if written[field]]
    if len(given) > 1:
        message = "`warmup_ratio` and `warmup_size` both set the warmup's length"
        report.add("conflict", written.at("warmup_ratio"), message, "keep one of them")
    if given and schedule.by_epoch and written.lacks("warmup_learning_rate"):
        message = f"with `by_epoch`, `{given[0]}` holds the rate at 0 for a whole epoch"
        help = "set `warmup_learning_rate`, to 0 if you mean that; or remove `by_epoch`"
        report.add("no-effect", written.at(given[0]), message, help)
    if written["warmup_ratio"] == 1 and not schedule.spec.is_constant:
        message = "`warmup_ratio` is 1, so the warmup never ends and the decay never begins"
        report.add("run-length", written.at("warmup_ratio"), message, "it is a share, such as 0.01")
    if given or written.damaged:
        return
    help = "add `warmup_size` or `warmup_ratio`"
    if schedule.spec.reads_warmup:
        report.add("missing", written.span, f"`{written.name}` needs a warmup above 0", help)
    elif written["warmup_learning_rate"]:
        message = "`warmup_learning_rate` does nothing without a warmup"
        report.add("no-effect", written.at("warmup_learning_rate"), message, help)


def _bad_lengths(schedule: Schedule, length: int) -> Iterator[BadLength]:
    written, start = schedule.written, schedule.warmup_size + schedule.hold_size
    # With nothing after it, a warmup may take the whole run.
    longest_warmup = length if schedule.spec.is_constant else length - 1
    if (warmup := written["warmup_size"] or 0) > longest_warmup:
        yield BadLength("warmup_size", f"is {warmup}, so the warmup never ends", SHORTEN)
    if schedule.hold_size and start >= length:
        yield BadLength(
            "hold_size", f"lasts until {start:.15g}, so the decay never begins", SHORTEN
        )
    yield from schedule.spec.bad_lengths(written, start, length)


def _check_phases(schedule: Schedule, lr: float | None, report: Report) -> None:
    sections, length = schedule.written.children.get("phases", []), schedule.length
    for written, phase in zip(sections, schedule.phases, strict=True):
        if written is sections[-1] and written.has("size"):
            message = "the last phase takes the rest of the run, so it has no `size`"
            report.add("conflict", written.at("size"), message, "remove it, or add a phase")
        elif written is not sections[-1] and written.lacks("size"):
            help = "only the last has none"
            report.add("missing", written.span, "this phase needs a `size`", help)
        if 0 < length <= phase.start:
            message = f"`phases` has one that begins at {phase.start}, but the run ends at {length}"
            report.add("run-length", written.span, message, "shorten the phases before it")
        if written["first_step"] and phase.schedule.is_flat:
            message = "`first_step` does nothing without a schedule beside it"
            report.add("no-effect", written.at("first_step"), message, "remove it")
        check_schedule(phase.schedule, lr if phase.lr is None else phase.lr, report, "phase")
        if written.has("lr"):
            check_lr_is_used(written, phase.schedule, report)
