"""The optimizer that `build` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor

from tzopt.checkpoint import format
from tzopt.checkpoint.restore import restore
from tzopt.plan.plan import Plan
from tzopt.runtime import step
from tzopt.runtime.clock import PassiveScheduler
from tzopt.runtime.groups import options_of
from tzopt.runtime.guards import Guards
from tzopt.runtime.parts import MadeOfParts, Parts


class Optimizer(MadeOfParts):
    """One optimizer for a whole model, with one clock: the count of updates that it has applied.

    Make it with `tzopt.build`. Call `zero_grad()` and `step()` on every micro-batch; it
    accumulates, unscales, clips, updates and sets the next rates.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__([{"params": []}], {})
        self._parts, self._guards = parts, Guards(parts)
        # The very dicts of the optimizers inside, so that a write to one takes effect.
        self.param_groups = parts.groups
        first, *others = map(options_of, self.param_groups)
        self.defaults = {k: v for k, v in first.items() if all(k in other for other in others)}
        # torch's helpers would take a step on a rank whose state is empty, and on no other.
        self.state.update((p, {}) for group in self.param_groups for p in group["params"])
        self._publish_state()
        needs_epochs = any(group.rule.needs_epochs for group in parts.plan.groups)
        self.scheduler = PassiveScheduler(self, parts.clock, needs_epochs)
        """For hosts that demand a scheduler. Stepping, saving or loading it changes nothing."""

    @property
    def plan(self) -> Plan:
        return self._parts.plan

    @property
    def updates(self) -> int:
        """How many updates have been applied. Micro-batches and skipped steps do not count."""
        return self._parts.clock.updates

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._parts.clock.epoch

    def learning_rates(self) -> dict[str, float]:
        """The rate of the next update, by rule name."""
        return self._parts.learning_rates()

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward()` on. Without a `grad_scaler`, it is the loss itself."""
        if (loss_scale := self._parts.loss_scale) is None:
            return loss
        loss_scale.was_applied = True
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * loss_scale.scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parts.frozen:
            parameter.grad = None
        for updater in self._parts.tables.updaters:
            updater.zero_grad()
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # the rates are Python floats, so each would compile it anew
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take this micro-batch's gradients, and update if the accumulation window is full."""
        parts, loss, updates = self._parts, None, self.updates
        was_lazy = any(instance.unstarted for instance in parts.instances)
        if parts.closure_instance:
            if closure is None:
                raise RuntimeError("this optimizer evaluates the loss itself: use `step(closure)`")
            self._guards.before_step(has_outside_scaler=False)
            loss = step.update(parts, closure)
        else:
            if closure:
                with torch.enable_grad():
                    loss = closure()
            # An outside `GradScaler` sets these two for the length of the call.
            found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
            self._guards.before_step(has_outside_scaler=found_inf is not None)
            step.take_micro_batch(
                parts, 1.0 if scale is None else 1 / float(scale), bool(found_inf)
            )
        if self.updates != updates and (updates == 0 or was_lazy):
            self._publish_state()
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks a `GradScaler` to leave unscaling and skipping to us, where it would err."""
        parts = self._parts
        return bool(parts.tables.trained or parts.recipe.window > 1 or parts.loss_scale)

    def end_epoch(self) -> None:
        """Advance the `by_epoch` schedules."""
        self._parts.reach_epoch(self.epoch + 1)

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A context in which the model has the moving averages as its dense weights."""
        if self._parts.averages is None:
            raise RuntimeError("there are no averages: add `ema { }` to `dense_optimizer`")
        return self._parts.averages.swapped_in()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_parts"):
            raise RuntimeError(
                "the plan is fixed: add the parameters to the model, build again, and keep the "
                "state with `load_state_dict(old.state_dict(), reset_mismatched=True)`"
            )

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, by parameter name. Like torch's, it holds no copies."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        format.warn_of_losses(self._parts)
        return self._through(self._optimizer_state_dict_post_hooks, format.save(self._parts))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], reset_mismatched: bool = False
    ) -> None:
        """Resume: the state and the clock are the checkpoint's, and the settings the config's.

        If a parameter is new, gone, or has another shape or optimizer, it raises
        `CheckpointError` and changes nothing, unless `reset_mismatched` starts those afresh.
        """
        saved = self._through(self._optimizer_load_state_dict_pre_hooks, copy.copy(state_dict))
        restore(self._parts, saved, reset_mismatched)
        self._publish_state()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _through(self, hooks: Mapping[int, Callable[..., Any]], state: Any) -> dict[str, Any]:
        """torch's hooks, each of which may edit the state or return another."""
        for hook in hooks.values():
            if (replaced := hook(self, state)) is not None:
                state = replaced
        return cast(dict[str, Any], state)

    def _publish_state(self) -> None:
        self.state.update(self._parts.live_state())

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)
