"""One pass over the gradients, which serves clipping, the check for NaN, and `metrics()`."""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from tzopt.distributed.layout import Split
from tzopt.distributed.norms import Norms, Share
from tzopt.inventory import Successors
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class MeasureNorm(Stage):
    _norms: Norms | None = None
    _norm: Tensor | None = None

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        recipe, clipping = run.recipe, run.recipe.clipping
        clips_by_total = recipe.clips_by_norm and clipping and not clipping.per_tensor
        return bool(recipe.checks_gradients or recipe.tracks_norms or clips_by_total)

    def closure_obstacle(self) -> str | None:
        return "`track_grad_norms`" if self.run.recipe.tracks_norms else None

    def follow_model(self, successors: Successors) -> None:
        run = self.run
        self._shares: defaultdict[tuple[str, Split], list[Tensor]] = defaultdict(list)
        for group in (group for group in run.groups if group.planned.rule.side == "dense"):
            owner = group.planned.rule.name if run.recipe.tracks_norms else "dense"
            for split, parameters in run.layout.by_split(group.parameters).items():
                self._shares[owner, split] += parameters

    def prepare(self, update: Update) -> None:
        recipe, gradients = self.run.recipe, update.gradients
        shares = [
            Share(*key, parameters[0].device, [gradients[p] for p in parameters if p in gradients])
            for key, parameters in self._shares.items()
        ]
        order = recipe.clipping.norm_type if recipe.clipping and recipe.clips_by_norm else 2
        norms = Norms(shares + update.tables, order, 1 / update.divisor, recipe.checks_gradients)
        is_dense_alone = recipe.clips_by_norm and not recipe.clips_tables
        self._norm = update.norm = norms.total(_is_dense) if is_dense_alone else norms.total()
        self._norms = norms if recipe.tracks_norms else None
        update.is_finite = not recipe.checks_gradients or norms.are_finite()

    def metrics(self) -> dict[str, float | Tensor]:
        by_rule = self._norms.by_owner() if self._norms else {}
        total = {} if self._norm is None else {"grad_norm": self._norm}
        return total | {f"grad_norm/{rule}": norm for rule, norm in by_rule.items()}

    def load(self, snapshot: Snapshot) -> None:
        self._norm = self._norms = None


def _is_dense(owner: str) -> bool:
    return owner.startswith("dense")
