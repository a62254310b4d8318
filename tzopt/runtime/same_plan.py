"""Ranks with different settings would drift apart, and nothing else would notice."""

from __future__ import annotations

import zlib
from dataclasses import replace

import torch.distributed as dist

from tzopt.diagnostics import mistake, quote
from tzopt.runtime.parts import Parts


def check_ranks_agree(parts: Parts) -> None:
    """Raises on every rank, or on none."""
    aspects = _aspects(parts)
    digests = [zlib.crc32(text.encode(errors="replace")) for text in aspects.values()]
    for name, differs in zip(aspects, parts.replicas.differ_in(digests), strict=True):
        if differs:
            mine = f"rank {dist.get_rank()} has {quote(aspects[name], 300)}"
            help = "give every rank the same config, `num_steps` and checkpoint"
            raise mistake("conflict", f"the ranks differ in {name}; {mine}", help)
    for sharding in filter(None, (instance.sharding for instance in parts.instances)):
        for wrapper in parts.replicas.wrappers:
            if dist.get_process_group_ranks(wrapper.process_group) != sharding.members:
                message = "the state is sharded over other ranks than those of the model's DDP"
                span = parts.recipe.at("dense_optimizer", "enable_state_sharding")
                raise mistake("wrong-order", message, "call `tzopt.build` after DDP", span)


def _aspects(parts: Parts) -> dict[str, str]:
    """Only what decides the updates: ranks may well have runs of different lengths."""
    recipe, rules = parts.recipe, parts.recipe.rules
    step = (recipe.window, recipe.flushes and recipe.steps, recipe.clipping, recipe.loss_scaling)
    step_too = (recipe.on_nonfinite, recipe.max_skipped_updates, recipe.tracks_norms)
    averaging = recipe.averaging and replace(recipe.averaging, varying_decay=None)
    state = (averaging, recipe.half_precision, recipe.rounds_tables_at_random)
    return {
        "their rules": repr(
            (
                [(r.name, r.selector) for r in rules],
                recipe.no_decay,
                recipe.no_decay_also,
                recipe.no_decay_like_trainer,
                recipe.layer_decay,
            )
        ),
        "their optimizers": repr([(r.optimizer_class, r.lr, r.lr_scale, r.values) for r in rules]),
        "what they freeze and clamp": repr(
            [(r.frozen_updates, r.frozen_epochs, r.clamp) for r in rules]
        ),
        "their schedules, or the `num_steps` that those are fitted to": repr(
            [str(schedule) for schedule in recipe.schedules]
        ),
        "the settings of the step": repr((*step, *step_too, *state, recipe.shards_state)),
        "the updates and epochs that they are at": repr((parts.clock.updates, parts.clock.epoch)),
    }
