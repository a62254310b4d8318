"""What every part that has state does for a checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

Entry = dict[str, Any]
"""One parameter's state."""

MASTER_KEY = "tzopt_master"
RESERVED_KEYS = ("ema", "keys", "started", MASTER_KEY)
"""In an entry, these are ours rather than its optimizer's."""

USE_DCP = (
    "sharded state is saved and loaded on every rank, with `tzopt.save_checkpoint` and "
    "`tzopt.load_checkpoint` or with torch.distributed.checkpoint"
)
NOTHING_LOADED = "nothing was loaded"
PARTLY_LOADED = "the load broke off, and may have changed some weights and state"


class CheckpointError(ValueError):
    """A save or a load has failed. Nothing has been changed, unless the message says so."""


@dataclass
class Snapshot:
    entries: dict[str, Entry] = field(default_factory=dict)
    """This rank's tensors, by the parameter's name. They are the live ones, not copies."""
    manifest: dict[str, Any] = field(default_factory=dict)
    """Plain values, the same on every rank."""
    fresh: Collection[str] = ()
    """In a load, the names that start afresh instead."""
    buffer_averages: dict[str, Any] = field(default_factory=dict)
    """Apart from the entries, in which torch's helpers take nothing but parameters."""


class Stateful(Protocol):
    """A part that subclasses it need not write a `check` or `reset` that would do nothing."""

    def save(self, snapshot: Snapshot) -> None:
        """Add its state to the snapshot."""

    def check(self, snapshot: Snapshot) -> list[str]:
        """The names of what it needs but is missing or cut short. It changes nothing."""
        return []

    def load(self, snapshot: Snapshot) -> None:
        """Take its state from a snapshot that has passed every part's `check`."""

    def reset(self, names: Collection[str]) -> None:
        """Give these parameters the state that a run starts with."""
        return
