"""Holding `TrainingArguments` against a config."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import transformers

from tzopt.diagnostics import config_error, listing
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule

# Trainer's arguments, each with the setting of a rule that could have the same value.
_FOR_ITS_OPTIMIZER = {
    "learning_rate": "lr",
    "weight_decay": "weight_decay",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "eps",
    "optim": "optim",
    "optim_args": "",
    "optim_target_modules": "",
}
_FOR_ITS_SCHEDULER = {
    "lr_scheduler_type": "schedule",
    "lr_scheduler_kwargs": "",
    "warmup_steps": "warmup_size",
    "warmup_ratio": "warmup_ratio",
}
_THEIR_SCHEDULES = {
    "cosine_annealing": "cosine",
    "cosine_annealing_warm_restarts": "cosine_with_restarts",
    "linear_decay": "linear",
    "polynomial_decay": "polynomial",
}


def take_over_arguments(args: Any, recipe: Recipe) -> None:
    """Hand Trainer the config's accumulation, and warn of what the config overrules."""
    overruled = _overruled(args, recipe)
    if _has_other_accumulation(args, recipe):
        _refuse_if_derived_from_accumulation(args, recipe)
        if args.gradient_accumulation_steps != 1:
            overruled.append("gradient_accumulation_steps")
        args.gradient_accumulation_steps = recipe.accumulation_steps
    warn_of_unused(overruled, recipe)


def check_later_changes(args: Any, first: Any, recipe: Recipe) -> None:
    """A hyperparameter search, or a script, may set arguments after the Trainer is made."""
    if _has_other_accumulation(args, recipe):
        size = recipe.accumulation_steps
        message = f"Trainer's `gradient_accumulation_steps` is no longer the config's {size}"
        raise config_error("conflict", message, "set it in one place")
    names = [n for n in _overruled(args, recipe) if getattr(args, n) != getattr(first, n)]
    warn_of_unused(names, recipe)


def _has_other_accumulation(args: Any, recipe: Recipe) -> bool:
    is_set = recipe.accumulates or recipe.written.values.get("gradient_accumulation_steps") == 1
    return is_set and args.gradient_accumulation_steps != recipe.accumulation_steps


def _refuse_if_derived_from_accumulation(args: Any, recipe: Recipe) -> None:
    """Such as GRPO's generation batch. We cannot work it out again: the user may have set it."""
    name, kinds = "gradient_accumulation_steps", type(args).__mro__
    for kind in kinds[: kinds.index(transformers.TrainingArguments)]:
        code = getattr(vars(kind).get("__post_init__"), "__code__", None)
        if code and name in code.co_names:
            message = f"`{kind.__name__}` has worked out its batches from another `{name}`"
            help = f"give it `{name}={recipe.accumulation_steps}` too"
            raise config_error("conflict", message, help, recipe.at(name))


def _overruled(args: Any, recipe: Recipe) -> list[str]:
    names = unused_arguments(args, recipe.rules, has_our_schedule=True)
    agreeing = (0, recipe.clipping.max_gradient) if recipe.clipping else (0,)
    if recipe.written.has("grad_clipping") and args.max_grad_norm not in agreeing:
        names += _changed(args, ["max_grad_norm"])
    return names


def unused_arguments(args: Any, rules: Iterable[Rule], has_our_schedule: bool) -> list[str]:
    # A script may well pass its arguments on, as overrides of the config.
    configured = [_in_their_terms(rule) for rule in rules if not rule.frozen]
    unread = _FOR_ITS_OPTIMIZER | (_FOR_ITS_SCHEDULER if has_our_schedule else {})
    return [
        name
        for name in _changed(args, unread)
        if not any(getattr(args, name) in settings.get(unread[name], ()) for settings in configured)
    ]


def warn_of_unused(names: list[str], recipe: Recipe) -> None:
    if names:
        message = f"Trainer does not use {listing(names)} with this optimizer"
        recipe.warn("no-effect", message, "set that in the config")


def has_default_schedule(args: Any) -> bool:
    return not _changed(args, _FOR_ITS_SCHEDULER)


def _changed(args: Any, names: Iterable[str]) -> list[str]:
    """By the defaults of their own class, which for TRL's are others."""
    fields = args.__dataclass_fields__
    known = (name for name in names if name in fields)
    return [name for name in known if getattr(args, name) not in (fields[name].default, None, {})]


def _in_their_terms(rule: Rule) -> dict[str, tuple[Any, ...]]:
    """For each setting, the values of an argument that would say the same."""
    same: dict[str, tuple[Any, ...]] = {name: (value,) for name, value in rule.settings.items()}
    same |= {"lr": (rule.lr,), "schedule": ("constant",)}
    same["optim"] = (rule.optimizer, f"{rule.optimizer}_torch", f"{rule.optimizer}_torch_fused")
    if schedule := rule.schedule:
        ratio, kind = schedule.written["warmup_ratio"], schedule.kind
        if kind == "constant" and (ratio or schedule.warmup_size):
            kind = "constant_with_warmup"
        same["schedule"] = (_THEIR_SCHEDULES.get(kind, kind),)
        same |= {"warmup_size": (schedule.warmup_size, ratio), "warmup_ratio": (ratio,)}
    return same
