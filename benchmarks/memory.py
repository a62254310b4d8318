"""The memory of a step, counted in live tensors; and that of the process, for slow leaks."""

from __future__ import annotations

import ctypes
import gc
import re
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.figures import Figure
from benchmarks.timing import Work

if TYPE_CHECKING:
    import torch

RESOLUTION = 500_000
"""Of `resident`, in bytes. The kernel counts pages in batches, and Python's arenas come and go."""


def resident() -> int:
    """This process's bytes, once the allocator has given back those that are free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    found = re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def peak_figure(work: str, peer: str, ours: Work, theirs: Work | int) -> Figure:
    """A peer that does not run on torch gives its own count of bytes."""
    peaks = [_peak_extra(ours)], [theirs if isinstance(theirs, int) else _peak_extra(theirs)]
    return Figure(f"{work}: peak extra memory", peer, "excess", 0, "B", *peaks)


def state_figure(work: str, optimizer: torch.optim.Optimizer, floats: int) -> Figure:
    """`floats` is what the formulas need. Step counts are left out."""
    tensors = (t for entry in optimizer.state.values() for k, t in entry.items() if k != "step")
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    return Figure(f"{work}: state", "the formulas", "excess", 0, "B", [held], [4 * floats])


def _peak_extra(work: Work) -> int:
    """The most bytes that were in tensors made by `work` and not yet freed."""
    from torch.autograd.profiler import profile

    with profile(profile_memory=True) as profiled:
        work()
    events = [event for event in profiled.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
