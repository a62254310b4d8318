"""What Hugging Face's `Trainer` does not do for an optimizer by itself."""

from __future__ import annotations

import math
from typing import Any

import transformers

from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.format import share_of
from tzopt.diagnostics import listing
from tzopt.host_versions import refuse_old_accelerate, refuse_old_host
from tzopt.hosts.agreement import Setting, check_host, feed_plateaus, require_ours
from tzopt.hosts.trainer_arguments import has_default_schedule, unused_arguments, warn_of_unused
from tzopt.hosts.trainer_state import load_progress
from tzopt.optimizer import Optimizer
from tzopt.step.passive_scheduler import PassiveScheduler


class EpochCallback(transformers.TrainerCallback):
    """It ends epochs, and feeds a plateau from the evaluations during training."""

    _is_training = _has_trained_in_epoch = False

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = self._has_trained_in_epoch = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._is_training:
            feed_plateaus(_ours(parts), parts["metrics"], "eval_")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # By the host's count, since a checkpoint may be from just before its epoch ended.
        runner_of(_ours(parts)).reach_epoch(int(state.epoch or 0))
        self._has_trained_in_epoch = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._has_trained_in_epoch:  # else a resume has skipped all of it
            # Over a data set of unknown length, the host's count is still a fraction here.
            round_to = math.floor if control.should_training_stop else math.ceil
            runner = runner_of(_ours(parts))
            runner.flush_epoch()
            runner.reach_epoch(round_to(state.epoch or 0))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        _ours(parts).eval()
        self._is_training = False


class TrainerCallback(EpochCallback):
    """For an optimizer that was built beforehand; `tzopt.Trainer` has no need of it.

    It advances `by_epoch` schedules, and refuses `TrainingArguments` that fight the config.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        refuse_old_host(type(args))
        refuse_old_accelerate()
        ours = _ours(parts)
        run, rules, recipe = runner_of(ours).run, ours.plan.rules, ours.plan.recipe
        accumulation = Setting("gradient_accumulation_steps", args.gradient_accumulation_steps)
        check_host(run, accumulation, Setting("max_grad_norm", args.max_grad_norm), state.max_steps)
        if recipe.shards_state and share_of(run):
            recipe.warn(
                "changes-result",
                "Trainer saves only rank 0's share of the state, from which nothing resumes",
                "use `tzopt.Trainer` or `tzopt.save_checkpoint`, or remove `enable_state_sharding`",
                recipe.at("dense_optimizer", "enable_state_sharding"),
            )
        if state.global_step and not run.clock.steps:
            load_progress(ours, None, state.global_step)

        scheduler = parts["lr_scheduler"]
        scheduler = getattr(scheduler, "scheduler", scheduler)  # out of accelerate's wrapper
        is_passive = isinstance(scheduler, PassiveScheduler)
        warn_of_unused(unused_arguments(args, rules, has_our_schedule=is_passive), recipe)
        constant = [rule.name for rule in rules if not (rule.frozen or rule.schedule)]
        if constant and _is_linear_decay(scheduler) and has_default_schedule(args):
            message = f"Trainer's default scheduler decays the rate of {listing(constant)} to 0"
            help = "pass `optimizers=(optimizer, optimizer.scheduler)`, and schedule in the config"
            recipe.warn("changes-result", message, help)


def _ours(parts: dict[str, Any]) -> Optimizer:
    return require_ours([parts["optimizer"]])[0]


def _is_linear_decay(scheduler: Any) -> bool:
    """Whether it is what Trainer makes when it is given none."""
    curve = getattr(scheduler, "lr_lambdas", [None])[0]
    name = getattr(getattr(curve, "func", None), "__name__", "")
    return "linear_schedule" in name and not curve.keywords.get("num_warmup_steps")
