"""Lightning, under either of its names."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.format import is_ours, with_every_share
from tzopt.diagnostics import config_error
from tzopt.host_versions import refuse_old_host
from tzopt.hosts import lightning_resume
from tzopt.hosts.agreement import (
    Setting,
    check_host,
    feed_plateaus,
    ours_among,
    require_ours,
    unwrapped,
    weights_for_use,
)
from tzopt.model.hooks import override
from tzopt.model.twins import tie_twins
from tzopt.optimizer import Optimizer
from tzopt.step.average import Average
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.loss_weight import LossWeight
from tzopt.step.schedules import Schedules

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

_AVERAGES = "averaged_state_dict"
_FOR_RESUME = "tzopt_resume"


class LightningCallback(Callback):
    """Does for the optimizers from `tzopt.build` what Lightning does not.

    It ends epochs, logs `metrics()`, evaluates with the averages and saves them, saves sharded
    state whole, and refuses `Trainer` arguments that fight the config. It also resumes a checkpoint
    of a plain optimizer, for which it may need the `names` of `import_state`.
    """

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self._names = names
        self._evaluating, self._sweeping = ExitStack(), ExitStack()
        self._for_resume: dict[str, Any] = {}
        self._is_at_batch_end = False
        self._plain_checkpoint: tuple[list[Any], int] | None = None
        self._has_loaded_to_evaluate = False
        self._logged_step: int | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        refuse_old_host(type(trainer))
        if stage == "fit":
            tie_twins(module)
            override(module, "on_train_start", partial(self._on_any_start, trainer, module))
            override(trainer, "save_checkpoint", partial(_save_trained_weights, trainer))

    def _on_any_start(self, trainer: Any, module: Any, original: Callable[[], None]) -> None:
        """A tuner's trial runs have a list of callbacks of their own."""
        if trainer is module.trainer and self not in trainer.callbacks:
            if lightning_resume.callbacks_of_kind(trainer, "_LRCallback"):
                for optimizer in ours_among(trainer.optimizers):
                    schedules = Schedules.of(runner_of(optimizer).run)
                    self._sweeping.enter_context(schedules.yielding_rates())
            trainer.callbacks.append(self)
        original()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._import_plain_state(trainer)
        override(module, "on_save_checkpoint", partial(self._on_any_save, trainer, module))
        self._has_loaded_to_evaluate = False
        _check_arguments(trainer, module)
        saved, self._for_resume = self._for_resume, {}
        if lightning_resume.skips_past_batch(trainer):
            if saved.get("is_validation_due"):
                lightning_resume.validate(trainer)
            elif "epoch_metrics" in saved:
                _report(trainer, saved["epoch_metrics"], "train_")
        self.on_train_epoch_start(trainer, module)
        if "finetuning" in saved:
            lightning_resume.restore_finetuning(trainer, module, saved["finetuning"])

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._is_at_batch_end = False
        for optimizer in ours_among(trainer.optimizers):
            optimizer.train()

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        """Lightning divides by its window's size, and `scale` by the weights. Once is enough."""
        size = trainer.accumulate_grad_batches
        runs = (runner_of(optimizer).run for optimizer in ours_among(trainer.optimizers))
        if size > 1 and any(run.stage(LossWeight) for run in runs):
            if trainer.gradient_clip_val:
                message = (
                    "Lightning would clip the gradients before `scale`'s `weight` divides them"
                )
                help = "use the config's `grad_clipping` in place of `gradient_clip_val`"
                raise config_error("conflict", message, help)
            loss.register_hook(lambda gradient: gradient * size)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._is_at_batch_end = True
        for optimizer in ours_among(trainer.optimizers):
            if trainer.is_last_batch:  # not at the epoch's end, which comes after its validation
                runner_of(optimizer).flush_epoch()
        step = trainer.global_step  # which stays the same while Lightning accumulates
        if step not in (0, self._logged_step) and step % max(trainer.log_every_n_steps, 1) == 0:
            self._logged_step = step
            self._log(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        for optimizer in ours_among(trainer.optimizers):
            runner_of(optimizer).reach_epoch(trainer.current_epoch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._sweeping.close()
        if trainer.max_steps < 0:  # else the last epoch may have been cut short
            self.on_train_epoch_start(trainer, module)
        for optimizer in ours_among(trainer.optimizers):
            optimizer.eval()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._is_at_batch_end = False
        if self._has_loaded_to_evaluate:  # the optimizers are not of these weights
            return
        with torch.inference_mode(False):
            for optimizer in ours_among(trainer.optimizers):
                self._evaluating.enter_context(weights_for_use(optimizer))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.on_test_end()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            _report(trainer, trainer.callback_metrics, "val_")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._is_at_batch_end = False
        if not trainer.enable_validation:
            _report(trainer, trainer.callback_metrics, "train_")

    def on_test_end(self, *_: Any) -> None:
        with torch.inference_mode(False):
            self._evaluating.close()

    on_test_start = on_predict_start = on_validation_start
    on_predict_end = on_test_end

    def on_exception(self, *_: Any) -> None:
        self._sweeping.close()
        self.on_test_end()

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
            if not self._has_loaded_to_evaluate:
                optimizer.eval()  # the checkpoint has the live weights, but copies of the groups
            dense = run.stage(DenseUpdate)
            if states and (run.clock.micro_batches or (dense and dense.with_mode("eval"))):
                runner_of(optimizer).share_window()
                states[index] = optimizer.state_dict()
            if states and run.recipe.shards_state:
                states[index] = with_every_share(states[index])
            if (average := run.stage(Average)) and not self._has_loaded_to_evaluate:
                averaged |= average.by_name_in(module)
        if averaged:
            checkpoint[_AVERAGES] = checkpoint["state_dict"] | averaged
        if "optimizer_states" in checkpoint:
            checkpoint[_FOR_RESUME] = self._what_a_resume_loses(trainer, module)

    def _what_a_resume_loses(self, trainer: Any, module: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if lightning_resume.callbacks_of_kind(trainer, "BaseFinetuning"):
            found["finetuning"] = lightning_resume.finetuning_state(module)
        optimizers = ours_among(trainer.optimizers)
        if self._is_at_batch_end and any(o.plan.recipe.plateaus for o in optimizers):
            if trainer.enable_validation:
                found["is_validation_due"] = lightning_resume.is_validation_due(trainer)
            elif trainer.is_last_batch:
                found["epoch_metrics"] = lightning_resume.epoch_metrics(trainer)
        return found

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("optimizer_states")
        self._for_resume = checkpoint.get(_FOR_RESUME, {}) if trainer.state.fn == "fit" else {}
        if trainer.state.fn != "fit":
            self._has_loaded_to_evaluate = True
            if _AVERAGES in checkpoint:
                module.load_state_dict(_with_pruning_applied(checkpoint[_AVERAGES]), strict=False)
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
        for index, optimizer in enumerate(optimizers := ours_among(trainer.optimizers)):
            prefix = f"optimizer{index}/" if len(optimizers) > 1 else ""
            metrics = {prefix + name: value for name, value in optimizer.metrics().items()}
            trainer.callback_metrics.update({n: torch.tensor(v) for n, v in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))


def _check_arguments(trainer: Any, module: Any) -> None:
    growing = lightning_resume.callbacks_of_kind(trainer, "GradientAccumulationScheduler")
    sizes = [size for callback in growing for size in callback.scheduling.values()]
    size = max([trainer.accumulate_grad_batches, *sizes])
    accumulation = Setting("accumulate_grad_batches", size)
    clipping = Setting("gradient_clip_val", trainer.gradient_clip_val)
    clips_values = clipping.value and trainer.gradient_clip_algorithm == "value"
    steps = trainer.estimated_stepping_batches
    is_known = 0 < steps < math.inf and module.automatic_optimization
    for optimizer in require_ours(trainer.optimizers):
        run = runner_of(optimizer).run
        check_host(run, accumulation, clipping, steps if is_known else None)
        if clips_values and len(run.names) > len(run.dense):
            help = "use the config's `grad_clipping`, with `include_tables` if you like"
            raise config_error("unsupported", "Lightning cannot clip a table's values", help)


def _save_trained_weights(
    trainer: Any, save: Callable[..., None], *args: Any, **named: Any
) -> None:
    """A module or another callback may save during an evaluation, which has the averages."""
    with torch.inference_mode(False), ExitStack() as stack:
        for optimizer in ours_among(trainer.optimizers):
            if average := runner_of(optimizer).run.stage(Average):
                stack.enter_context(average.swapped_out())
        save(*args, **named)


def _report(trainer: Any, metrics: Mapping[str, Any], prefix: str) -> None:
    for optimizer in ours_among(trainer.optimizers):
        feed_plateaus(optimizer, metrics, prefix)


def _with_pruning_applied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each pruned weight under its plain name too, for a module whose pruning is permanent."""
    names = (key.removesuffix("_orig") for key in state if key.endswith("_orig"))
    pruned = (name for name in names if f"{name}_mask" in state)
    return {**state, **{name: state[f"{name}_orig"] * state[f"{name}_mask"] for name in pruned}}
