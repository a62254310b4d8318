"""DDP averages only the parameters that were trainable when it wrapped the model."""

from __future__ import annotations

from tzopt.distributed.ddp import average_gradients, averaged_by
from tzopt.inventory import Successors
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class LateJoiners(Stage):
    """It averages the gradients of the others. Where DDP has done so too, that changes nothing."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.late_joiners and run.layout.wrappers)

    def follow_model(self, successors: Successors) -> None:
        joiners, dense = set(self.run.late_joiners), set(self.run.dense)
        self._by_ranks = []
        for wrapper in self.run.layout.wrappers:
            late = [parameter for parameter in averaged_by(wrapper) if parameter in joiners]
            self._by_ranks.append((wrapper.process_group, late, [p for p in late if p in dense]))

    def gather(self, update: Update) -> None:
        for ranks, late, dense in self._by_ranks:
            update.unaveraged.append((ranks, set(late)))
            if not update.are_in_place:
                average_gradients(update.gradients, dense, ranks)
                continue
            means = {p: gradient for p in dense if (gradient := p.grad) is not None}
            average_gradients(means, dense, ranks)
            for parameter, mean in means.items():
                parameter.grad = mean.to(parameter.dtype)
