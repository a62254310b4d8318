"""Whether the live weights are fit to replace a checkpoint."""

from __future__ import annotations

import torch
from torch import Tensor

from tzopt.diagnostics import listing
from tzopt.model.batches import blocks
from tzopt.model.tensors import local, unpacked
from tzopt.snapshot import CheckpointError
from tzopt.step.runner import StepRunner


@torch.no_grad()
def check_is_sound(runner: StepRunner, would_replace: bool) -> None:
    """A ruined run may be saved for a look at it, but not over a checkpoint."""
    run = runner.run
    in_kernels = {table.parameter for table in run.inventory.tables if table.is_in_kernel}
    weights = [(name, local(w)) for w, name in run.names.items() if w not in in_kernels]
    for kernel in run.inventory.kernels:
        shards = zip(kernel.tables, kernel.module.split_embedding_weights(), strict=True)
        weights += [(t.facts.parameter, shard) for t, shard in shards if t.parameter in run.names]
    ruined = dict.fromkeys(name for name, weight in weights if not _is_finite(unpacked(weight)))
    problem = f"{listing(ruined, 4)} are not finite" if ruined else None
    if runner.is_half_applied:
        problem = problem or "an exception ended the last update in the middle"
    if problem and would_replace:
        raise CheckpointError(
            f"{problem}, so the checkpoint that is there was kept: resume from it, or save into "
            "another folder"
        )
    if ruined:
        run.recipe.warn("nonfinite", f"in this checkpoint, {problem}", "keep an earlier one")


def _is_finite(weight: Tensor) -> bool:
    # A sum needs no memory, and is finite only if all its terms are.
    if not weight.is_floating_point() or weight.sum().isfinite():
        return True
    return all(block.isfinite().all() for (block,) in blocks([weight]))
