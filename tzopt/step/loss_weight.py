"""`scale(loss, weight=n)`: the update's gradient is Σ nᵢgᵢ / Σ nᵢ, over all losses and ranks."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from tzopt.distributed.layout import largest, mean
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Skip, Stage, Update
from tzopt.step.table_update import TableUpdate


class LossWeight(Stage):
    """A loss is multiplied by its weight over a *unit*, which is the same on all ranks.

    In a window, the unit is a power of two near the usual weight: it keeps gradients in the range
    of fp16, and changes no rounding. Without one, it is the first loss's mean weight, so that a
    lone loss leaves the final gradient for whatever looks at it before `step()`.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unit: float | None = None
        self._has_loss = False
        self._usual: float | None = None
        self._passes: list[float] = []
        self._taken: list[float | None] = [None] * run.clock.micro_batches
        """The weight of each micro-batch so far."""
        self._saved_readers: int | None = None
        """How many ranks shared each micro-batch of a window that was loaded."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        # Or once `scale` gets a weight, which in a pipeline only the last stage would know.
        return bool(run.layout.stages)

    def weigh(self, loss: Tensor, weight: float) -> Tensor:
        if not 0 <= weight < math.inf:
            raise ValueError(f"`weight` is {weight}: give the number of tokens or examples")
        self._has_loss = True
        if self.run.recipe.accumulates:
            self._refuse_tables_that_act_early("accumulation")
            if self._saved_readers:  # a rank's weight now stands for another share of the batch
                weight *= self.run.count_readers() / self._saved_readers
            self._unit = self._unit or _power_of_two(self._mean(weight))
            counted = weight
        else:
            counted = self._mean(weight)
            self._unit = counted if self._tables_act_early else self._unit or counted
        weighted = loss * (weight / self._unit if self._unit else 0.0)
        if weight == 0:  # the mean of nothing is NaN, and so would be 0 times its gradient
            leaves = (p for p in self.run.names if p.requires_grad and p.is_leaf)
            self.hooks += [parameter.register_hook(_without_nan) for parameter in leaves]
        # Counted only in the backward pass: `zero_grad()` may come before that, or discard it.
        share = counted / self._unit if self._unit and not self.run.recipe.accumulates else counted
        weighted.register_hook(partial(self._count, share))
        return weighted

    def _mean(self, value: float) -> float:
        return mean(value, self.run.layout.in_this_stage())

    def _count(self, weight: float, _: Tensor) -> None:
        if self._passes:
            self._refuse_tables_that_act_early("several losses in one step")
        self._passes.append(weight)

    @property
    def _tables_act_early(self) -> bool:
        tables = self.run.stage(TableUpdate)
        return bool(tables and (tables.updates_in_backward or tables.clips_in_backward))

    def _refuse_tables_that_act_early(self, beside: str) -> None:
        if self._tables_act_early:
            raise RuntimeError(
                f"with {beside}, `weight` cannot go with a table that is updated IN_BACKWARD or "
                "has `gradient_clipping`, which act before the total is known: use `update: "
                "AT_STEP`, and clip with `grad_clipping` and `include_tables`"
            )

    def zero_grad(self) -> None:
        self._passes = []

    def collect(self, batch: MicroBatch) -> None:
        if self.run.layout.stages and not self._passes and not self._has_loss:
            self._taken = [None] * len(self._taken)  # a load has given it the last stage's
        self._taken.append(sum(self._passes) if self._passes else None)
        self._passes = []
        self.remove_hooks()
        if len({weight is None for weight in self._taken}) > 1:
            raise RuntimeError("give `scale` a `weight` on every micro-batch, or on none")

    def gather(self, update: Update) -> None:
        """Only the mean weight counts, over the micro-batches and the ranks."""
        weights = [weight for weight in self._taken if weight is not None]
        usual = sum(weights) / len(weights) if weights else -1
        if weights and self.run.recipe.accumulates:
            usual = self._mean(usual)
        # In a pipeline, only the last stage has had any.
        usual, unit = largest([usual, self._unit or 0], self.run.layout.stages)
        self._usual = None if usual < 0 else usual
        if self.run.recipe.accumulates:
            self._unit = unit or None
            self._taken = [self._usual if weights else None] * len(self._taken)

    def prepare(self, update: Update) -> None:
        if self._usual == 0:
            update.skip = Skip.EMPTY
        elif self._usual and self.run.recipe.accumulates and self._unit:
            update.divisor *= self._usual / self._unit  # so far, each micro-batch has counted as 1
            self._unit = _power_of_two(self._usual)
        elif self._usual:
            update.divisor *= self._usual

    def clear_window(self) -> None:
        self._taken, self._passes = [], []
        self._usual = self._saved_readers = None
        self.remove_hooks()
        if not self.run.recipe.accumulates:
            self._unit = None

    def save(self, snapshot: Snapshot) -> None:
        if self.run.recipe.accumulates:
            snapshot.values["weight_unit"] = self._unit
        weights = [self._usual if weight is None else weight for weight in self._taken]
        if any(weight is not None for weight in weights):
            snapshot.values["window"]["weights"] = weights
            snapshot.values["window"]["readers"] = self._saved_readers or self.run.count_readers()

    def load(self, snapshot: Snapshot) -> None:
        if self.run.recipe.accumulates:
            self._unit = snapshot.values.get("weight_unit")
        window = snapshot.values.get("window", {})
        self._taken = window.get("weights", [None] * self.run.clock.micro_batches)
        self._saved_readers = window.get("readers")


def _power_of_two(near: float) -> float | None:
    return 2.0 ** round(math.log2(near)) if near else None


def _without_nan(gradient: Tensor) -> Tensor:
    return torch.nan_to_num(gradient, 0.0, math.inf, -math.inf)
