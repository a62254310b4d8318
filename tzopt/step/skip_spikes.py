"""`skip_spikes`. Every rank has the same norm, and so decides alike."""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean

from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Skip, Stage, Update


class SkipSpikes(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.recipe.spikes
        self._settings = run.recipe.spikes
        self._norms: deque[float] = deque(maxlen=self._settings.window)
        """Skipped ones too, so that a lasting rise is soon accepted."""
        self._frozen_rules = 0

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.spikes is not None

    def prepare(self, update: Update) -> None:
        if update.norm is None:
            return
        frozen_rules = sum(map(self.run.clock.freezes, self.run.recipe.rules))
        if frozen_rules < self._frozen_rules:
            self._norms.clear()  # more gradients have a larger norm, which is no spike
        norm, self._frozen_rules = float(update.norm), frozen_rules
        if len(self._norms) >= self._settings.window / 2 and norm > self._limit():
            update.skip = Skip.SPIKE
        if math.isfinite(norm):
            self._norms.append(norm)

    def _limit(self) -> float:
        mean = fmean(self._norms)
        spread = math.dist(self._norms, [mean] * len(self._norms)) / math.sqrt(len(self._norms) - 1)
        return mean + self._settings.sigmas * spread

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["recent_norms"] = list(self._norms)
        snapshot.values["frozen_rules"] = self._frozen_rules

    def load(self, snapshot: Snapshot) -> None:
        self._norms = deque(snapshot.values.get("recent_norms", ()), self._settings.window)
        self._frozen_rules = snapshot.values.get("frozen_rules", 0)
