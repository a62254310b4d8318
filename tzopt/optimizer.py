"""The optimizer that `build` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tzopt.checkpoint import format, restore
from tzopt.checkpoint.aliasing import HeldStates
from tzopt.checkpoint.background import BackgroundSave
from tzopt.checkpoint.base import RunnerOptimizer
from tzopt.distributed.layout import mean
from tzopt.inventory import Inventory
from tzopt.model.param_groups import options_of
from tzopt.plan.plan import Plan
from tzopt.planning import given_groups
from tzopt.step.average import Average
from tzopt.step.count_tokens import CountTokens
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.loss_scale import LossScale
from tzopt.step.loss_weight import LossWeight
from tzopt.step.passive_scheduler import PassiveScheduler
from tzopt.step.plateaus import Plateaus
from tzopt.step.runner import StepRunner
from tzopt.step.schedules import Schedules
from tzopt.step.stage import MicroBatch
from tzopt.step.state_view import StateView, take_over_groups
from tzopt.torch_internals import state_dict_hooks

if TYPE_CHECKING:
    from tzopt.checkpoint.importing.foreign import ForeignOptimizer, Names


class Optimizer(RunnerOptimizer):
    """One optimizer for a whole model, with one clock: the count of updates that it has applied.

    Make it with `tzopt.build`. Call `zero_grad()` and `step()` on every micro-batch; it
    accumulates, unscales, clips, updates and sets the next rates.
    """

    def __init__(self, runner: StepRunner) -> None:
        super().__init__([{"params": []}], {})
        self._runner, self._run, self._held_states = runner, runner.run, HeldStates()
        self._background = BackgroundSave()
        self.param_groups = runner.run.param_groups
        first, *others = map(options_of, self.param_groups)
        self.defaults = {k: v for k, v in first.items() if all(k in other for other in others)}
        # torch's flattened state dicts bring back only the keys that a live group has.
        self.param_groups[0]["manifest"] = None
        self._state = StateView(runner)
        self.state = self._state  # type: ignore[assignment]
        """Each trained parameter's live state. A write takes effect as it does in torch."""
        self.scheduler = PassiveScheduler(self, runner.run)
        """For hosts that demand a scheduler. Stepping, saving or loading it changes nothing."""

    @property
    def plan(self) -> Plan:
        """What each parameter gets, and why. It follows changes of the model."""
        return self._run.plan

    @property
    def updates(self) -> int:
        """How many updates have been applied. Micro-batches and skipped steps do not count."""
        return self._run.clock.updates

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._run.clock.epoch

    @property
    def params(self) -> dict[str, Tensor]:
        """The dense parameters that it trains, by name, as in TorchRec's keyed optimizers."""
        return {self._run.names[parameter]: parameter for parameter in self._run.dense}

    def learning_rates(self) -> dict[str, float]:
        """The rate of the next update, by rule name."""
        return Schedules.of(self._run).learning_rates()

    def metrics(self) -> dict[str, float]:
        """About the last update, for a logger. Only this call waits for the device.

        It has `updates`, `skipped_updates`, `lr/RULE`, and `SETTING/RULE` for one that varies;
        `loss_scale` with a `grad_scaler`; `tokens` under `schedule_unit: TOKENS`;
        `grad_norm` where the step measures it; and `grad_norm/RULE` with `track_grad_norms`.
        """
        return self._runner.metrics()

    def scale(self, loss: Tensor, weight: float | Tensor | None = None) -> Tensor:
        """The loss to call `backward()` on. With no `grad_scaler` or `weight`, it is `loss`.

        `weight` is the number of tokens or examples that `loss` is the mean of. The update is then
        that of the mean over all of them, in the whole window and on all ranks.
        """
        if weight is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if weight is not None and loss.requires_grad:
            if not self._run.stage(LossWeight):  # it asks the ranks, which may be new to us
                self._runner.follow_model()
            loss = self._runner.require(LossWeight).weigh(loss, float(weight))
            if tokens := self._run.stage(CountTokens):
                tokens.add_in_backward(loss, float(weight))
        loss_scale = self._run.stage(LossScale)
        return loss_scale.scaled(loss) if loss_scale else loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear this micro-batch's gradients, the tables' too. The window's sums stay."""
        self._runner.zero_grad()
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # the rates are Python floats, so each would compile it anew
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take this micro-batch's gradients, and update if the accumulation window is full."""
        self._take_over_writes()
        if self._runner.takes_closure(closure):
            return self._runner.step(MicroBatch(), closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._runner.step(self._from_outside_scaler())
        return loss

    def _take_over_writes(self) -> None:
        if self.state is not self._state or self._state.lent:
            self._state.take_over(self.state)
        if list(map(id, self.param_groups)) != [id(group.options) for group in self._run.groups]:
            take_over_groups(self.param_groups, self._run)
        vars(self).update(state=self._state, param_groups=self._run.param_groups)

    def _from_outside_scaler(self) -> MicroBatch:
        """A `GradScaler` sets two attributes for the length of its call."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None:
            return MicroBatch()
        if scale is not None:  # with one wait for both
            found_inf, scale = torch.stack([found_inf.reshape(()), scale.reshape(())]).tolist()
        return MicroBatch(True, 1.0 if scale is None else 1 / scale, bool(found_inf))

    def flush(self) -> None:
        """Update now, from the mean of a window that is not full. An empty one changes nothing."""
        self._take_over_writes()
        self._runner.flush()

    def train(self) -> None:
        """Passed on to optimizers that have it, such as the schedule-free ones."""
        self._switch_to("train")

    def eval(self) -> None:
        """As `train`. Call it before evaluating or saving such an optimizer's weights."""
        self._switch_to("eval")

    def _switch_to(self, mode: str) -> None:
        dense, average = self._run.stage(DenseUpdate), self._run.stage(Average)
        if dense and dense.needs_switch_to(mode):  # hosts ask before every batch
            if average and average.is_swapped_in:
                raise RuntimeError(f"call `{mode}()` outside `averaged_weights()`")
            self._runner.follow_model()
            dense.switch_to(mode)
        if dense:
            dense.mode = mode

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks a `GradScaler` to leave unscaling and skipping to us, where it would err.

        Only there, since Lightning will not clip for an optimizer that asks.
        """
        run, recipe = self._run, self._run.recipe
        has_tables = len(run.names) > len(run.dense)
        has_fp16 = recipe.updates_in_fp32 and any(p.dtype is torch.float16 for p in run.dense)
        decides_on_skips = bool(recipe.skips_tables_too or recipe.loss_scaling)
        needs_us = has_tables or has_fp16 or recipe.accumulates or run.layout.has_unlike_ranks
        return needs_us or decides_on_skips

    def end_epoch(self) -> None:
        """Advance the `by_epoch` schedules, after any update that `partial_window: FLUSH` asks."""
        self._take_over_writes()
        self._runner.flush_epoch()
        self._runner.reach_epoch(self.epoch + 1)

    def report(self, metric: float | Tensor) -> None:
        """Give `plateau_learning_rate` an evaluation's result. Call it on every rank.

        The ranks use the mean of what they report, so they all cut the rate together.
        """
        if plateaus := self._run.stage(Plateaus):
            plateaus.report(mean(float(metric), self._run.layout.everyone()))
        else:
            message = "`report` does nothing, since the config has no `plateau_learning_rate`"
            self._run.warn_once("no-effect", message, "add one, or remove the call")

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A context in which the model has the moving averages as its dense weights."""
        if (average := self._run.stage(Average)) is None:
            raise RuntimeError("there are no averages: add `ema { }` to `dense_optimizer`")
        self._runner.follow_model()
        return average.swapped_in()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train these parameters of the model under the block's optimizer, with these options."""
        if hasattr(self, "_runner"):  # torch's constructor calls it too
            self._take_over_writes()
            inventory = Inventory(self._run.inventory.model)
            with self._runner.tentatively():
                self._runner.replan(added=given_groups([param_group], inventory, is_added=True))

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, by parameter name. Like torch's, it holds no copies."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        self._take_over_writes()
        state = format.to_state_dict(self._runner.save(), self._run)
        self._held_states.add(state)
        for hook in state_dict_hooks(self, "state_dict_post"):
            state = hook(self, state) or state
        return state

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
        snapshot = restore.snapshot_of(self, state_dict)
        snapshot.restarts_schedules = restart_schedules
        with self._runner.tentatively():
            grow_rows = reset_mismatched
            restore.check(self, snapshot, reset_mismatched, grow_rows, of_weights={}, elsewhere=())
        restore.restore(self, snapshot)

    def import_state(
        self,
        source: ForeignOptimizer | Sequence[ForeignOptimizer],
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
        from tzopt.checkpoint import api  # torch's checkpoints are slow to import

        api.import_state(self, source, updates, names, reset_mismatched)

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)
