"""A Hugging Face `Trainer` that builds its optimizer from a config, as late as it can."""

from __future__ import annotations

import copy
import os
import sys
from contextlib import nullcontext
from typing import Any

import accelerate
import torch
import transformers

from tzopt.checkpoint.base import runner_of
from tzopt.compiler import build_for_host, recipe_of
from tzopt.diagnostics import config_error
from tzopt.host_versions import refuse_old_host
from tzopt.hosts import trainer_state
from tzopt.hosts.agreement import refuse_scaling, unwrapped, weights_for_use
from tzopt.hosts.trainer_arguments import check_later_changes, take_over_arguments
from tzopt.hosts.trainer_callback import EpochCallback, TrainerCallback
from tzopt.model.twins import tie_twins
from tzopt.optimizer import Optimizer
from tzopt.resolve.recipe import Recipe
from tzopt.step.accumulate_once import refuse_counting_steps
from tzopt.step.average import Average
from tzopt.step.count_tokens import CountTokens

_AVERAGES = "ema"
_AnyTrainer: Any = object  # tells mypy that the mixin has the members of a Trainer


class _StandIn(torch.optim.SGD):
    """What accelerate holds until the model is in its final form."""


class TrainerMixin(_AnyTrainer):
    """Put it before any `Trainer` class, which then takes `optimizer_config`: a config or a path.

    The config decides all that the optimizer does. Trainer decides the length of the run.
    """

    def __init__(self, *given: Any, optimizer_config: Any, **named: Any) -> None:
        refuse_old_host(type(self), accelerate.Accelerator)
        self._config, self._recipe = recipe_of(optimizer_config)
        _check_recipe(self._recipe)
        self.tzopt_optimizer: Optimizer | None = None
        """What `tzopt.build` made, once training has begun."""
        self._is_resuming = False

        def taken_over(value: Any) -> Any:
            if isinstance(value, torch.nn.Module):
                tie_twins(value)
            if isinstance(value, transformers.TrainingArguments):
                take_over_arguments(value := copy.copy(value), self._recipe)
            return value

        # Before the base sees them, since some work out their batches from the accumulation.
        given = tuple(map(taken_over, given))
        named = {name: taken_over(value) for name, value in named.items()}
        super().__init__(*given, **named)
        passed = (*given, *named.values())
        if not any(isinstance(value, transformers.TrainingArguments) for value in passed):
            take_over_arguments(self.args, self._recipe)
        self._first_arguments = copy.copy(self.args)
        if self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs:
            message = "Trainer has both `optimizer_config` and an optimizer or scheduler of yours"
            raise config_error("conflict", message, "keep one")
        if self.is_deepspeed_enabled:
            message = "DeepSpeed runs its own optimizer"
            raise config_error("unsupported", message, "use FSDP2 or DDP")
        self.remove_callback(TrainerCallback)
        self.add_callback(EpochCallback)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._is_resuming = bool(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, model: Any = None) -> Any:
        """A stand-in, since accelerate wants an optimizer before it shards the model."""
        self.optimizer: Any = _StandIn((model or self.model).parameters(), lr=0)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Trainer calls this once the model is in its final form, and the length is known."""
        if not isinstance(unwrapped(self.optimizer), _StandIn | Optimizer | None):
            message = f"`{type(self).__name__}` makes an optimizer beside that of the config"
            raise config_error("conflict", message, "remove its `create_optimizer`")
        check_later_changes(self.args, self._first_arguments, self._recipe)
        epochs = self.state.num_train_epochs
        epochs = epochs if 0 < epochs < sys.maxsize else 0
        max_norm, window = self.args.max_grad_norm, self.args.gradient_accumulation_steps
        ours = build_for_host(self._config, self.model, num_training_steps, epochs, max_norm)
        if window > 1:
            report = self._recipe.new_report()
            refuse_counting_steps(ours.plan.recipe, report, "gradient_accumulation_steps", window)
            report.conclude()
        earlier = None if self._is_resuming else self.tzopt_optimizer
        self.tzopt_optimizer = ours
        if earlier and earlier.updates and runner_of(earlier).run.inventory.model is self.model:
            # As Trainer does on a second `train()`, or with a smaller batch.
            ours.load_state_dict(
                earlier.state_dict(), reset_mismatched=True, restart_schedules=True
            )
        if hasattr(self.optimizer, "scaler"):
            # In place: accelerate keeps a list of these wrappers, whose gradients it unscales.
            self.optimizer.__init__(ours, device_placement=False, scaler=self.optimizer.scaler)
        else:
            self.optimizer = ours
        self.lr_scheduler: Any = ours.scheduler
        return self.lr_scheduler

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """They are this rank's for one update."""
        batches, items = super().get_batch_samples(*args, **kwargs)
        ours = self.tzopt_optimizer
        if tokens := ours and runner_of(ours).run.stage(CountTokens):
            tokens.zero_grad()  # after an fp16 overflow, no `step()` has taken the last ones
            # The ranks of context parallelism each take a part of one batch.
            tokens.add(sum(map(self._count_tokens, batches)) / self.get_cp_size())
        return batches, items

    def _count_tokens(self, batch: Any) -> int:
        """The labels that the loss is the mean of, as in Trainer's `num_items_in_batch`."""
        labels = batch.get("shift_labels", batch.get("labels")) if hasattr(batch, "get") else None
        if not isinstance(labels, torch.Tensor):
            message = "`schedule_unit: TOKENS` counts `labels`, and Trainer's batches have none"
            span = self._recipe.at("schedule_unit")
            raise config_error("unsupported", message, "remove it", span)
        if "shift_labels" not in batch and getattr(self, "_loss_shifts_labels", False):
            labels = labels[..., 1:]
        return int(labels.ne(-100).sum())

    def _clip_grad_norm(self, model: Any) -> None:
        """Our optimizer clips, by a norm that leaves out what its rules freeze."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        assert self.tzopt_optimizer
        if self.tzopt_optimizer.plan.recipe.measures_norm:  # so a second pass would be in vain
            return grad_norm
        return super()._get_grad_norm(model, grad_norm)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.tzopt_optimizer and "loss" in logs:
            metrics, first = self.tzopt_optimizer.metrics(), self.tzopt_optimizer.plan.groups[0]
            logs |= metrics | {"learning_rate": metrics[f"lr/{first.rule.name}"]}
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with weights_for_use(self.tzopt_optimizer) if self.tzopt_optimizer else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With `ema`, a second model that has the averages goes into the folder `ema` inside."""
        folder = self.args.output_dir if output_dir is None else output_dir
        if self.tzopt_optimizer:
            self.tzopt_optimizer.eval()
            if _internal_call and output_dir and self.args.should_save:  # for a checkpoint
                trainer_state.save_progress(self.tzopt_optimizer, output_dir)
            if self._recipe.averaging:
                with self.tzopt_optimizer.averaged_weights():
                    super().save_model(os.path.join(folder, _AVERAGES), _internal_call=True)
        super().save_model(output_dir, _internal_call=_internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.tzopt_optimizer
        trainer_state.save(self, self.tzopt_optimizer, output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        had_adapter = _AVERAGES in getattr(model, "peft_config", ())
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        # Trainer takes each folder that has an adapter's weights for one more adapter.
        if _AVERAGES in getattr(model, "peft_config", ()) and not had_adapter:
            model.delete_adapter(_AVERAGES)
            # Beside such a folder, the Trainer of 5.3 leaves out the adapter that has none.
            if os.path.exists(os.path.join(resume_from_checkpoint, "adapter_config.json")):
                is_active = "default" in model.active_adapters
                model.load_adapter(resume_from_checkpoint, "default", is_trainable=is_active)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert self.tzopt_optimizer
        if checkpoint and not trainer_state.load(self, self.tzopt_optimizer, checkpoint):
            trainer_state.load_progress(self.tzopt_optimizer, checkpoint, self.state.global_step)

    def _load_best_model(self) -> None:
        ours, best = self.tzopt_optimizer, self.state.best_model_checkpoint
        if ours:
            ours.eval()  # as when the best was saved: a later switch would move those weights
        # It was the averages that were best, and the checkpoint may have no optimizer.
        average = runner_of(ours).run.stage(Average) if ours else None
        if ours and average and not trainer_state.load(self, ours, best):
            try:
                self.state.best_model_checkpoint = os.path.join(best, _AVERAGES)
                super()._load_best_model()
            finally:
                self.state.best_model_checkpoint = best
            average.take_from_model()
        super()._load_best_model()


def _check_recipe(recipe: Recipe) -> None:
    report = recipe.new_report()
    refuse_scaling(recipe, report)
    if recipe.accumulates and recipe.written.values.get("partial_window") == "CARRY":
        message = "Trainer updates from each epoch's last window, as FLUSH does"
        report.add("no-effect", recipe.at("partial_window"), message, "remove it")
    report.conclude()


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with one more argument: `optimizer_config`."""
