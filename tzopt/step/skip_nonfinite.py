"""`on_nonfinite` and `max_skipped_updates`."""

from __future__ import annotations

from torch import Tensor

from tzopt.catalog.choices import OnNonfinite
from tzopt.diagnostics import listing
from tzopt.model.tensors import local
from tzopt.step.run import Run
from tzopt.step.stage import Skip, Stage, Update


class SkipNonfinite(Stage):
    _has_warned = False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.checks_gradients

    def prepare(self, update: Update) -> None:
        if update.is_finite:
            return
        recipe = self.run.recipe
        update.skip = Skip.NONFINITE
        if update.overflowed:
            return
        if recipe.on_nonfinite is OnNonfinite.RAISE:
            cause = self._cause(update)
            raise FloatingPointError(f"{cause}, and `on_nonfinite` is RAISE. Nothing has changed")
        if not (recipe.is_guard_written or self._has_warned):
            self._has_warned = True
            recipe.warn(
                "nonfinite",
                f"{self._cause(update)}, so that is skipped, as any more like it will be",
                "look for NaN in the data; `metrics()` counts the `skipped_updates`",
            )

    def finish(self, update: Update) -> None:
        count, most = self.run.clock.skipped_in_a_row, self.run.recipe.max_skipped_updates
        if update.skip is Skip.NONFINITE and count > most:
            raise FloatingPointError(
                f"{count} updates in a row were skipped, as their gradients were not finite, and "
                f"`max_skipped_updates` is {most}: look for NaN in the data and the weights, or "
                "resume with a lower rate"
            )

    def _cause(self, update: Update) -> str:
        names = [self.run.names[p] for p, g in update.gradients.items() if not _is_finite(g)]
        whose = listing(names, 4) or "a table, or on another rank,"
        return f"the gradient of {whose} is not finite in update {self.run.clock.updates + 1}"


def _is_finite(gradient: Tensor) -> bool:
    return bool(local(gradient).to_dense().isfinite().all())
