"""`grad_clipping`. It only works out the factors, which the updates then apply."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tzopt.dense.gradients import Correction
from tzopt.distributed.norms import norm_of_each
from tzopt.inventory import Successors
from tzopt.model.batches import batches
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class Clip(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.recipe.clipping
        self._settings = run.recipe.clipping
        self._norm_of_all: Tensor | None = None

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.clipping is not None

    def closure_obstacle(self) -> str:
        return "`grad_clipping`"

    def follow_model(self, successors: Successors) -> None:
        self._by_split = self.run.layout.by_split(self.run.dense)

    def prepare(self, update: Update) -> None:
        factor = 1 / update.divisor
        if not self.run.recipe.clips_by_norm:
            clipped = Correction(factor, self._settings.max_gradient)
        elif self._settings.per_tensor:
            clipped = Correction(factors=self._factor_of_each(update.gradients, factor))
        elif update.norm is None:  # it has nothing to clip
            return
        else:
            both = self._shrinking(update.norm).mul_(factor)
            clipped = Correction(float(both) if both.is_cpu else both)
        update.clipped_dense = clipped
        update.clipped_tables = clipped if self._settings.include_tables else None

    def _shrinking(self, norms: Tensor) -> Tensor:
        return (self._settings.max_gradient / (norms + 1e-6)).clamp_(max=1.0)  # as torch does

    def _factor_of_each(
        self, gradients: dict[Tensor, Tensor], factor: float
    ) -> dict[Tensor, Tensor]:
        factors: dict[Tensor, Tensor] = {}
        every, order = [], self._settings.norm_type
        for split, parameters in self._by_split.items():
            for batch in batches((p for p in parameters if p in gradients), math.inf):
                norms = norm_of_each([gradients[p] for p in batch], split, order) * factor
                factors |= zip(batch, self._shrinking(norms).mul_(factor).unbind(), strict=True)
                every.append(norms)
        if every:
            together = torch.cat([norms.to(every[0].device) for norms in every])
            self._norm_of_all = torch.linalg.vector_norm(together, order)
        return factors

    def metrics(self) -> dict[str, Tensor]:
        return {} if self._norm_of_all is None else {"grad_norm": self._norm_of_all}
