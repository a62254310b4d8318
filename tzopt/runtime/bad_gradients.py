"""Gradients that are not finite: counting the updates that they cost, and telling the user."""

from __future__ import annotations

from torch import Tensor

from tzopt.diagnostics import warn
from tzopt.stateful import Snapshot, Stateful

_SKIPS_THAT_WARN = 100
_LOOK_EVERY = 100


class Skips(Stateful):
    def __init__(self, most_in_a_row: int | None) -> None:
        self._most = most_in_a_row
        self.total = self.in_a_row = 0

    def record(self) -> None:
        self.total += 1
        self.in_a_row += 1
        cause = f"{self.in_a_row} updates in a row were skipped, as their gradients were not finite"
        if self._most is not None and self.in_a_row > self._most:
            raise FloatingPointError(
                f"{cause}, and `max_skipped_updates` is {self._most}: look for NaN in the data and "
                "the weights, or resume with a lower rate"
            )
        if self._most is None and self.in_a_row == _SKIPS_THAT_WARN:
            warn(f"{cause}, so nothing is training: set `max_skipped_updates` to stop such a run")

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["skipped_updates"] = [self.total, self.in_a_row]

    def load(self, snapshot: Snapshot) -> None:
        self.total, self.in_a_row = snapshot.manifest.get("skipped_updates", (0, 0))


class NormWatch:
    """Tells once of a clipping norm that was not finite, and seldom waits for a device."""

    def __init__(self) -> None:
        self._zero_or_nan: Tensor | None = None
        self._unseen, self._has_warned = 0, False

    def note(self, norm: Tensor) -> None:
        if self._has_warned:
            return
        self._zero_or_nan = 0 * (norm if self._zero_or_nan is None else norm + self._zero_or_nan)
        self._unseen += 1
        if norm.is_cpu or self._unseen == _LOOK_EVERY:
            self.look()

    def look(self) -> None:
        seen, self._zero_or_nan, self._unseen = self._zero_or_nan, None, 0
        if seen is not None and seen.isnan():
            self._has_warned = True
            warn(
                "the gradient's norm was not finite, and clipping by it has turned the whole "
                "gradient to NaN or 0: add `on_nonfinite: SKIP` or RAISE, and check the weights"
            )
