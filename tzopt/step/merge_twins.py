"""Giving a weight the gradients of the other parameters on its memory."""

from __future__ import annotations

from typing import Any

from torch.utils.hooks import RemovableHandle

from tzopt.inventory import Successors
from tzopt.model.twins import merge_after_each_pass, merge_gradients
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage


class MergeTwins(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._hooks: list[RemovableHandle] = []

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.inventory.twins)

    def follow_model(self, successors: Successors) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = merge_after_each_pass(self.run.inventory.twins)

    def collect(self, batch: MicroBatch) -> None:
        merge_gradients(self.run.inventory.twins)  # if they are newer than the backward pass

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": []}
