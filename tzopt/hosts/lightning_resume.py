"""What Lightning's own resume would lose, of all that bears on the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn


def callbacks_of_kind(trainer: Any, kind: str) -> list[Any]:
    """By name, since Lightning has each class in two packages."""
    return [c for c in trainer.callbacks if kind in (base.__name__ for base in type(c).__mro__)]


def finetuning_state(module: nn.Module) -> dict[str, Any]:
    """What `BaseFinetuning` switches. At a resume it freezes again, and thaws nothing."""
    norms = (pair for pair in module.named_modules() if hasattr(pair[1], "track_running_stats"))
    return {
        "requires_grad": {name: p.requires_grad for name, p in module.named_parameters()},
        "track_running_stats": {name: norm.track_running_stats for name, norm in norms},
    }


def restore_finetuning(trainer: Any, module: nn.Module, saved: Mapping[str, Any]) -> None:
    if not (finetuners := callbacks_of_kind(trainer, "BaseFinetuning")):
        return
    for flag, values in saved.items():
        for name, part in (*module.named_parameters(), *module.named_modules()):
            if name in values:
                setattr(part, flag, values[name])
    if skips_past_batch(trainer) and trainer.is_last_batch:  # and so past the next epoch's start
        for finetuner in finetuners:
            finetuner.on_train_epoch_start(trainer, module)


def skips_past_batch(trainer: Any) -> bool:
    """A run that was saved at a batch's end goes straight on to the next batch."""
    return bool(trainer.fit_loop.epoch_loop.restarted_on_train_batch_end)


def is_validation_due(trainer: Any) -> bool:
    loop = trainer.fit_loop
    return bool(loop._data_fetcher and loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def validate(trainer: Any) -> None:
    """As the training loop does, but with no save, since that loop has not begun."""
    loop, callbacks = trainer.fit_loop.epoch_loop.val_loop, trainer.callbacks
    progress, restarting = loop.batch_progress.state_dict(), loop.restarting
    savers = callbacks_of_kind(trainer, "Checkpoint")
    trainer.callbacks = [callback for callback in callbacks if callback not in savers]
    trainer.validating, loop.restarting = True, False
    try:
        loop.run()
    finally:
        trainer.training, trainer.callbacks, loop.restarting = True, callbacks, restarting
        loop.batch_progress.load_state_dict(progress)


def epoch_metrics(trainer: Any) -> dict[str, float]:
    """`callback_metrics` as they would be if the epoch ended now."""
    results = trainer.fit_loop.epoch_loop._results
    metrics = trainer.callback_metrics | results.metrics(on_step=False)["callback"]
    return {name: float(value) for name, value in metrics.items()}
