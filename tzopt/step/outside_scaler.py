"""torch's own `GradScaler`, where it leaves unscaling and skipping to us."""

from __future__ import annotations

from tzopt.snapshot import Snapshot
from tzopt.step.accumulate import Accumulate
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Skip, Stage, Update
from tzopt.step.table_update import TableUpdate

_USE_OURS = "add `grad_scaler { }` to the config and call `optimizer.scale(loss).backward()`"


class OutsideScaler(Stage):
    _unscale, _overflowed = 1.0, False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return False  # until a scaler calls `step()`

    def check_step(self, batch: MicroBatch) -> None:
        if not batch.has_outside_scaler:
            return
        window, tables = self.run.stage(Accumulate), self.run.stage(TableUpdate)
        if window and window.is_unsynced():
            raise RuntimeError(
                "without gradient sync, as under `no_sync()`, the ranks' `GradScaler`s would "
                f"disagree after an overflow. Synchronise every micro-batch, or {_USE_OURS}"
            )
        if self.run.layout.has_unlike_ranks:
            raise RuntimeError(
                "with pipeline stages or experts, the ranks' `GradScaler`s would disagree after an "
                f"overflow. Instead, {_USE_OURS}"
            )
        if self.run.recipe.loss_scaling:
            raise RuntimeError("both the config's `grad_scaler` and a `GradScaler` scale: keep one")
        if tables and (problem := tables.outside_scaler_problem()):
            raise RuntimeError(f"a `GradScaler` cannot be used: {problem}. Instead, {_USE_OURS}")

    def collect(self, batch: MicroBatch) -> None:
        self._overflowed |= batch.overflowed
        if not self.run.recipe.accumulates:  # a lone micro-batch is unscaled as it is clipped
            self._unscale, batch.unscale = batch.unscale, 1.0

    def prepare(self, update: Update) -> None:
        update.divisor /= self._unscale
        if self._overflowed:
            update.skip, update.overflowed = Skip.NONFINITE, True

    def clear_window(self) -> None:
        self._unscale, self._overflowed = 1.0, False

    def save(self, snapshot: Snapshot) -> None:
        if self._overflowed:
            snapshot.values["window"]["overflowed"] = True

    def load(self, snapshot: Snapshot) -> None:
        self._overflowed = snapshot.values.get("window", {}).get("overflowed", False)
