"""The stages of a step, in their order, and what calls them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tzopt.catalog.choices import ScheduleUnit
from tzopt.diagnostics import Report, config_error
from tzopt.inventory import Successors
from tzopt.model.param_groups import options_of
from tzopt.planning import GivenGroup
from tzopt.snapshot import SavedGroup, Snapshot
from tzopt.step.accumulate import Accumulate
from tzopt.step.accumulate_once import AccumulateOnce
from tzopt.step.average import Average
from tzopt.step.check_ranks import CheckRanks
from tzopt.step.clamp import Clamp
from tzopt.step.clip import Clip
from tzopt.step.count_tokens import CountTokens
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.follow_shards import FollowShards
from tzopt.step.freeze import Freeze
from tzopt.step.keep_statistics import KeepStatistics
from tzopt.step.late_joiners import LateJoiners
from tzopt.step.loss_scale import LossScale
from tzopt.step.loss_weight import LossWeight
from tzopt.step.measure_norm import MeasureNorm
from tzopt.step.merge_twins import MergeTwins
from tzopt.step.outside_scaler import OutsideScaler
from tzopt.step.plateaus import Plateaus
from tzopt.step.run import Run
from tzopt.step.run_length import RunLength
from tzopt.step.schedules import Schedules
from tzopt.step.skip_spikes import SkipSpikes
from tzopt.step.stage import MicroBatch, Skip, Stage, Update
from tzopt.step.table_update import TableUpdate

ORDER: tuple[type[Stage], ...] = (
    CheckRanks,
    RunLength,
    AccumulateOnce,
    OutsideScaler,
    FollowShards,
    MergeTwins,
    Accumulate,
    LateJoiners,
    LossWeight,
    CountTokens,
    LossScale,
    Freeze,
    MeasureNorm,
    SkipSpikes,
    KeepStatistics,
    Clip,
    DenseUpdate,
    TableUpdate,
    Clamp,
    Average,
    Schedules,
    Plateaus,
)

S = TypeVar("S", bound=Stage)


class _Skipped(Exception):
    """Leads out of an optimizer that is evaluating its closure."""


class StepRunner:
    """All that changes in training lives here, since some hosts copy an optimizer's attributes."""

    def __init__(self, run: Run, report: Report) -> None:
        self.run = run
        self._overriding: dict[str, list[Callable[..., Any]]] = {}
        self._looks_for_ddp = True
        self.is_half_applied = False
        """Whether an exception has ended the last update in the middle."""
        self._follow_plan({}, report)

    def _each(self, method: str) -> list[Callable[..., Any]]:
        """That method of each stage that has one of its own."""
        if method not in self._overriding:
            kinds = (kind for kind in ORDER if getattr(kind, method) is not getattr(Stage, method))
            stages = (self.run.stages[kind] for kind in kinds if kind in self.run.stages)
            self._overriding[method] = [getattr(stage, method) for stage in stages]
        return self._overriding[method]

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return [function(*arguments) for function in self._each(method)]

    def require(self, kind: type[S]) -> S:
        """It is made now, if only the loop shows the need for it."""
        if kind not in self.run.stages:
            self.run.stages[kind] = kind(self.run)
            self.run.stages[kind].follow_model({})
            self._overriding = {}
        stage: S = self.run.stages[kind]
        return stage

    # Following the model.

    def follow_model(self) -> None:
        if self.run.inventory.is_outdated():
            self.replan()
            self.run.ddp.start_looking()
            self._looks_for_ddp = True

    def replan(self, added: Sequence[GivenGroup] = (), thawed: Collection[str] = ()) -> None:
        report, given_before = self.run.recipe.new_report(), self.run.plan.diagnostics
        self._follow_plan(self.run.replan(report, added, thawed), report)
        report.conclude(given_before)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """After an exception, what was added or thawed inside is taken back."""
        run, dense = self.run, self.run.stage(DenseUpdate)
        plan, inventory, given, count = run.plan, run.inventory, run.given, len(run.groups)
        facts = {table: table.facts for table in inventory.tables}
        states = dense.states() if dense else {}
        try:
            yield
        except BaseException:
            if run.inventory is inventory:
                raise
            regrouped = {p for group in run.given[len(given) :] for p in group.parameters}
            run.plan, run.inventory, run.given = plan, inventory, given
            del run.groups[count:], run.param_groups[count:]
            for table in facts:
                table.facts = facts[table]
            self.replan()
            if dense:  # a group of another class has had no use for their state
                for parameter in regrouped.intersection(states):
                    dense.replace_state(parameter, states[parameter])
            raise

    @torch.no_grad()
    def _follow_plan(self, successors: Successors, report: Report) -> None:
        run = self.run
        self._wrappers_planned_for = run.ddp.wrappers
        for kind in ORDER:
            if kind not in run.stages and kind.is_needed(run):
                run.stages[kind] = kind(run)
        self._overriding = {}
        self._call("follow_model", successors)
        self._call("review", report)
        dense = run.stage(DenseUpdate)
        self._closure_user = dense and next((i for i in dense.instances if i.closure_use), None)
        user, obstacles = self._closure_user, " or ".join(self._obstacles())
        if user and user.closure_use == "needed" and obstacles:
            message = f"`{type(user.optimizer).__name__}` computes its own gradients"
            help = f"it cannot go with {obstacles}"
            raise config_error("conflict", message, help, run.recipe.at("dense_optimizer"))
        run.plan = replace(run.plan, diagnostics=tuple(report.diagnostics))

    def _look_for_ddp(self) -> None:
        self._looks_for_ddp = self.run.ddp.keeps_looking()
        if self.run.ddp.wrappers != self._wrappers_planned_for:
            self.replan()
        for kind in ORDER:
            if kind.is_needed(self.run):
                self.require(kind)

    # A step.

    def zero_grad(self) -> None:
        for parameter in self.run.frozen:
            parameter.grad = None
        self._call("zero_grad")

    def takes_closure(self, closure: Callable[[], Any] | None) -> bool:
        """Whether the optimizer is one that evaluates it itself, and may."""
        if not self._closure_user:
            return False
        if closure is None and self._closure_user.closure_use == "needed":
            raise RuntimeError("this optimizer evaluates the loss itself: use `step(closure)`")
        obstacles = " and ".join(self._obstacles())
        if closure and obstacles:
            message = f"the optimizer would call the closure again, but cannot beside {obstacles}"
            self.run.warn_once("changes-result", message, "remove that")
        return closure is not None and not obstacles

    def _obstacles(self) -> list[str]:
        """The settings that an optimizer would bypass by calling the closure itself."""
        stages = (self.run.stages[kind] for kind in ORDER if kind in self.run.stages)
        return [*dict.fromkeys(filter(None, (stage.closure_obstacle for stage in stages)))]

    @torch.no_grad()
    def step(self, batch: MicroBatch, closure: Callable[[], Any] | None = None) -> Any:
        """It updates if the window is full. Only with a `closure` does it return a loss."""
        clock, recipe = self.run.clock, self.run.recipe
        self.follow_model()
        if self._looks_for_ddp:
            self._look_for_ddp()
        if batch.has_outside_scaler:
            self.require(OutsideScaler)
        self._call("check_step", batch)
        self._warn_if_half_applied(forget=True)
        update = Update(closure=closure)
        try:
            clock.steps += 1
            clock.micro_batches += 1
            self._call("collect", batch)
            is_full = clock.micro_batches - clock.left_over >= recipe.accumulation_steps
            if is_full or clock.steps == recipe.steps:
                self._update(update)
            elif recipe.unit is ScheduleUnit.STEPS:
                Schedules.of(self.run).follow_clock()
        except BaseException:
            self._recover()
            raise
        return update.loss

    @torch.no_grad()
    def flush(self) -> None:
        if not self.run.clock.micro_batches:
            return
        self.follow_model()
        self._call("check_flush")
        self._warn_if_half_applied(forget=True)
        try:
            with Schedules.of(self.run).moving():  # back to the window's last call
                self.run.clock.is_updating = True
            self._update(Update())
        except BaseException:
            self._recover()
            raise

    def _update(self, update: Update) -> None:
        clock = self.run.clock
        clock.is_updating = True
        if update.closure:
            update.closure = self._preparing(update, update.closure)
        else:
            self._prepare(update)
        if not update.skip:
            self._apply(update)
        if not update.skip:
            clock.updates += 1
            clock.tokens += update.tokens
            clock.skipped_in_a_row = 0
        elif update.skip is not Skip.EMPTY:
            clock.skipped += 1
            clock.skipped_in_a_row += update.skip is Skip.NONFINITE
        clock.is_updating = False
        self._call("finish", update)
        self._clear_window()

    def _prepare(self, update: Update) -> None:
        self._call("gather", update)
        for prepare in self._each("prepare"):
            if not update.skip:
                prepare(update)

    def _preparing(self, update: Update, closure: Callable[[], Any]) -> Callable[[], Any]:
        """There are no gradients to prepare until the optimizer has called the closure once."""
        is_prepared = False
        # It reads its rate first, so undo any write to that.
        Schedules.of(self.run).learning_rates()

        def evaluate() -> Any:
            nonlocal is_prepared
            with torch.enable_grad():
                update.loss = closure()
            if not is_prepared:
                is_prepared = True
                with torch.no_grad():
                    self._prepare(update)
            if update.skip:
                raise _Skipped
            return update.loss

        return evaluate

    def _apply(self, update: Update) -> None:
        self.is_half_applied = True
        with suppress(_Skipped):
            self._call("apply", update)
        torch.clear_autocast_cache()  # a loop inside one `autocast` would keep the old weights
        self.is_half_applied = False

    def _clear_window(self) -> None:
        self.run.clock.micro_batches = self.run.clock.left_over = 0
        self.run.clock.is_updating = False
        self._call("clear_window")

    def _recover(self) -> None:
        """After out-of-memory or Ctrl-C, nothing of this window may get into the next."""
        tables = self.run.stage(TableUpdate)
        self.is_half_applied |= bool(tables and tables.updates_in_backward)
        for parameter in self.run.dense:
            parameter.grad = None
        self._call("zero_grad")
        self._call("abandon")
        self._clear_window()

    def _warn_if_half_applied(self, forget: bool) -> None:
        if self.is_half_applied:
            self.is_half_applied = not forget
            self.run.recipe.warn(
                "interrupted",
                "an exception ended the last `step()` in the middle of its update, so some weights "
                "and state may have had that update and others not",
                "resume from an earlier checkpoint to undo it",
            )

    # Epochs.

    def flush_epoch(self) -> None:
        """Make the update that `partial_window: FLUSH` asks at the end of an epoch."""
        recipe = self.run.recipe
        if not (recipe.flushes and self.run.clock.micro_batches):
            return
        if recipe.epochs is None and recipe.is_fitted_to_steps and recipe.length != recipe.steps:
            self.run.warn_once(
                "run-length",
                "the end of an epoch makes an update that the schedules were not fitted to, so "
                "they will end early",
                "set `num_epochs` beside `num_steps`",
            )
        self.flush()

    def reach_epoch(self, epoch: int) -> None:
        clock = self.run.clock
        with Schedules.of(self.run).moving():
            clock.epoch, clock.epochs_are_driven = max(clock.epoch, epoch), True

    # State.

    def metrics(self) -> dict[str, float]:
        found = {"updates": self.run.clock.updates, "skipped_updates": self.run.clock.skipped}
        for of_stage in self._call("metrics"):
            found |= of_stage
        return {name: float(value) for name, value in found.items()}

    def state_of(self, parameter: Tensor) -> list[MutableMapping[str, Any]]:
        """The optimizer's own part comes first."""
        return [part for parts in self._call("state_of", parameter) for part in parts]

    @torch.no_grad()
    def share_window(self) -> None:
        """On every rank, before a save: make the gradients so far the same on any layout."""
        self.follow_model()
        if self.run.clock.micro_batches:
            self._call("gather", Update())

    def save(self) -> Snapshot:
        self._warn_if_half_applied(forget=False)
        self.follow_model()
        snapshot = Snapshot()
        for group in self.run.groups:
            snapshot.groups.append(SavedGroup(self.run.names_in(group), options_of(group.options)))
        self.run.clock.save(snapshot)
        self._call("save", snapshot)
        return snapshot

    def find_missing(self, snapshot: Snapshot) -> list[str]:
        return [name for names in self._call("find_missing", snapshot) for name in names]

    @torch.no_grad()
    def load(self, snapshot: Snapshot) -> None:
        window = snapshot.values.get("window", {})
        if snapshot.values.get("weight_unit") or "weights" in window:
            self.require(LossWeight)
        if window.get("overflowed"):
            self.require(OutsideScaler)
        self._call("abandon")
        self._clear_window()
        self.is_half_applied = False
        self.run.clock.load(snapshot)
        self._call("load", snapshot)
