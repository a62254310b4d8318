"""`grad_clipping`. It only works out the factors, which the updates then apply."""

from __future__ import annotations

from torch import Tensor

from tzopt.dense.gradients import Correction
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class Clip(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.recipe.clipping
        self._settings = run.recipe.clipping

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.clipping is not None

    def closure_obstacle(self) -> str:
        return "`grad_clipping`"

    def prepare(self, update: Update) -> None:
        factor = 1 / update.divisor
        if not self.run.recipe.clips_by_norm:
            clipped = Correction(factor, self._settings.max_gradient)
        elif self._settings.per_tensor:
            factors: dict[Tensor, Tensor] = {}
            for parameters, norms in update.norms_by_tensor:
                factors |= zip(
                    parameters, self._shrinking(norms).mul_(factor).unbind(), strict=True
                )
            clipped = Correction(factors=factors)
        elif update.norm is None:  # it has nothing to clip
            return
        elif isinstance(update.norm, Tensor):
            clipped = Correction(self._shrinking(update.norm).mul_(factor))
        else:
            clipped = Correction(
                min(self._settings.max_gradient / (update.norm + 1e-6), 1) * factor
            )
        update.clipped_dense = clipped
        update.clipped_tables = clipped if self._settings.include_tables else None

    def _shrinking(self, norms: Tensor) -> Tensor:
        return (self._settings.max_gradient / (norms + 1e-6)).clamp_(max=1.0)  # as torch does
