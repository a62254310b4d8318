"""One pass over the gradients, which serves clipping, the check for NaN, and `metrics()`."""

from __future__ import annotations

import math
from collections import defaultdict

from torch import Tensor

from tzopt.distributed.layout import Groups, mesh_groups
from tzopt.distributed.norms import UNCOUNTED, Norm, Norms, Share, Stages, norm_of_each
from tzopt.inventory import Successors
from tzopt.model.batches import batches
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class MeasureNorm(Stage):
    _norms: Norms | None = None
    _norm: Norm | None = None

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.measures_norm

    def closure_obstacle(self) -> str | None:
        return "`track_grad_norms`" if self.run.recipe.tracks_norms else None

    def follow_model(self, successors: Successors) -> None:
        run, recipe = self.run, self.run.recipe
        clipping = recipe.clipping if recipe.clips_by_norm else None
        self._order = clipping.norm_type if clipping else 2
        self._is_per_tensor = bool(clipping and clipping.per_tensor)
        self._shares: defaultdict[tuple[str, Groups, Groups], list[Tensor]] = defaultdict(list)
        for group in (group for group in run.groups if group.planned.rule.side == "dense"):
            rule = group.planned.rule
            # Each stage of a pipeline has callers' groups of its own.
            is_tracked = recipe.tracks_norms and not (rule.is_callers and run.layout.stages)
            owner = rule.name if is_tracked else "dense"
            for split, parameters in run.layout.by_split(group.parameters).items():
                # Over one split, a sharded tensor has one norm, and each rank's expert its own.
                for parameter in parameters:
                    apart = run.layout.apart_over(parameter) if self._is_per_tensor else ()
                    self._shares[owner, split, apart].append(parameter)
        rules = (rule for rule in recipe.rules if not (rule.frozen or rule.is_callers))
        owners = [rule.name if recipe.tracks_norms else rule.side for rule in rules]
        self._stages = Stages(run.layout.stages, [*dict.fromkeys([UNCOUNTED, *owners])])

    def prepare(self, update: Update) -> None:
        recipe, shares = self.run.recipe, []
        for (owner, split, apart), parameters in self._shares.items():
            tensors = [g for g in map(update.gradients.get, parameters) if g is not None]
            if self._is_per_tensor:  # the total is then the norm of those norms
                tensors = self._measure_each(
                    [p for p in parameters if p in update.gradients], update
                )
                split = apart
            shares.append(Share(owner, split, parameters[0].device, tensors))
        shares += update.tables
        norms = Norms(
            shares, self._stages, self._order, 1 / update.divisor, recipe.checks_gradients
        )
        is_dense_alone = recipe.clips_by_norm and not recipe.clips_tables
        self._norm = update.norm = norms.total(_is_dense) if is_dense_alone else norms.total()
        self._norms = norms if recipe.tracks_norms else None
        update.is_finite = not recipe.checks_gradients or norms.are_finite

    def _measure_each(self, parameters: list[Tensor], update: Update) -> list[Tensor]:
        found = []
        for batch in batches(parameters, math.inf):
            shards = mesh_groups(batch[0], is_replicated=False)
            found.append(norm_of_each([update.gradients[p] for p in batch], shards, self._order))
            update.norms_by_tensor.append((batch, found[-1] * (1 / update.divisor)))
        return found

    def metrics(self) -> dict[str, float | Tensor]:
        by_rule = self._norms.by_owner() if self._norms else {}
        total = {} if self._norm is None else {"grad_norm": self._norm}
        return total | {f"grad_norm/{rule}": norm for rule, norm in by_rule.items()}

    def load(self, snapshot: Snapshot) -> None:
        self._norm = self._norms = None


def _is_dense(owner: str) -> bool:
    return owner.startswith("dense")
