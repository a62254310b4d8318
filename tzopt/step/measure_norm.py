"""One pass over the gradients, which serves `on_nonfinite`, clipping and `metrics()`."""

from __future__ import annotations

import math
from collections import defaultdict

from torch import Tensor

from tzopt.catalog.choices import OnNonfinite
from tzopt.diagnostics import listing
from tzopt.distributed.layout import Groups, mesh_groups
from tzopt.distributed.norms import UNCOUNTED, Norm, Norms, Share, Stages, norm_of_each
from tzopt.inventory import Successors
from tzopt.model.batches import batches
from tzopt.model.tensors import local
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run
from tzopt.step.stage import Skip, Stage, Update


class MeasureNorm(Stage):
    """It skips an update whose norm is not finite."""

    _norms: Norms | None = None
    _norm: Norm | None = None
    _has_warned = False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.measures_norm

    def follow_model(self, successors: Successors) -> None:
        run, recipe = self.run, self.run.recipe
        clipping = recipe.clipping if recipe.clips_by_norm else None
        self._order = clipping.norm_type if clipping else 2
        self._is_per_tensor = bool(clipping and clipping.per_tensor)
        self._checks_gradients = recipe.checks_gradients
        self._is_dense_alone = bool(clipping and not clipping.include_tables)
        self.closure_obstacle = "`track_grad_norms`" if recipe.tracks_norms else None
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
        shares = []
        for (owner, split, apart), parameters in self._shares.items():
            if self._is_per_tensor:  # the total is then the norm of those norms
                split, tensors = apart, self._measure_each(parameters, update)
            else:
                tensors = [g for g in map(update.gradients.get, parameters) if g is not None]
            shares.append(Share(owner, split, parameters[0].device, tensors))
        shares += update.tables
        norms = Norms(shares, self._stages, self._order, 1 / update.divisor, self._checks_gradients)
        self._norm = update.norm = norms.total(_is_dense) if self._is_dense_alone else norms.total()
        self._norms = norms if self.run.recipe.tracks_norms else None
        if self._checks_gradients and not norms.are_finite:
            update.skip = Skip.NONFINITE
            if not update.overflowed:
                self._report_nonfinite(update)

    def _measure_each(self, parameters: list[Tensor], update: Update) -> list[Tensor]:
        found = []
        for batch in batches((p for p in parameters if p in update.gradients), math.inf):
            shards = mesh_groups(batch[0], is_replicated=False)
            found.append(norm_of_each([update.gradients[p] for p in batch], shards, self._order))
            update.norms_by_tensor.append((batch, found[-1] * (1 / update.divisor)))
        return found

    def _report_nonfinite(self, update: Update) -> None:
        recipe = self.run.recipe
        if recipe.on_nonfinite is OnNonfinite.RAISE:
            cause = self._cause(update)
            raise FloatingPointError(f"{cause}, and `on_nonfinite` is RAISE. Nothing has changed")
        if not (recipe.is_guard_written or self._has_warned):
            self._has_warned = True
            recipe.warn(
                "nonfinite",
                f"{self._cause(update)}, so that is skipped, as any more like it will be",
                "look for NaN in the data; `metrics()` counts the `skipped_updates`",
            )

    def _cause(self, update: Update) -> str:
        names = [self.run.names[p] for p, g in update.gradients.items() if not _is_finite(g)]
        whose = listing(names, 4) or "a table, or on another rank,"
        return f"the gradient of {whose} is not finite in update {self.run.clock.updates + 1}"

    def finish(self, update: Update) -> None:
        count, most = self.run.clock.skipped_in_a_row, self.run.recipe.max_skipped_updates
        if self._checks_gradients and update.skip is Skip.NONFINITE and count > most:
            raise FloatingPointError(
                f"{count} updates in a row were skipped, as their gradients were not finite, and "
                f"`max_skipped_updates` is {most}: look for NaN in the data and the weights, or "
                "resume with a lower rate"
            )

    def metrics(self) -> dict[str, float | Tensor]:
        by_rule = self._norms.by_owner() if self._norms else {}
        total = {} if self._norm is None else {"grad_norm": self._norm}
        return total | {f"grad_norm/{rule}": norm for rule, norm in by_rule.items()}

    def load(self, snapshot: Snapshot) -> None:
        self._norm = self._norms = None


def _is_dense(owner: str) -> bool:
    return owner.startswith("dense")


def _is_finite(gradient: Tensor) -> bool:
    return bool(local(gradient).to_dense().isfinite().all())
