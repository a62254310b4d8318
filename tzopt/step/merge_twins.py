"""Giving a weight the gradients of the other parameters on its memory."""

from __future__ import annotations

from tzopt.inventory import Successors
from tzopt.model.twins import merge_after_each_pass, merge_gradients
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage


class MergeTwins(Stage):
    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.inventory.twins)

    def follow_model(self, successors: Successors) -> None:
        self.remove_hooks()
        self.hooks = merge_after_each_pass(self.run.inventory.twins)

    def collect(self, batch: MicroBatch) -> None:
        merge_gradients(self.run.inventory.twins)  # if they are newer than the backward pass
