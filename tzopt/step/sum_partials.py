"""Under sequence parallelism, a replicated weight's gradient is a partial sum on each rank."""

from __future__ import annotations

from typing import Any

from tzopt.inventory import Successors
from tzopt.model.tensors import is_dtensor
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage


class SumPartials(Stage):
    """It places each gradient as its weight is placed, so later stages can work on local shards."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return any(map(is_dtensor, run.dense))

    def follow_model(self, successors: Successors) -> None:
        self._weights: list[Any] = list(filter(is_dtensor, self.run.dense))

    def collect(self, batch: MicroBatch) -> None:
        for weight in self._weights:
            if weight.grad is not None and weight.grad.placements != weight.placements:
                weight.grad = weight.grad.redistribute(placements=weight.placements)
