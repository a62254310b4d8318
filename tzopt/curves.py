"""Schedules as pure functions of the step.

Each takes `t`, which counts updates or epochs from 0, and the optimizer's `lr`; its other
arguments are the fields of its message. A warmup or hold is not their concern: `t` starts after it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def line(t: float, start: float, end: float, size: float) -> float:
    """From `start` at 0 to `end` at `size`: every warmup.

    >>> line(1, 0.0, 0.1, 4)
    0.025
    """
    return start + (end - start) * t / size


def constant(t: float, lr: float) -> float:
    return lr


def exponential_decay(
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


def manual_step(
    t: float,
    lr: float,
    schedule_sizes: Sequence[int],
    learning_rates: Sequence[float],
    warmup: bool,
) -> float:
    """`learning_rates[i]` once t > `schedule_sizes[i]`.

    >>> [manual_step(t, 1.0, [1], [0.1], warmup=False) for t in range(3)]
    [1.0, 1.0, 0.1]
    """
    if passed := bisect_left(schedule_sizes, t):
        return learning_rates[passed - 1]
    return line(t, lr, learning_rates[0], schedule_sizes[0]) if warmup else lr


def cosine_annealing(t: float, lr: float, T_max: float, min_learning_rate: float) -> float:
    """Half a cosine, which reaches the floor at `T_max` and stays there."""
    left = (1 + math.cos(math.pi * min(t / T_max, 1))) / 2
    return min_learning_rate + (lr - min_learning_rate) * left


def cosine_annealing_warm_restarts(
    t: float, lr: float, T_0: int, T_mult: int, min_learning_rate: float
) -> float:
    """Cosine annealing over periods of `T_0`, `T_0 * T_mult` and so on; each starts at `lr`."""
    period = T_0
    if T_mult == 1:
        t %= period
    while t >= period:  # a logarithm would round the wrong way on the very step of a restart
        t -= period
        period *= T_mult
    return cosine_annealing(t, lr, period, min_learning_rate)


def linear_decay(t: float, lr: float, decay_size: float, min_learning_rate: float) -> float:
    """A straight line, which reaches the floor at `decay_size` and stays there."""
    return polynomial_decay(t, lr, decay_size, min_learning_rate, power=1)


def polynomial_decay(
    t: float, lr: float, decay_size: float, min_learning_rate: float, power: float
) -> float:
    """The distance to the floor shrinks as `(1 - t / decay_size) ** power`."""
    left = math.pow(max(1 - t / decay_size, 0), power)
    return min_learning_rate + (lr - min_learning_rate) * left


def inverse_sqrt(t: float, lr: float, warmup_size: float) -> float:
    """`lr * sqrt(warmup_size / step)`, where `step` includes the warmup."""
    return lr * math.sqrt(warmup_size / (warmup_size + t))


def piecewise_constant(
    t: float,
    lr: float,
    boundaries: Sequence[int],
    learning_rates: Sequence[float],
    factors: Sequence[float],
) -> float:
    """The rate changes once t >= a boundary: to the next rate, or by the next factor.

    >>> [piecewise_constant(t, 1.0, [1, 2], [], [0.5, 0.5]) for t in range(3)]
    [1.0, 0.5, 0.25]
    """
    passed = bisect_right(boundaries, t)
    return learning_rates[passed] if learning_rates else lr * math.prod(factors[:passed])


def relative_step(t: float, lr: float, warmup_init: bool) -> float:
    """Adafactor's own rate, which takes the place of `lr`."""
    step = t + 1
    return min(1e-6 * step if warmup_init else 1e-2, 1 / math.sqrt(step))
