"""Hugging Face's `Trainer`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import transformers

from tzopt.diagnostics import listing, warn
from tzopt.hosts.agreement import Setting, check_host, ours_among
from tzopt.plan.plan import Plan
from tzopt.runtime.clock import PassiveScheduler
from tzopt.runtime.step import flush_epoch, reach_epoch

# Trainer's arguments, each with the setting of a rule that could have the same value.
_FOR_ITS_OPTIMIZER = {
    "learning_rate": "lr",
    "weight_decay": "weight_decay",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "eps",
}
_FOR_ITS_SCHEDULER = {"lr_scheduler_type": "", "warmup_steps": "warmup_size", "warmup_ratio": ""}


class TrainerCallback(transformers.TrainerCallback):
    """Advances `by_epoch` schedules, and refuses `TrainingArguments` that fight the config."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        (ours,) = ours_among([parts["optimizer"]])
        accumulation = Setting("gradient_accumulation_steps", args.gradient_accumulation_steps)
        clipping = Setting("max_grad_norm", args.max_grad_norm)
        check_host(ours, accumulation, clipping, state.max_steps)
        _check_arguments(args, ours.plan, parts["lr_scheduler"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        (ours,) = ours_among([parts["optimizer"]])
        reach_epoch(ours, int(state.epoch or 0))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Over a data set of unknown length, the host's count is still a fraction here.
        (ours,) = ours_among([parts["optimizer"]])
        round_to = math.floor if control.should_training_stop else math.ceil
        flush_epoch(ours)
        reach_epoch(ours, round_to(state.epoch or 0))


def _check_arguments(args: Any, plan: Plan, scheduler: Any) -> None:
    """Warn of arguments that were set in vain, and of a schedule that nobody asked for."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # out of accelerate's wrapper
    rules = [rule for rule in plan.rules if not rule.frozen]
    # A script may well pass its arguments on, as overrides of the config.
    configured = [
        rule.settings | {"lr": rule.lr, "warmup_size": rule.schedule and rule.schedule.warmup_size}
        for rule in rules
    ]
    is_passive = isinstance(scheduler, PassiveScheduler)
    unread = _FOR_ITS_OPTIMIZER | (_FOR_ITS_SCHEDULER if is_passive else {})
    if unused := [
        name
        for name in _changed(args, unread)
        if all(settings.get(unread[name]) != getattr(args, name) for settings in configured)
    ]:
        warn(f"Trainer does not use {listing(unused)} with this optimizer: set that in the config")
    constant = [rule.name for rule in rules if not rule.schedule]
    if constant and _is_linear_decay(scheduler) and not _changed(args, _FOR_ITS_SCHEDULER):
        warn(
            f"Trainer's default scheduler decays the rate of {listing(constant)} to 0: pass "
            "`optimizers=(optimizer, optimizer.scheduler)`, and put any schedule in the config"
        )


def _changed(args: Any, names: Iterable[str]) -> list[str]:
    defaults = transformers.TrainingArguments.__dataclass_fields__
    return [n for n in names if n in defaults and getattr(args, n) != defaults[n].default]


def _is_linear_decay(scheduler: Any) -> bool:
    """Whether it is what Trainer makes when it is given none."""
    curve = getattr(scheduler, "lr_lambdas", [None])[0]
    name = getattr(getattr(curve, "func", None), "__name__", "")
    return "linear_schedule" in name and not curve.keywords.get("num_warmup_steps")
