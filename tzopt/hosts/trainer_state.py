"""The optimizer's part of a Trainer's checkpoint: ours, sharded or not, or a plain Trainer's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from tzopt.checkpoint.api import import_checkpoint, load_checkpoint, save_checkpoint
from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.format import is_ours, share_of
from tzopt.optimizer import Optimizer

_SHARDED = "tzopt_optimizer"


def save_if_sharded(trainer: Any, optimizer: Optimizer, folder: str) -> bool:
    """Trainer itself would save only the first rank's share."""
    if trainer.is_fsdp_enabled:
        from accelerate.utils import save_fsdp_model
        from transformers.trainer import get_fsdp_ckpt_kwargs

        accelerator, options = trainer.accelerator, get_fsdp_ckpt_kwargs()
        plugin = accelerator.state.fsdp_plugin
        save_fsdp_model(plugin, accelerator, trainer.model, folder, **options)
    elif not share_of(runner_of(optimizer).run):
        return False
    save_checkpoint(Path(folder, _SHARDED), nn.Module(), optimizer)
    return True


def load(trainer: Any, optimizer: Optimizer, checkpoint: str) -> bool:
    """Returns whether there was any state. Trainer has loaded the weights."""
    folder = Path(checkpoint)
    files = [file for name in ("optimizer.pt", "optimizer.bin") if (file := folder / name).exists()]
    if (folder / _SHARDED).exists():
        load_checkpoint(folder / _SHARDED, nn.Module(), optimizer)
    elif (folder / "optimizer_0").exists():  # a plain Trainer's, under FSDP
        import_checkpoint(folder / "optimizer_0", nn.Module(), optimizer, _updates(folder))
    elif not files:
        return False
    elif is_ours(state := torch.load(files[0], map_location="cpu", weights_only=True)):
        optimizer.load_state_dict(state)
    else:
        names = _plain_order(trainer) if len(state["param_groups"]) > 1 else None
        optimizer.import_state(state, _updates(folder), names)
    return True


def _updates(folder: Path) -> int | None:
    """Its scheduler's count, which like ours leaves out the steps that overflowed."""
    file = folder / "scheduler.pt"
    return torch.load(file, weights_only=True).get("last_epoch") if file.exists() else None


def _plain_order(trainer: Any) -> list[str]:
    """Trainer's optimizer has the parameters that decay, and then the others."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    names = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    return sorted(names, key=lambda name: name not in decaying)
