"""Hugging Face's `Trainer`."""

from __future__ import annotations

import math
from typing import Any

import transformers

from tzopt.hosts.agreement import Setting, check_host, ours_among


class TrainerCallback(transformers.TrainerCallback):
    """Advances `by_epoch` schedules, and refuses `TrainingArguments` that fight the config."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        (optimizer,) = ours_among([parts["optimizer"]])
        accumulation = Setting("gradient_accumulation_steps", args.gradient_accumulation_steps)
        clipping = Setting("max_grad_norm", args.max_grad_norm)
        check_host(optimizer, accumulation, clipping, state.max_steps)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        (optimizer,) = ours_among([parts["optimizer"]])
        optimizer._reach_epoch(int(state.epoch or 0))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Over a data set of unknown length, the host's count is still a fraction here.
        (optimizer,) = ours_among([parts["optimizer"]])
        round_to = math.floor if control.should_training_stop else math.ceil
        optimizer._reach_epoch(round_to(state.epoch or 0))
