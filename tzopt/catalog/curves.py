"""Each kind of schedule: its curve, where that turns, and its own checks."""

from __future__ import annotations

import importlib
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, ClassVar, NamedTuple

from tzopt.catalog import registry
from tzopt.diagnostics import Report, Section, spell

Curve = Callable[[int], float]
"""A value as a function of the update, or of the epoch, counted from 0."""

OPEN = math.inf
"""A length that is not known. A curve is then that of a run that never ends."""

SHORTEN = "shorten it, and check that it is in the right unit"
SCHEDULES: dict[str, ScheduleSpec] = {}


class BadLength(NamedTuple):
    """A field that does not go with the length of the run."""

    field: str
    problem: str
    help: str
    item: int = 0


class ScheduleSpec:
    """A subclass is registered under its `kind`, which `_learning_rate` follows in a config."""

    example: ClassVar[str] = "warmup_size: 100"
    """Fields that show it well in a run of 1,000 updates."""
    span: ClassVar[str | None] = None
    """The field with the length of its decay. Left out, that takes the rest of the run."""
    ends_at_floor: ClassVar[bool] = True
    is_constant: ClassVar[bool] = False
    reads_warmup: ClassVar[bool] = False
    """Whether `rate` takes `warmup_size`, which it then needs."""
    follows_reports: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str) -> None:
        SCHEDULES[kind] = cls()

    def fit(self, written: Section, length: float) -> tuple[dict[str, Any], str | None]:
        """Its fields in a run of this length, and the one that depends on that, if any does."""
        return written.settings(), None

    def describe(self, fields: Mapping[str, Any]) -> str:
        """Checkpoints record this, to tell what has changed."""
        shown = (f"{key} {spell_open(v)}" for key, v in fields.items() if v not in ((), ""))
        return ", ".join(shown)

    def unreached(self, lr: float, fields: Mapping[str, Any]) -> Iterable[float]:
        """Rates that no sample reaches, since a length before them is open."""
        return ()

    def check_values(self, written: Section, own: float, report: Report) -> None:
        """Hold its fields against the value that it starts from."""

    def rate(self, t: float, lr: float, *args: Any, **fields: Any) -> float:
        """The formula. `t` starts after any warmup and hold; the rest are its message's fields."""
        raise NotImplementedError

    def curve(self, lr: float, by_epoch: bool, fields: Mapping[str, Any]) -> Callable[..., float]:
        return partial(self.rate, lr=lr, **fields)

    def landmarks(self, fields: Mapping[str, Any]) -> Iterable[float]:
        """Each `t` at which it may turn or jump."""
        return [fields[self.span]] if self.span else []

    def own_rates(self, fields: Mapping[str, Any]) -> Sequence[float] | None:
        """Its rates, if it never looks at `lr`."""
        return None

    def later_rates(self, fields: Mapping[str, Any]) -> Sequence[float]:
        """Rates that it jumps to after a start at `lr`, whatever that is."""
        return ()

    def check(self, written: Section, report: Report) -> None:
        """Hold its fields against each other."""

    def bad_lengths(self, written: Section, start: float, length: int) -> Iterator[BadLength]:
        """Hold it against a run of this length, whose warmup and hold end at `start`."""
        if not (self.span and written.has(self.span)):
            return
        end = start + written[self.span]
        fit = f"{max(1, round(length - start))} fits exactly, since the warmup and hold come first"
        if end > length + 1:
            yield BadLength(self.span, f"ends the decay at {end:.15g}, too late", fit)
        elif end < length - 1 and self.ends_at_floor and not written["min_learning_rate"]:
            problem = f"brings the rate to 0 at {end:.15g}, and nothing trains after that"
            yield BadLength(self.span, problem, f"{fit}; or set `min_learning_rate`")


def spell_open(value: object) -> str:
    """As `spell`, for what may be a length that is not known."""
    return "?" if value == OPEN else spell(value)


def line(t: float, start: float, end: float, size: float) -> float:
    """From `start` at 0 to `end` at `size`: every warmup.

    >>> line(1, 0.0, 0.1, 4)
    0.025
    """
    return start + (end - start) * t / size


class Constant(ScheduleSpec, kind="constant"):
    is_constant = True

    def rate(self, t: float, lr: float) -> float:
        return lr


class ExponentialDecay(ScheduleSpec, kind="exponential_decay"):
    example = "decay_size: 200 decay_factor: 0.5"
    span = "decay_size"

    def rate(
        self,
        t: float,
        lr: float,
        decay_size: float,
        decay_factor: float,
        staircase: bool,
        min_learning_rate: float,
    ) -> float:
        """`lr * decay_factor ** (t / decay_size)`; a staircase first drops at `decay_size`."""
        drops = t // decay_size if staircase else t / decay_size
        try:
            return max(lr * math.pow(decay_factor, drops), min_learning_rate)
        except OverflowError:
            return math.inf

    def bad_lengths(self, written: Section, start: float, length: int) -> Iterator[BadLength]:
        size = written["decay_size"]
        if start + size >= length if written["staircase"] else size > 10 * length:
            yield BadLength("decay_size", f"is {size}, so the rate does not get to decay", SHORTEN)


class CosineAnnealing(ScheduleSpec, kind="cosine_annealing"):
    span = "T_max"

    def rate(self, t: float, lr: float, T_max: float, min_learning_rate: float) -> float:
        """Half a cosine, which reaches the floor at `T_max` and stays there."""
        left = (1 + math.cos(math.pi * min(t / T_max, 1))) / 2
        return min_learning_rate + (lr - min_learning_rate) * left


class WarmRestarts(ScheduleSpec, kind="cosine_annealing_warm_restarts"):
    example = "T_0: 143 T_mult: 2"
    span = "T_0"
    ends_at_floor = False

    def rate(self, t: float, lr: float, T_0: int, T_mult: int, min_learning_rate: float) -> float:
        """Cosine annealing over periods of `T_0`, `T_0 * T_mult` and so on; each starts at `lr`."""
        period = T_0
        if T_mult == 1:
            t %= period
        while t >= period:  # a logarithm would round the wrong way on the very step of a restart
            t -= period
            period *= T_mult
        return CosineAnnealing().rate(t, lr, period, min_learning_rate)


class PolynomialDecay(ScheduleSpec, kind="polynomial_decay"):
    span = "decay_size"

    def rate(
        self, t: float, lr: float, decay_size: float, min_learning_rate: float, power: float = 1
    ) -> float:
        """The distance to the floor shrinks as `(1 - t / decay_size) ** power`."""
        left = math.pow(max(1 - t / decay_size, 0), power)
        return min_learning_rate + (lr - min_learning_rate) * left


class LinearDecay(PolynomialDecay, kind="linear_decay"):
    example = "warmup_size: 100 hold_size: 300"


class InverseSqrt(ScheduleSpec, kind="inverse_sqrt"):
    reads_warmup = True

    def rate(self, t: float, lr: float, warmup_size: float) -> float:
        """`lr * sqrt(warmup_size / step)`, where `step` includes the warmup."""
        return lr * math.sqrt(warmup_size / (warmup_size + t))


class ManualStep(ScheduleSpec, kind="manual_step"):
    example = "schedule_sizes: [400, 800] learning_rates: [4e-4, 1e-4]"

    def rate(
        self,
        t: float,
        lr: float,
        schedule_sizes: Sequence[int],
        learning_rates: Sequence[float],
        warmup: bool,
    ) -> float:
        """`learning_rates[i]` once t > `schedule_sizes[i]`.

        >>> [ManualStep().rate(t, 1.0, [1], [0.1], warmup=False) for t in range(3)]
        [1.0, 1.0, 0.1]
        """
        if passed := bisect_left(schedule_sizes, t):
            return learning_rates[passed - 1]
        return line(t, lr, learning_rates[0], schedule_sizes[0]) if warmup else lr

    def landmarks(self, fields: Mapping[str, Any]) -> Iterable[float]:
        return [size + 1 for size in fields["schedule_sizes"]]

    def later_rates(self, fields: Mapping[str, Any]) -> Sequence[float]:
        return () if fields["warmup"] else fields["learning_rates"]

    def check(self, written: Section, report: Report) -> None:
        _check_lists(written, "schedule_sizes", report, learning_rates=0)
        if written["warmup"] and written.has("schedule_sizes") and not written["schedule_sizes"][0]:
            message = "the first of `schedule_sizes` is 0, which leaves no room for `warmup`"
            help = "make it the warmup's length"
            report.add("conflict", written.at("schedule_sizes"), message, help)

    def bad_lengths(self, written: Section, start: float, length: int) -> Iterator[BadLength]:
        for index, size in enumerate(written["schedule_sizes"]):
            if size + 1 >= length and not (index == 0 and written["warmup"] and size <= length):
                yield _never_passed("schedule_sizes", size, index)


class PiecewiseConstant(ScheduleSpec, kind="piecewise_constant"):
    example = "boundaries: [300, 600, 800] factors: [0.5, 0.5, 0.2]"

    def curve(self, lr: float, by_epoch: bool, fields: Mapping[str, Any]) -> Curve:
        """The rate changes once t >= a boundary: to the next rate, or by the next factor.

        >>> fields = {"boundaries": [1, 2], "learning_rates": [], "factors": [0.5, 0.5]}
        >>> [PiecewiseConstant().curve(1.0, False, fields)(t) for t in range(3)]
        [1.0, 0.5, 0.25]
        """
        scaled = [lr * product for product in accumulate(fields["factors"], mul, initial=1)]
        return partial(_piece_at, fields["boundaries"], fields["learning_rates"] or scaled)

    def landmarks(self, fields: Mapping[str, Any]) -> Iterable[float]:
        return list(fields["boundaries"])

    def own_rates(self, fields: Mapping[str, Any]) -> Sequence[float] | None:
        return fields["learning_rates"] or None

    def check(self, written: Section, report: Report) -> None:
        if written.lacks("learning_rates", "factors"):
            message = f"`{written.name}` needs `learning_rates` or `factors`"
            report.add("missing", written.span, message, "add one of them")
        if written.has("learning_rates") and written.has("factors"):
            message = "`factors` and `learning_rates` both set the rates"
            report.add("conflict", written.at("factors"), message, "keep one of them")
        _check_lists(written, "boundaries", report, learning_rates=1, factors=0)

    def bad_lengths(self, written: Section, start: float, length: int) -> Iterator[BadLength]:
        for index, boundary in enumerate(written["boundaries"]):
            if boundary >= length:
                yield _never_passed("boundaries", boundary, index)


class Plateau(ScheduleSpec, kind="plateau"):
    example = "factor: 0.5 patience: 3"
    follows_reports = True

    def rate(
        self, t: float, lr: float, factor: float, min_learning_rate: float, cuts: int = 0, **_: Any
    ) -> float:
        """`plateau.Progress` counts the `cuts`, by the other fields."""
        return max(lr * factor**cuts, min_learning_rate)


class Joined(ScheduleSpec, kind="joined"):
    """It has no formula of its own: a `Schedule` with phases follows theirs."""

    example = (
        "phases { size: 600 cosine_annealing_learning_rate { warmup_size: 100 } }"
        " phases { lr: 5e-4 linear_decay_learning_rate { } }"
    )


class Plugin(ScheduleSpec, kind="custom"):
    example = ""

    def curve(self, lr: float, by_epoch: bool, fields: Mapping[str, Any]) -> Curve:
        plugins = importlib.import_module("tzopt.plugins.schedules")  # which needs torch
        curve: Curve = plugins.PluginCurve(fields["type"], fields.get("params", ""), lr, by_epoch)
        return curve

    def check(self, written: Section, report: Report) -> None:
        registry.check_plugin(written, "schedule", report)


def _piece_at(boundaries: Sequence[int], rates: Sequence[float], t: int) -> float:
    return rates[bisect_right(boundaries, t)]


def _never_passed(field: str, step: int, index: int) -> BadLength:
    return BadLength(field, f"has {step}, which is never passed", "lower or remove it", index)


def _check_lists(written: Section, steps: str, report: Report, **longer_by: int) -> None:
    """`steps` must rise, and each other list be so much longer than it."""
    if not written.has(steps):
        return
    sizes = written[steps]
    for index in range(1, len(sizes)):
        if sizes[index] <= sizes[index - 1]:
            message = f"`{steps}` must rise, but {sizes[index]} follows {sizes[index - 1]}"
            help = "count each from the start of the run, with no thousands separator"
            report.add("bad-list", written.at(steps, index), message, help)
            break
    for field, extra in longer_by.items():
        if written.has(field) and len(written[field]) != len(sizes) + extra:
            message = f"`{field}` has {len(written[field])} items for {len(sizes)} `{steps}`"
            first = "one for the start" if extra else "`lr` is the rate at the start"
            help = f"give {len(sizes) + extra}: one for each of `{steps}`, and {first}"
            report.add("bad-list", written.at(field), message, help)
