"""Ranks with different settings would drift apart, and unknown ones may hold other layers."""

from __future__ import annotations

import zlib

from tzopt.catalog.choices import ScheduleUnit
from tzopt.diagnostics import config_error, quote
from tzopt.distributed.layout import differ
from tzopt.distributed.ranks import own_rank, rank_count
from tzopt.step.loss_weight import LossWeight
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage

# These decide no update. Ranks may well have runs of different lengths.
_FREE_TO_DIFFER = ("num_steps", "num_epochs", "allow", "dense_optimizer.compile")


class SameSettings(Stage):
    """At the first step, it raises on every rank or on none."""

    _has_checked = False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return rank_count() > 1

    def check_step(self, batch: MicroBatch) -> None:
        if self._has_checked:
            return
        aspects = self._aspects()
        digests = [zlib.crc32(text.encode(errors="replace")) for text in aspects.values()]
        differs = differ(digests, self.run.layout.everyone())
        for name, is_different in zip(aspects, differs, strict=True):
            if is_different:
                mine = f"rank {own_rank()} has {quote(aspects[name], 300)}"
                help = "give every rank the same config, `num_steps` and checkpoint"
                raise config_error("conflict", f"the ranks differ in {name}; {mine}", help)
        self._check_every_rank_is_known()
        self._check_no_rank_is_waited_for()
        self._has_checked = True

    def _check_no_rank_is_waited_for(self) -> None:
        run = self.run
        is_weighted = run.stage(LossWeight) is not None
        if run.layout.may_run_out and (run.recipe.shards_state or is_weighted):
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

    def _aspects(self) -> dict[str, str]:
        recipe, clock = self.run.recipe, self.run.clock
        rules = [r for r in recipe.rules if not (r.is_callers and self.run.layout.stages)]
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
        return {name: repr(value) for name, value in aspects.items()}
