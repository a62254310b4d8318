"""`frozen_updates` and `frozen_epochs` of dense rules."""

from __future__ import annotations

from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class Freeze(Stage):
    """It drops the gradients before they are measured, so that they count in no norm."""

    closure_obstacle = "`frozen_updates` or `frozen_epochs`"

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return any(rule.frozen_updates or rule.frozen_epochs for rule in run.recipe.rules)

    def prepare(self, update: Update) -> None:
        for group in self.run.groups:
            if self.run.clock.freezes(group.planned.rule):
                for parameter in group.parameters:
                    if update.gradients.pop(parameter, None) is not None:
                        parameter.grad = None
