"""The optimizer that `build` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from tzopt.checkpoint import format
from tzopt.checkpoint.foreign import Names, Source
from tzopt.checkpoint.lent import lend
from tzopt.checkpoint.restore import restore
from tzopt.diagnostics import warn
from tzopt.plan.plan import Plan
from tzopt.runtime import step
from tzopt.runtime.clock import PassiveScheduler
from tzopt.runtime.groups import options_of
from tzopt.runtime.guards import Guards
from tzopt.runtime.parts import MadeOfParts, Parts, publish_state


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
        publish_state(self)
        self.scheduler = PassiveScheduler(self, parts.clock, parts.plan.recipe.needs_epochs)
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

    @property
    def params(self) -> dict[str, Tensor]:
        """The dense parameters that it trains, by name, as in TorchRec's keyed optimizers."""
        return dict(self._parts.dense)

    def learning_rates(self) -> dict[str, float]:
        """The rate of the next update, by rule name."""
        return self._parts.learning_rates()

    def metrics(self) -> dict[str, float]:
        """About the last update, for a logger. Only this call waits for the device.

        It has `updates`, `skipped_updates`, `lr/RULE`, and `SETTING/RULE` for one that varies;
        `loss_scale` with a `grad_scaler`;
        `grad_norm` where the step measures it; and `grad_norm/RULE` with `track_grad_norms`.
        """
        parts = self._parts
        parts.norm_watch.look()
        found: dict[str, Any] = {"updates": self.updates, "skipped_updates": parts.skips.total}
        if parts.loss_scale:
            found["loss_scale"] = parts.loss_scale.scale
        found |= (parts.last.settings or parts.settings()) | parts.last.measured()
        return {name: float(value) for name, value in found.items()}

    def scale(self, loss: Tensor, weight: float | Tensor | None = None) -> Tensor:
        """The loss to call `backward()` on. With no `grad_scaler` or `weight`, it is `loss`.

        `weight` is the number of tokens or examples that `loss` is the mean of. The update is then
        that of the mean over all of them, in the whole window and on all ranks.
        """
        parts = self._parts
        if parts.loss_scale or weight is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if weight is not None and loss.requires_grad:
            self._guards.before_weighing()
            loss = parts.loss_weights.weigh(loss, float(weight))
        if parts.loss_scale:
            parts.loss_scale.was_applied = True
            loss = loss * parts.loss_scale.scale
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        parts = self._parts
        for parameter in parts.frozen:
            parameter.grad = None
        for updater in parts.tables.updaters:
            updater.zero_grad()
        if parts.window:
            parts.window.zero_grad()
        parts.loss_weights.zero_grad()
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # the rates are Python floats, so each would compile it anew
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take this micro-batch's gradients, and update if the accumulation window is full."""
        parts, use = self._parts, self._parts.closure_use
        if use == "needed" and closure is None:
            raise RuntimeError("this optimizer evaluates the loss itself: use `step(closure)`")
        if use and closure and not parts.closure_obstacles():
            self._guards.before_step(has_outside_scaler=False)
            with self._publishing_state():
                return step.step_with_closure(parts, closure)
        if use and closure:
            obstacles = " and ".join(parts.closure_obstacles())
            warn(f"the optimizer would call the closure again, but cannot beside {obstacles}")
        with torch.enable_grad():
            loss = closure() if closure else None
        # An outside `GradScaler` sets these two for the length of the call.
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        self._guards.before_step(has_outside_scaler=found_inf is not None)
        if found_inf is not None and scale is not None:  # with one wait for both
            found_inf, scale = torch.stack([found_inf.reshape(()), scale.reshape(())]).tolist()
        with self._publishing_state():
            step.take_micro_batch(parts, 1.0 if scale is None else 1 / scale, bool(found_inf))
        return loss

    def flush(self) -> None:
        """Update now, from the mean of a window that is not full. An empty one changes nothing."""
        if self._parts.clock.micro_batches:
            self._guards.before_flush()
            with self._publishing_state():
                step.flush(self._parts)

    def train(self) -> None:
        """Passed on to optimizers that have it, such as the schedule-free ones."""
        self._switch_to("train")

    def eval(self) -> None:
        """As `train`. Call it before evaluating or saving such an optimizer's weights."""
        self._switch_to("eval")

    @torch.no_grad()
    def _switch_to(self, mode: str) -> None:
        parts = self._parts
        if parts.mode == mode:  # hosts ask before every batch
            return
        for instance in parts.instances:
            if callable(getattr(instance.optimizer, mode, None)):
                if parts.averages and parts.averages.is_swapped_in:
                    raise RuntimeError(f"call `{mode}()` outside `averaged_weights()`")
                parts.follow_model()
                instance.switch_to(mode)
                parts.inventory.reshard()
                torch.clear_autocast_cache()
        parts.mode = mode

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks a `GradScaler` to leave unscaling and skipping to us, where it would err."""
        parts = self._parts
        recipe = parts.recipe
        return bool(
            parts.tables.trained or parts.window or recipe.checks_gradients or recipe.widens
        )

    def end_epoch(self) -> None:
        """Advance the `by_epoch` schedules, after any update that `partial_window: FLUSH` asks."""
        if self._parts.recipe.flushes and self._parts.clock.micro_batches:
            self._guards.before_flush()
            with self._publishing_state():
                step.flush_epoch(self._parts)
        step.reach_epoch(self._parts, self.epoch + 1)

    def report(self, metric: float | Tensor) -> None:
        """Give `plateau_learning_rate` an evaluation's result. Call it on every rank.

        The ranks use the mean of what they report, so they all cut the rate together.
        """
        parts = self._parts
        parts.learning_rates()  # reports a write before it is overwritten
        parts.plateaus.report(parts.replicas.mean(float(metric)))
        parts.follow_clock()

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
        state = lend(self._parts, format.save(self._parts))
        return self._through(self._optimizer_state_dict_post_hooks, state)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        reset_mismatched: bool = False,
        restart_schedules: bool = False,
    ) -> None:
        """Resume: the state and the clock are the checkpoint's, and the settings the config's.

        If a parameter is new, gone, or has another shape or optimizer, it raises
        `CheckpointError` and changes nothing, unless `reset_mismatched` starts those afresh.
        `restart_schedules` keeps all state, but counts updates and epochs from 0 again.
        """
        saved = self._through(self._optimizer_load_state_dict_pre_hooks, copy.copy(state_dict))
        restore(self._parts, saved, reset_mismatched, restart_schedules)
        publish_state(self)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def import_state(
        self,
        source: Source | Sequence[Source],
        updates: int | None = None,
        names: Names = None,
        *,
        reset_mismatched: bool = False,
    ) -> None:
        """Go on from a plain torch or TorchRec optimizer, its state dict, or a list of those.

        A state dict without names of its own is matched by `names`, in the order of its groups,
        or with one group by the model's order. The schedules go on from `updates`, or else from
        the state's own step count. If anything does not fit, it raises `CheckpointError` and
        changes nothing, unless `reset_mismatched` starts those parameters afresh.
        """
        from tzopt.checkpoint import importers  # torch's checkpoints are slow to import

        importers.import_state(self._parts, source, updates, names, reset_mismatched)
        publish_state(self)

    def _through(self, hooks: Mapping[int, Callable[..., Any]], state: Any) -> dict[str, Any]:
        """torch's hooks, each of which may edit the state or return another."""
        for hook in hooks.values():
            if (replaced := hook(self, state)) is not None:
                state = replaced
        return cast(dict[str, Any], state)

    @contextmanager
    def _publishing_state(self) -> Iterator[None]:
        """Around what may start some state, which replaces its placeholder."""
        instances = self._parts.instances
        waiting = [len(instance.moments.placeholders) for instance in instances]
        yield
        if self.updates == 1 or waiting != [len(i.moments.placeholders) for i in instances]:
            publish_state(self)
        for table, count in self._parts.tables.steps():
            self.state[table.parameter]["step"] = count

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)
