"""Trainer's `lr_scheduler_type`, with its warmup and its `lr_scheduler_kwargs`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tzopt.convert.keys import Fields, Given, Keys
from tzopt.convert.trainer_tools import AXOLOTL, FACTORY, Tool


class Training(NamedTuple):
    args: Keys
    lr: float
    steps: int | None
    """In updates."""
    tool: Tool

    def known_steps(self) -> int:
        if self.steps is None:
            message = "this schedule cannot be written without the length of the run"
            help = "pass `--steps N`, the number of updates"
            self.args.refuse(self.tool.key("lr_scheduler_type"), message, help)
        return self.steps


def schedule_of(run: Training) -> Fields:
    chosen = run.args.choice(run.tool.key("lr_scheduler_type"), "linear", _SCHEDULES)
    if chosen.value is None:  # Trainer's `constant` reads neither a warmup nor any arguments
        return {}
    kwargs = run.args.mapping("lr_scheduler_kwargs")
    fields = chosen.value(run, kwargs)
    kwargs.refuse_unread()
    return {name: Given(value, chosen.span) for name, value in fields.items()}


def _warmup(run: Training) -> Fields:
    """`warmup_size`; or `warmup_ratio`, while the length is not known; or neither."""
    args, is_axolotl = run.args, run.tool is AXOLOTL
    has_steps = "warmup_steps" in args if is_axolotl else args.is_on("warmup_steps")
    key = "warmup_steps" if has_steps else "warmup_ratio"
    length, span = args.number(key, 0.0)
    rounds_down = is_axolotl and not has_steps
    if length == 0:
        return {}
    if has_steps and length >= 1:
        size = int(length)
    elif run.steps is None or not 0 < length <= 1:  # the checks refuse what is no share
        how = "down" if rounds_down else "up"
        message = (
            f"the source rounds its warmup {how} to a whole update, and `warmup_ratio` does not"
        )
        if key not in args:
            message = "axolotl's default warmup is 3% of the run, but at most 100 updates"
        args.warn(key, message, "pass `--steps N`, the number of updates, to have it exact")
        return {"warmup_ratio": Given(length, span)}
    elif rounds_down:
        size = int(length * run.steps) if key in args else min(int(length * run.steps), 100)
    else:
        return {"warmup_size": Given(math.ceil(length * run.steps), span)}
    return {"warmup_size": Given(2 if is_axolotl and size == 1 else size, span)} if size else {}


def _warmup_size(run: Training) -> int:
    if "warmup_ratio" in (warmup := _warmup(run)):
        run.known_steps()
    size: int = warmup["warmup_size"].value if "warmup_size" in warmup else 0
    return size


def _half_a_cycle(kwargs: Keys) -> None:
    if kwargs.number("num_cycles", 0.5).value != 0.5:
        help = "remove it, and draw the curve with `segmented_learning_rate`"
        kwargs.refuse("num_cycles", "only half a cosine converts, `num_cycles: 0.5`", help)


def _constant_with_warmup(run: Training, kwargs: Keys) -> Fields:
    return {"constant_learning_rate": _warmup(run)}


def _linear(run: Training, kwargs: Keys) -> Fields:
    return {"linear_decay_learning_rate": _warmup(run)}


def _polynomial(run: Training, kwargs: Keys) -> Fields:
    end, power = kwargs.number("lr_end", 1e-7), kwargs.number("power", 1.0)
    fields = {"min_learning_rate": end, "power": power}
    return {"polynomial_decay_learning_rate": _warmup(run) | fields}


def _cosine(run: Training, kwargs: Keys) -> Fields:
    _half_a_cycle(kwargs)
    args, fields = run.args, _warmup(run)
    if run.tool is AXOLOTL and args.is_on("cosine_min_lr_ratio"):
        ratio = args.number("cosine_min_lr_ratio")
        fields["min_learning_rate"] = Given(run.lr * ratio.value, ratio.span)
        if args.is_on("cosine_constant_lr_ratio"):
            end = int(run.known_steps() * args.number("cosine_constant_lr_ratio").value)
            fields["T_max"] = max(end - _warmup_size(run), 1)
    return {"cosine_annealing_learning_rate": fields}


def _cosine_with_min_lr(run: Training, kwargs: Keys) -> Fields:
    _half_a_cycle(kwargs)
    if "min_lr" in kwargs:
        floor = kwargs.number("min_lr")
    else:
        ratio = kwargs.number("min_lr_rate")
        floor = Given(run.lr * ratio.value, ratio.span)
    return {"cosine_annealing_learning_rate": _warmup(run) | {"min_learning_rate": floor}}


def _cosine_from_one(run: Training, kwargs: Keys) -> Fields:
    return _cosine_with_min_lr(run, kwargs) | {"first_step": 1}


def _cosine_with_restarts(run: Training, kwargs: Keys) -> Fields:
    cycles = kwargs.count("num_cycles", 1).value
    if cycles == 1:
        return {"cosine_annealing_learning_rate": _warmup(run)}
    period = (run.known_steps() - _warmup_size(run)) / cycles if cycles else 0.0
    if not period.is_integer():
        message = f"a cycle of {period:g} updates is rounded up to a whole number"
        kwargs.warn("num_cycles", message, "choose a length that the cycles divide")
    fields = _warmup(run) | {"T_0": Given(math.ceil(period), kwargs.at("num_cycles"))}
    return {"cosine_annealing_warm_restarts_learning_rate": fields}


def _inverse_sqrt(run: Training, kwargs: Keys) -> Fields:
    if "timescale" not in kwargs and (warmup := _warmup(run)):
        return {"inverse_sqrt_learning_rate": warmup}
    # Ours has its warmup for a timescale, so this starts at the end of a warmup of that length.
    timescale = kwargs.count("timescale", 10_000)
    decay = {"inverse_sqrt_learning_rate": {"warmup_size": timescale}, "first_step": timescale}
    if size := _warmup_size(run):
        rise = {"size": size, "constant_learning_rate": {"warmup_size": size}}
        return {"joined_learning_rate": {"phases": [rise, decay]}}
    return decay


def _warmup_stable_decay(run: Training, kwargs: Keys) -> Fields:
    _half_a_cycle(kwargs)
    floor, shapes = kwargs.number("min_lr_ratio", 0.0), {"linear": "LINEAR", "cosine": "COSINE"}
    rise = {"to_factor": 1, "shape": kwargs.choice("warmup_type", "linear", shapes)}
    rise |= {name.removeprefix("warmup_"): length for name, length in _warmup(run).items()}
    # LLaMA-Factory has a default of its own for this, which we do not guess.
    has_size = "num_stable_steps" in kwargs or run.tool is FACTORY
    hold = {"size": kwargs.count("num_stable_steps")} if has_size else {}
    fall = {"to_factor": floor, "size": kwargs.count("num_decay_steps")}
    fall["shape"] = kwargs.choice("decay_type", "cosine", shapes | {"1-sqrt": "SQRT"})
    if "size" in rise or "ratio" in rise:
        return {"segmented_learning_rate": {"start_factor": floor, "segments": [rise, hold, fall]}}
    return {"segmented_learning_rate": {"segments": [hold, fall]}}


def _plateau(run: Training, kwargs: Keys) -> Fields:
    modes = {"rel": "RELATIVE", "abs": "ABSOLUTE"}
    fields = {
        "mode": kwargs.choice("mode", "min", {"min": "MIN", "max": "MAX"}),
        "factor": kwargs.number("factor", 0.1),
        "patience": kwargs.count("patience", 10),
        "threshold": kwargs.number("threshold", 1e-4),
        "threshold_mode": kwargs.choice("threshold_mode", "rel", modes),
        "cooldown": kwargs.count("cooldown", 0),
        "min_learning_rate": kwargs.number("min_lr", 0.0),
    }
    if "metric_for_best_model" in run.args:
        fields["metric"] = run.args.text("metric_for_best_model")
    return {"plateau_learning_rate": fields}


_SCHEDULES: dict[str, Callable[[Training, Keys], Fields] | None] = {
    "constant": None,
    "constant_with_warmup": _constant_with_warmup,
    "linear": _linear,
    "polynomial": _polynomial,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_warmup_with_min_lr": _cosine_from_one,
    "cosine_with_restarts": _cosine_with_restarts,
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
    "reduce_lr_on_plateau": _plateau,
}
