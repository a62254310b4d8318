"""Holding the ranks against each other: first their settings, and then their weights."""

from __future__ import annotations

import zlib
from collections import defaultdict
from itertools import compress

from torch import Tensor

from tzopt.catalog.choices import ScheduleUnit
from tzopt.diagnostics import config_error, listing, quote
from tzopt.distributed.layout import Groups, Ranks, differ
from tzopt.distributed.ranks import let_gloo_finish_at_exit, own_rank, rank_count
from tzopt.model.checksums import checksums
from tzopt.step.loss_weight import LossWeight
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update

# These decide no update. Ranks may well have runs of different lengths.
_FREE_TO_DIFFER = ("num_steps", "num_epochs", "allow", "dense_optimizer.compile")


class CheckRanks(Stage):
    """It raises or warns on every rank or on none."""

    _has_checked = False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return rank_count() > 1

    def check_step(self, batch: MicroBatch) -> None:
        if not self._has_checked:
            for ranks in self.run.layout.everyone():  # any step may be the process's last
                let_gloo_finish_at_exit(ranks.group)
            self._check_same_settings()
            self._check_every_rank_is_known()
            self._check_no_rank_is_waited_for()
            self._has_checked = True

    def _check_same_settings(self) -> None:
        recipe, clock, layout = self.run.recipe, self.run.clock, self.run.layout
        rules = [r for r in recipe.rules if not (r.is_callers and layout.stages)]
        settings = {k: v for k, v in recipe.settings.items() if k not in _FREE_TO_DIFFER}
        last_window = recipe.accumulates and recipe.steps
        aspects = {
            "their rules": [(rule.name, rule.selector) for rule in rules],
            "their optimizers": [(r.optimizer_class, r.lr, r.lr_scale, r.values) for r in rules],
            "what they freeze and clamp": [
                (rule.frozen_updates, rule.frozen_epochs, rule.clamp) for rule in rules
            ],
            "their schedules, or the `num_steps` that those are fitted to": [
                str(schedule) for schedule in recipe.schedules
            ],
            "the settings of the step": (last_window, sorted(settings.items())),
            "the updates and epochs that they are at": (clock.updates, clock.epoch),
        }
        digests = [zlib.crc32(repr(value).encode(errors="replace")) for value in aspects.values()]
        for name in compress(aspects, differ(digests, layout.everyone())):
            mine = f"rank {own_rank()} has {quote(repr(aspects[name]), 300)}"
            help = "give every rank the same config, `num_steps` and checkpoint"
            raise config_error("conflict", f"the ranks differ in {name}; {mine}", help)

    def _check_no_rank_is_waited_for(self) -> None:
        run = self.run
        if run.layout.may_run_out and (run.recipe.shards_state or LossWeight in run.stages):
            raise RuntimeError(
                "under DDP's `join()`, `enable_state_sharding` and a loss's `weight` would wait "
                "for a rank that has run out: give every rank as many batches"
            )

    def _check_every_rank_is_known(self) -> None:
        run, recipe = self.run, self.run.recipe
        needs = {
            "clipping by norm": recipe.clips_by_norm,
            "`layer_decay`": recipe.layer_decay,
            "`skip_spikes`": recipe.spikes,
            "`schedule_unit: TOKENS`": recipe.unit is ScheduleUnit.TOKENS,
        }
        needy = next(filter(needs.get, needs), None)
        if needy and not run.declaration.is_given and (unknown := run.layout.count_unknown_ranks()):
            raise config_error(
                "missing",
                f"{needy} needs the whole model, and no wrapper or mesh says what {unknown} of the "
                f"{rank_count()} ranks hold",
                "give `tzopt.build` the pipeline's ranks as `split_over=group`, or `split_over=()` "
                "if this rank's model is whole",
            )

    def finish(self, update: Update) -> None:
        """It compares copies after updates 1, 2, 4, 8 and so on, so the cost vanishes in a run."""
        run = self.run
        is_due = not update.skip and run.clock.updates.bit_count() == 1
        if not is_due or "drift" in run.recipe.allowed or run.layout.may_run_out:
            return
        parted: list[Tensor] = []
        for groups, weights in self._copies().items():
            parted += compress(weights, differ(checksums(weights), groups))
        if names := [run.names[weight] for weight in parted]:
            run.warn_once(
                "drift",
                f"the ranks should have the same {listing(names)}, but have other values",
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
