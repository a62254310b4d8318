"""A net for what nothing else has noticed: copies of a weight that have drifted apart."""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from tzopt.diagnostics import listing
from tzopt.distributed.layout import Groups, Ranks, differ
from tzopt.model.checksums import checksums
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update


class CheckCopies(Stage):
    """It looks after updates 1, 2, 4, 8 and so on, so its cost vanishes over a run."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.layout.in_this_stage()) and "drift" not in run.recipe.allowed

    def finish(self, update: Update) -> None:
        count = self.run.clock.updates
        if update.skip or count.bit_count() != 1 or self.run.layout.may_run_out:
            return
        parted = []
        for groups, weights in self._copies().items():
            differs = differ(checksums(weights), groups)
            parted += [
                self.run.names[w] for w, found in zip(weights, differs, strict=True) if found
            ]
        if parted:
            self.run.warn_once(
                "drift",
                f"the ranks should have the same {listing(parted)}, but have other values",
                "call the model through its wrapper, and start every rank from the same weights. "
                'Declare what is meant to differ in `split_over`; for local SGD, `allow: "drift"`',
            )

    def _copies(self) -> dict[Groups, list[Tensor]]:
        run, found = self.run, defaultdict(list)
        in_kernels = {t.parameter: t for t in run.inventory.tables if t.is_in_kernel}
        for weight in run.names:
            if (table := in_kernels.get(weight)) is None:  # type: ignore[call-overload]
                found[run.layout.copied_over(weight)].append(weight)
            elif not table.pieces and table.world_size > 1:
                found[(Ranks.of(table.ranks, weight.device),)].append(weight)
        return {groups: weights for groups, weights in found.items() if groups}
