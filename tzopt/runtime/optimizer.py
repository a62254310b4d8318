"""The optimizer that `build` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tzopt.plan.plan import Plan
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.runtime import state
from tzopt.runtime.guards import Guards
from tzopt.runtime.rates import PassiveScheduler, options_of
from tzopt.runtime.restore import restore
from tzopt.runtime.stepper import Stepper
from tzopt.runtime.survey import Survey


class Optimizer(torch.optim.Optimizer):
    """One optimizer for a whole model, with one clock: the count of updates that it has applied.

    Make it with `tzopt.build`. Call `zero_grad()` and `step()` on every micro-batch; it
    accumulates, unscales, clips, updates and sets the next rates.
    """

    def __init__(self, config: TrainConfig, plan: Plan, survey: Survey) -> None:
        super().__init__([{"params": []}], {})
        self._stepper = stepper = Stepper(config, plan, survey)
        self._guards = Guards(stepper)
        self._format = state.Format(stepper)
        # The very dicts of the optimizers inside, so that a write to one takes effect.
        self.param_groups = stepper.groups
        first, *others = map(options_of, self.param_groups)
        self.defaults = {k: v for k, v in first.items() if all(k in other for other in others)}
        # torch's helpers would take a step on a rank whose state is empty, and on no other.
        self.state.update((p, {}) for group in self.param_groups for p in group["params"])
        self._publish_state()
        needs_epochs = any(rate.rule.needs_epochs for rate in stepper.rates.values())
        self.scheduler = PassiveScheduler(self, stepper.clock, needs_epochs)
        """For hosts that demand a scheduler. Stepping, saving or loading it changes nothing."""

    @property
    def plan(self) -> Plan:
        return self._stepper.plan

    @property
    def updates(self) -> int:
        """How many updates have been applied. Micro-batches and skipped steps do not count."""
        return self._stepper.clock.updates

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._stepper.clock.epoch

    def learning_rates(self) -> dict[str, float]:
        """The rate of the next update, by rule name."""
        return {name: rate.current() for name, rate in self._stepper.rates.items()}

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward()` on. Without a `grad_scaler`, it is the loss itself."""
        if (loss_scale := self._stepper.loss_scale) is None:
            return loss
        loss_scale.was_applied = True
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * loss_scale.scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stepper.zero_grad()
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # the rates are Python floats, so each would compile it anew
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take this micro-batch's gradients, and update if the accumulation window is full."""
        stepper, loss, updates = self._stepper, None, self.updates
        was_lazy = any(engine.unstarted for engine in stepper.engines)
        if stepper.closure_engine:
            if closure is None:
                raise RuntimeError("this optimizer evaluates the loss itself: use `step(closure)`")
            self._guards.before_step(has_outside_scaler=False)
            loss = stepper.update(closure)
        else:
            if closure:
                with torch.enable_grad():
                    loss = closure()
            # An outside `GradScaler` sets these two for the length of the call.
            found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
            self._guards.before_step(has_outside_scaler=found_inf is not None)
            stepper.step(1.0 if scale is None else 1 / float(scale), bool(found_inf))
        if self.updates != updates and (updates == 0 or was_lazy):
            self._publish_state()
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks a `GradScaler` to leave unscaling and skipping to us, where it would err."""
        stepper = self._stepper
        return bool(stepper.tables or stepper.window > 1 or stepper.loss_scale)

    def end_epoch(self) -> None:
        """Advance the `by_epoch` schedules."""
        self._reach_epoch(self.epoch + 1)

    def _reach_epoch(self, epoch: int) -> None:
        self.learning_rates()  # reports a write before it is overwritten
        clock = self._stepper.clock
        clock.epoch, clock.epochs_are_driven = max(clock.epoch, epoch), True
        self._stepper.follow_clock()

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A context in which the model has the moving averages as its dense weights."""
        if self._stepper.ema is None:
            raise RuntimeError("there are no averages: add `ema { }` to `dense_optimizer`")
        return self._stepper.ema.swapped_in()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_stepper"):
            raise RuntimeError(
                "the plan is fixed: add the parameters to the model, build again, and keep the "
                "state with `load_state_dict(old.state_dict(), reset_mismatched=True)`"
            )

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, by parameter name. Like torch's, it holds no copies."""
        return self._format.save()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], reset_mismatched: bool = False
    ) -> None:
        """Resume: the state and the clock are the checkpoint's, and the settings the config's.

        If a parameter is new, gone, or has another shape or optimizer, it raises
        `CheckpointError` and changes nothing, unless `reset_mismatched` starts those afresh.
        """
        restore(self._format, state_dict, reset_mismatched)
        self._publish_state()

    def _publish_state(self) -> None:
        self.state.update(state.live_state(self._stepper))

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)
