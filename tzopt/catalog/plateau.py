"""When a plateau cuts the rate: once a reported metric has stopped getting better."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    """What a plateau has seen, by the rule of torch's `ReduceLROnPlateau`.

    >>> fields = dict(mode="MIN", threshold_mode="ABSOLUTE", threshold=0, patience=1, cooldown=0)
    >>> progress = Progress()
    >>> for loss in (3, 2, 2, 2):
    ...     progress.note(loss, fields)
    >>> progress.cuts
    1
    """

    cuts: int = 0
    best: float | None = None
    bad_reports: int = 0
    cooldown: int = 0

    def note(self, metric: float, fields: Mapping[str, Any]) -> None:
        if self._is_better(metric, fields):
            self.best, self.bad_reports = metric, 0
        else:
            self.bad_reports += 1
        if self.cooldown:
            self.cooldown, self.bad_reports = self.cooldown - 1, 0
        if self.bad_reports > fields["patience"]:
            self.cuts, self.cooldown, self.bad_reports = self.cuts + 1, fields["cooldown"], 0

    def _is_better(self, metric: float, fields: Mapping[str, Any]) -> bool:
        sign, threshold = 1 if fields["mode"] == "MAX" else -1, fields["threshold"]
        if self.best is None:
            return sign * metric > -float("inf")  # which NaN is not
        if fields["threshold_mode"] == "RELATIVE":
            return bool(sign * metric > sign * self.best * (1 + sign * threshold))
        return bool(sign * metric > sign * self.best + threshold)
