"""Holding a rule's weights within its `clamp`."""

from __future__ import annotations

import math

import torch

from tzopt.model.batches import batches, shards
from tzopt.model.tensors import as_real
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class Clamp(Stage):
    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return any(rule.clamp for rule in run.recipe.rules)

    def apply(self, update: Update) -> None:
        for group in self.run.groups:
            rule, weights = group.planned.rule, group.parameters
            if rule.clamp is None or self.run.clock.freezes(rule):
                continue
            masters = [update.masters[weight] for weight in weights if weight in update.masters]
            for batch in batches(map(as_real, shards(weights + masters)), math.inf):
                if rule.clamp.min is not None:
                    torch._foreach_clamp_min_(batch, rule.clamp.min)
                if rule.clamp.max is not None:
                    torch._foreach_clamp_max_(batch, rule.clamp.max)
