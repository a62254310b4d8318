"""Lightning, under either of its names."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.format import is_ours, with_every_share
from tzopt.diagnostics import config_error
from tzopt.hosts.agreement import Setting, check_host, feed_plateaus, ours_among, unwrapped
from tzopt.model.hooks import override
from tzopt.optimizer import Optimizer
from tzopt.step.average import Average
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

_AVERAGES = "averaged_state_dict"


class LightningCallback(Callback):
    """Does for the optimizers from `tzopt.build` what Lightning does not.

    It ends epochs, logs `metrics()`, evaluates with the averages and saves them, saves sharded
    state whole, and refuses `Trainer` arguments that fight the config. It also resumes a checkpoint
    of a plain optimizer, for which it may need the `names` of `import_state`.
    """

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self._names = names
        self._evaluating = ExitStack()
        self._plain_checkpoint: tuple[list[Any], int] | None = None
        self._has_loaded_to_evaluate = False
        self._logged_step: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        accumulation = Setting("accumulate_grad_batches", trainer.accumulate_grad_batches)
        clipping = Setting("gradient_clip_val", trainer.gradient_clip_val)
        steps = trainer.estimated_stepping_batches
        is_known = math.isfinite(steps) and steps > 0 and module.automatic_optimization
        self._import_plain_state(trainer)
        override(module, "on_save_checkpoint", partial(self._on_any_save, trainer, module))
        self._has_loaded_to_evaluate = False
        for runner in map(runner_of, ours_among(trainer.optimizers)):
            run = runner.run
            check_host(run, accumulation, clipping, steps if is_known else None, saves_shares=True)
            if (
                clipping.value
                and trainer.gradient_clip_algorithm == "value"
                and len(run.names) > len(run.dense)
            ):
                help = "use the config's `grad_clipping`, with `include_tables` if you like"
                raise config_error("unsupported", "Lightning cannot clip a table's values", help)
            runner.reach_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        for optimizer in _ours(trainer):
            optimizer.train()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        for optimizer in _ours(trainer):
            if trainer.is_last_batch:  # not at the epoch's end, which comes after its validation
                runner_of(optimizer).flush_epoch()
        step = trainer.global_step  # which stays the same while Lightning accumulates
        if step not in (0, self._logged_step) and step % max(trainer.log_every_n_steps, 1) == 0:
            self._logged_step = step
            self._log(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        for optimizer in _ours(trainer):
            runner_of(optimizer).reach_epoch(trainer.current_epoch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if trainer.max_steps < 0:  # else the last epoch may have been cut short
            self.on_train_epoch_start(trainer, module)
        for optimizer in _ours(trainer):
            optimizer.eval()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._has_loaded_to_evaluate:  # the optimizers are not of these weights
            return
        with torch.inference_mode(False):
            for optimizer in _ours(trainer):
                optimizer.eval()
                if optimizer.plan.recipe.averaging:
                    self._evaluating.enter_context(optimizer.averaged_weights())

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.on_test_end()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            for optimizer in _ours(trainer):
                feed_plateaus(optimizer, trainer.callback_metrics, "val_{}")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.enable_validation:
            for optimizer in _ours(trainer):
                feed_plateaus(optimizer, trainer.callback_metrics, "train_{}")

    def on_test_end(self, *_: Any) -> None:
        with torch.inference_mode(False):
            self._evaluating.close()

    on_test_start = on_predict_start = on_validation_start
    on_predict_end = on_exception = on_test_end

    def _on_any_save(
        self, trainer: Any, module: Any, original: Callable[..., None], checkpoint: dict[str, Any]
    ) -> None:
        """Lightning shows a checkpoint of the weights alone to the module, and to no callback."""
        if "optimizer_states" not in checkpoint and trainer is module.trainer:
            self.on_save_checkpoint(trainer, module, checkpoint)
        original(checkpoint)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        averaged: dict[str, Any] = {}
        for index, optimizer in enumerate(map(unwrapped, trainer.optimizers)):
            if not isinstance(optimizer, Optimizer):
                continue
            run, states = runner_of(optimizer).run, checkpoint.get("optimizer_states")
            if _has_modes(run) and not self._has_loaded_to_evaluate:
                optimizer.eval()  # the checkpoint has the live weights, but copies of the groups
            if states and (_has_modes(run) or run.clock.micro_batches):
                runner_of(optimizer).share_window()
                states[index] = optimizer.state_dict()
            if states and run.recipe.shards_state:
                states[index] = with_every_share(states[index])
            if (average := run.stage(Average)) and not self._has_loaded_to_evaluate:
                averaged |= average.by_name_in(module)
        if averaged:
            checkpoint[_AVERAGES] = checkpoint["state_dict"] | averaged

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("optimizer_states")
        if trainer.state.fn != "fit":
            self._has_loaded_to_evaluate = True
            if _AVERAGES in checkpoint:
                module.load_state_dict(checkpoint[_AVERAGES], strict=False)
        elif states and not any(map(is_ours, states)):
            # There are no optimizers yet, and Lightning would give these to `load_state_dict`.
            self._plain_checkpoint = states, checkpoint["global_step"]
            checkpoint["optimizer_states"] = []

    def _import_plain_state(self, trainer: Any) -> None:
        if self._plain_checkpoint is None:
            return
        (states, steps), self._plain_checkpoint = self._plain_checkpoint, None
        for optimizer, state in zip(map(unwrapped, trainer.optimizers), states, strict=True):
            if isinstance(optimizer, Optimizer):
                optimizer.import_state(state, steps if len(states) == 1 else None, self._names)
            else:
                optimizer.load_state_dict(state)

    def _log(self, trainer: Any) -> None:
        for index, optimizer in enumerate(optimizers := _ours(trainer)):
            prefix = f"optimizer{index}/" if len(optimizers) > 1 else ""
            metrics = {prefix + name: value for name, value in optimizer.metrics().items()}
            trainer.callback_metrics.update({n: torch.tensor(v) for n, v in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))


def _has_modes(run: Run) -> bool:
    dense = run.stage(DenseUpdate)
    return bool(dense and dense.with_mode("eval"))


def _ours(trainer: Any) -> list[Optimizer]:
    """There are none if it only evaluates."""
    return [found for found in map(unwrapped, trainer.optimizers) if isinstance(found, Optimizer)]
