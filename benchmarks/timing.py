"""Wall-clock times of rivals, taken in turns so that a busy machine slows them alike."""

from __future__ import annotations

import time
from collections.abc import Callable

Work = Callable[[], object]


def race(*rivals: Work, rounds: int, warmup: int = 2) -> list[list[float]]:
    """Each rival's seconds in each round. The order turns, so that none always goes first."""
    times: list[list[float]] = [[] for _ in rivals]
    for number in range(warmup + rounds):
        for turn in range(len(rivals)):
            index = (number + turn) % len(rivals)
            start = time.perf_counter()
            rivals[index]()
            times[index].append(time.perf_counter() - start)
    return [own[warmup:] for own in times]
