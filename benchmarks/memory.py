"""Memory as the kernel counts it, which sees torch, FBGEMM and jax alike."""

from __future__ import annotations

import ctypes
import gc
import re
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.figures import Figure
from benchmarks.timing import Work

if TYPE_CHECKING:
    import torch

RESOLUTION = 500_000
"""Bytes. The kernel counts pages in batches, and Python's own arenas come and go."""


def resident() -> int:
    """This process's bytes, once the allocator has given back those that are free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_figure(work: str, peer: str, ours: Work, theirs: Work) -> Figure:
    """Take it after any timing: it leaves the allocator cold."""
    peaks = zip(*((_peak_extra(ours), _peak_extra(theirs)) for _ in range(7)), strict=True)
    return Figure(f"{work}: peak extra memory", peer, "excess", RESOLUTION, "B", *peaks)


def state_figure(work: str, optimizer: torch.optim.Optimizer, floats: int) -> Figure:
    """`floats` is what the formulas need. Step counts are left out."""
    tensors = (t for entry in optimizer.state.values() for k, t in entry.items() if k != "step")
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    return Figure(f"{work}: state", "the formulas", "excess", 0, "B", [held], [4 * floats])


def _peak_extra(work: Work) -> int:
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    work()
    return max(0, _status("VmHWM") - before)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])
