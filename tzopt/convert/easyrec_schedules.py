"""EasyRec's `learning_rate`, which holds both the rate and its schedule."""

from __future__ import annotations

from collections.abc import Callable

from tzopt.convert.keys import Fields, Given, Keys

_Schedule = tuple[Given, Fields]


def schedule_of(learning_rate: Keys) -> _Schedule:
    """The optimizer's `lr`, and the fields that stand beside the optimizer."""
    name = learning_rate.one_of(_SCHEDULES, "learning rate")
    keys = learning_rate.block(name)
    lr, fields = _SCHEDULES[name](keys)
    keys.refuse_unread()
    learning_rate.refuse_unread()
    return lr, {field: Given(value, keys.span) for field, value in fields.items()}


def _constant(keys: Keys) -> _Schedule:
    return keys.number("learning_rate", 0.002), {}


def _exponential(keys: Keys) -> _Schedule:
    fields: Fields = {"decay_size": keys.count("decay_steps", 4_000_000)}
    fields |= keys.fields(decay_factor=0.95, staircase=True, min_learning_rate=0.0)
    start, steps = keys.number("burnin_learning_rate", 0.0), keys.count("burnin_steps", 0)
    if steps.value and start.value:
        fields |= {"warmup_learning_rate": start, "warmup_size": steps}
        if start.value < fields["min_learning_rate"].value:
            message = "EasyRec holds the warmup above `min_learning_rate`, and this does not"
            keys.warn("burnin_learning_rate", message, "start the warmup at that rate")
    elif steps.value:  # a start of 0 means the full rate there
        fields["hold_size"] = steps
    return keys.number("initial_learning_rate", 0.002), {"exponential_decay_learning_rate": fields}


def _manual_step(keys: Keys) -> _Schedule:
    lr, steps, rates = keys.number("initial_learning_rate", 0.002), [], []
    for point in keys.blocks("schedule"):
        steps.append(point.count("step"))
        rates.append(point.number("learning_rate", 0.002))
        point.refuse_unread()
    if not keys.flag("warmup", False).value:
        fields: Fields = {"boundaries": steps, "learning_rates": [lr, *rates]}
        return lr, {"piecewise_constant_learning_rate": fields}
    # EasyRec's rate changes at a step, and this schedule's after it. The warmup ends on its step.
    sizes = [*steps[:1], *(Given(step - 1, span) for step, span in steps[1:])]
    fields = {"schedule_sizes": sizes, "learning_rates": rates, "warmup": True}
    return lr, {"manual_step_learning_rate": fields}


def _cosine(keys: Keys) -> _Schedule:
    lr, start = keys.number("learning_rate_base", 0.002), keys.number("warmup_learning_rate", 2e-4)
    warmup, hold = keys.count("warmup_steps", 10_000), keys.count("hold_base_rate_steps", 0)
    total = keys.count("total_steps", 4_000_000)
    decay = Given(total.value - warmup.value - hold.value, total.span)
    if not hold.value:
        rise = {"warmup_learning_rate": start, "warmup_size": warmup} if warmup.value else {}
        return lr, {"cosine_annealing_learning_rate": rise | {"T_max": decay}}
    segments: list[Fields] = [{"size": hold}, {"to": 0, "size": decay, "shape": "COSINE"}]
    if not warmup.value:
        return lr, {"segmented_learning_rate": {"segments": segments}}
    segments.insert(0, {"to_factor": 1, "size": warmup})
    return lr, {"segmented_learning_rate": {"start": start, "segments": segments}}


def _polynomial(keys: Keys) -> _Schedule:
    fields = {
        "decay_size": keys.count("total_steps"),
        "power": keys.number("power"),
        "min_learning_rate": keys.number("end_learning_rate", 0.0),
    }
    return keys.number("learning_rate_base"), {"polynomial_decay_learning_rate": fields}


def _transformer(keys: Keys) -> _Schedule:
    """`base / sqrt(width * pace) * min(u / warmup^1.5, 1 / sqrt(u))`, where `u = t + 1 / pace`."""
    base, warmup = keys.number("learning_rate_base"), keys.count("warmup_steps")
    width, pace = keys.count("hidden_size").value, keys.number("step_scaling_rate", 1.0).value
    if min(width, warmup.value, pace) < 1e-9:
        message = "`hidden_size`, `warmup_steps` and `step_scaling_rate` must be above 0"
        keys.refuse("", message, "correct them")
    if abs(1 / pace - (shift := round(1 / pace))) > 1e-6:
        message = f"the schedule starts at step {1 / pace:g}, which is rounded to {shift}"
        keys.warn("step_scaling_rate", message, "only the first steps differ by much")
    peak = Given(base.value / (width * pace * warmup.value) ** 0.5, base.span)
    return peak, {"inverse_sqrt_learning_rate": {"warmup_size": warmup}, "first_step": shift}


_SCHEDULES: dict[str, Callable[[Keys], _Schedule]] = {
    "constant_learning_rate": _constant,
    "exponential_decay_learning_rate": _exponential,
    "manual_step_learning_rate": _manual_step,
    "cosine_decay_learning_rate": _cosine,
    "poly_decay_learning_rate": _polynomial,
    "transformer_learning_rate": _transformer,
}
