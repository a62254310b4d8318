"""Weights that are DTensors, and what FSDP2 keeps beside their shards."""

from __future__ import annotations

from typing import Any

from tzopt.inventory import Successors
from tzopt.model.tensors import is_dtensor
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update
from tzopt.torch_internals import drop_fsdp_gradients


class FollowShards(Stage):
    """It lets the other stages work on local shards alone."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.inventory.fsdp_modules) or any(map(is_dtensor, run.dense))

    def follow_model(self, successors: Successors) -> None:
        self._weights: list[Any] = list(filter(is_dtensor, self.run.dense))

    def collect(self, batch: MicroBatch) -> None:
        """Under sequence parallelism, each rank has a partial sum for a replicated weight."""
        for weight in self._weights:
            if weight.grad is not None and weight.grad.placements != weight.placements:
                weight.grad = weight.grad.redistribute(placements=weight.placements)

    def finish(self, update: Update) -> None:
        if not update.skip:
            self.run.inventory.reshard()

    def abandon(self) -> None:
        drop_fsdp_gradients(self.run.inventory.fsdp_modules)
        self.run.inventory.reshard()
