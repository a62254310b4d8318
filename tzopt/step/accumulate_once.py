"""A loop that accumulates as well as the config would make far too few updates."""

from __future__ import annotations

import sys
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor

from tzopt.diagnostics import Report
from tzopt.model.hooks import Hook
from tzopt.resolve.recipe import Recipe
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage
from tzopt.torch_internals import backward_pass_id, tensors_in

_STEPS_WATCHED = 2


def _counts_steps(recipe: Recipe) -> bool:
    return any(s.units == "steps" and not s.is_flat for s in recipe.schedules)


def refuse_counting_steps(recipe: Recipe, report: Report, setting: str, size: float | None) -> None:
    """For a host whose `setting` accumulates `size` micro-batches."""
    if _counts_steps(recipe):
        message = (
            f"`schedule_unit: STEPS` counts micro-batches, but with its `{setting}` the host calls "
            "`step()` only once for each update"
        )
        help = f"use UPDATES, and divide the schedules' sizes by {size}"
        report.add("conflict", recipe.at("schedule_unit"), message, help)


class AccumulateOnce(Stage):
    """It counts the backward passes of the first steps, and then leaves the model alone."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._steps = 0
        self._passes: set[tuple[int, int]] = set()
        """Each with the place where it was seen."""
        # Both ends of the model, since reentrant checkpointing may reach one weight in many passes.
        weights = [p for p in run.dense[:1] + run.dense[-1:] if p.requires_grad]
        self.hooks = [
            weight.register_hook(Hook(partial(self._note, place)))
            for place, weight in enumerate(weights)
        ]
        # The weights of FSDP2 and of sharded tables get no gradient of their own.
        inventory = run.inventory
        modules = [*inventory.fsdp_modules[:1], *(k.module for k in inventory.kernels[:1])]
        self.hooks += [
            module.register_forward_hook(Hook(partial(self._watch_output, place)))
            for place, module in enumerate(modules, len(weights))
        ]

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        is_meant = "accumulates-twice" in run.recipe.allowed
        is_at_risk = run.recipe.accumulates or _counts_steps(run.recipe)
        # A pipeline's schedule makes many backward passes of one batch.
        return is_at_risk and not (is_meant or run.layout.stages)

    def _watch_output(self, place: int, _: Any, __: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(self._note, place))

    def _note(self, place: int, _: Tensor) -> None:
        self._passes.add((place, backward_pass_id()))

    def zero_grad(self) -> None:
        self._passes = set()

    def check_step(self, batch: MicroBatch) -> None:
        counts, self._passes = Counter(place for place, _ in self._passes), set()
        recipe, passes = self.run.recipe, min(counts.values(), default=0)
        if passes == recipe.accumulation_steps > 1:
            recipe.warn(
                "accumulates-twice",
                f"the loop accumulates {recipe.accumulation_steps} backward passes for each "
                f"`step()`, and the config {recipe.accumulation_steps} of those for each update",
                "accumulate in one place: remove it here, or from the loop, accelerate or "
                "TorchRec's wrapper",
                recipe.at("gradient_accumulation_steps"),
            )
        if passes > 1 and passes == _accelerates_window():  # which has no callback to check it
            report = recipe.new_report()
            refuse_counting_steps(recipe, report, "gradient_accumulation_steps", passes)
            report.conclude()
        self._steps += 1
        if self._steps >= _STEPS_WATCHED:
            self.remove_hooks()


def _accelerates_window() -> int:
    state = sys.modules.get("accelerate.state")
    return state.GradientState().num_steps if state else 1
