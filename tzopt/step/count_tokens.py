"""`schedule_unit: TOKENS`: the tokens of each update, over its micro-batches and the ranks."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from tzopt.catalog.choices import ScheduleUnit
from tzopt.distributed.layout import largest, mean
from tzopt.snapshot import CheckpointError, Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update


class CountTokens(Stage):
    closure_obstacle = "`schedule_unit: TOKENS`"
    _of_this_step: float | None = None
    _of_this_rank = 0.0
    """Since they were last summed over the ranks."""
    _of_window = 0.0

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.unit is ScheduleUnit.TOKENS

    def add(self, tokens: float) -> None:
        """This rank's, for the coming `step()`. A host calls it, and weighs its losses itself."""
        self._of_this_step = (self._of_this_step or 0) + tokens

    def add_in_backward(self, loss: Tensor, tokens: float) -> None:
        loss.register_hook(lambda _: self.add(tokens))

    def zero_grad(self) -> None:
        self._of_this_step = None

    def check_step(self, batch: MicroBatch) -> None:
        # Only the last stage of a pipeline has a loss.
        if not largest([self._of_this_step is not None], self.run.layout.stages)[0]:
            raise RuntimeError(
                "the config has `schedule_unit: TOKENS`, but this step's tokens are not known: "
                "call `optimizer.scale(loss, weight=tokens).backward()`"
            )

    def collect(self, batch: MicroBatch) -> None:
        self._of_this_rank += self._of_this_step or 0
        self._of_this_step = None

    def gather(self, update: Update) -> None:
        layout = self.run.layout
        total = self.run.count_readers() * mean(self._of_this_rank, layout.in_this_stage())
        self._of_window += largest([total], layout.stages)[0]
        self._of_this_rank = 0.0
        update.tokens = round(self._of_window)

    def clear_window(self) -> None:
        self._of_this_rank = self._of_window = 0.0

    def metrics(self) -> dict[str, float]:
        return {"tokens": self.run.clock.tokens}

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["tokens"] = self.run.clock.tokens
        if self.run.clock.micro_batches:
            snapshot.values["window"]["tokens"] = [self._of_window, self._of_this_rank]

    def find_missing(self, snapshot: Snapshot) -> Iterable[str]:
        values = snapshot.values
        if values["updates"] and "tokens" not in values and not snapshot.restarts_schedules:
            raise CheckpointError(
                "the config has `schedule_unit: TOKENS`, but the saved run did not count them: "
                "load with `restart_schedules=True`, and give the tokens so far as `first_step`"
            )
        return ()

    def load(self, snapshot: Snapshot) -> None:
        window = snapshot.values.get("window", {})
        self._of_window, self._of_this_rank = window.get("tokens", (0.0, 0.0))
