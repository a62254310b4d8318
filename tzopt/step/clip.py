"""`grad_clipping`. It only works out the factors, which the updates then apply."""

from __future__ import annotations

from torch import Tensor

from tzopt.dense.gradients import Correction
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class Clip(Stage):
    closure_obstacle = "`grad_clipping`"

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.clipping is not None

    def prepare(self, update: Update) -> None:
        settings, factor = self.run.recipe.clipping, 1 / update.divisor
        assert settings
        limit = settings.max_gradient
        if not self.run.recipe.clips_by_norm:
            clipped = Correction(factor, limit)
        elif settings.per_tensor:
            factors: dict[Tensor, Tensor] = {}
            for parameters, norms in update.norms_by_tensor:
                each = _shrinking(norms, limit).mul_(factor).unbind()
                factors |= zip(parameters, each, strict=True)
            clipped = Correction(factors=factors)
        elif update.norm is None:  # it has nothing to clip
            return
        elif isinstance(update.norm, Tensor):
            clipped = Correction(_shrinking(update.norm, limit).mul_(factor))
        else:
            clipped = Correction(min(limit / (update.norm + 1e-6), 1) * factor)
        update.clipped_dense = clipped
        update.clipped_tables = clipped if settings.include_tables else None


def _shrinking(norms: Tensor, limit: float) -> Tensor:
    return (limit / (norms + 1e-6)).clamp_(max=1.0)  # as torch does
