"""Holding a host's own settings against the config's, before training starts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tzopt.config.diagnostics import ConfigError, warn
from tzopt.plan.planner import plan_without_model
from tzopt.runtime.optimizer import Optimizer


class Setting(NamedTuple):
    name: str
    value: Any


def ours_among(optimizers: Iterable[Any]) -> list[Optimizer]:
    """The optimizers from `tzopt.build`, out of accelerate's wrappers."""
    found = []
    for optimizer in optimizers:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if isinstance(optimizer, Optimizer):
            found.append(optimizer)
    if not found:
        raise ConfigError("this callback needs an optimizer from `tzopt.build`, and there is none")
    return found


def check_host(
    optimizer: Optimizer, accumulation: Setting, clipping: Setting, steps: float | None
) -> None:
    """Refuse what would be done twice, and warn of a run that the schedules were not fitted to."""
    config, window = optimizer._stepper.config, optimizer._stepper.window
    if config.HasField("grad_scaler"):
        raise ConfigError(
            "the host calls `backward()` itself, so the config's `grad_scaler` cannot scale the "
            "loss: remove it, and use the host's fp16 setting"
        )
    if window > 1 and accumulation.value > 1:
        raise ConfigError(
            f"both the config's `gradient_accumulation_steps` and the host's `{accumulation.name}` "
            "accumulate: keep one"
        )
    if clipping.value and config.grad_clipping.clipping_type.lower() != "none":
        raise ConfigError(
            f"the host clips at {clipping.value} before the config's `grad_clipping` gets to: "
            f"set `{clipping.name}=0`, or remove `grad_clipping`"
        )
    if clipping.value and (window > 1 or optimizer._stepper.has_frozen):
        how = (
            "each micro-batch on its own" if window > 1 else "by a norm that counts frozen weights"
        )
        warn(f"the host clips {how}: set `{clipping.name}=0`, and use the config's `grad_clipping`")
    if config.dense_optimizer.enable_state_sharding and optimizer._format.share:
        warn(
            "the host saves only rank 0's share of the sharded state, from which nothing can "
            "resume: save with `tzopt.save_checkpoint`, or remove `enable_state_sharding`"
        )
    if steps and config.num_steps and steps != config.num_steps:
        longer = type(config)()
        longer.CopyFrom(config)
        longer.num_steps += window
        if plan_without_model(longer).rules != plan_without_model(config).rules:
            warn(
                f"the schedules are fitted to `num_steps` {config.num_steps}, but the host will "
                f"take {steps}: pass `num_steps={steps}` to `tzopt.build`"
            )
