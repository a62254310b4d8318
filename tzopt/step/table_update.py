"""An updater for each kernel and module that holds tables, and the options that they read."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from tzopt.catalog.choices import UpdateMode
from tzopt.dense.gradients import Correction
from tzopt.diagnostics import Report, config_error, listing
from tzopt.distributed.layout import Groups, Ranks
from tzopt.distributed.norms import UNCOUNTED, Share
from tzopt.groups import LiveGroup
from tzopt.inventory import Successors
from tzopt.model.param_groups import options_of
from tzopt.snapshot import Entry, Snapshot
from tzopt.step.loss_scale import LossScale, rescaling
from tzopt.step.run import Run
from tzopt.step.schedules import Schedules
from tzopt.step.stage import MicroBatch, Stage, Update
from tzopt.tables import state
from tzopt.tables.at_step import DataParallelKernel, FrozenTables, ModuleTable, gather_together
from tzopt.tables.captured import CapturedKernel, FrozenKernel
from tzopt.tables.evictions import follow_evictions
from tzopt.tables.fused import FusedKernel, verify
from tzopt.tables.per_sample_weights import guard_per_sample_weights
from tzopt.tables.sharders import check_sharders
from tzopt.tables.sparse_gradients import guard_sparse_gradients
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater

# What a loop may write into every group, expecting it to count.
_USUAL_OPTIONS = (
    *("weight_decay", "momentum", "betas", "beta1", "beta2", "eps", "maximize", "lr_scale"),
    *("gradient_clipping", "max_gradient", "initial_accumulator_value"),
)


class TableUpdate(Stage):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.updaters: list[Updater] = []
        self._groups: dict[str, LiveGroup] = {}
        """By rule."""
        self._in_kernels = {table for table in run.inventory.tables if table.is_in_kernel}
        self._of_kernels: list[Updater] | None = None
        self._of_modules: dict[Table, tuple[object, Updater]] = {}
        """Each with the form of the table that it was made for."""
        self._has_stepped = False

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.inventory.tables)

    def follow_model(self, successors: Successors) -> None:
        run, tables = self.run, self.run.inventory.tables
        by_name = {assignment.name: assignment for assignment in run.plan.assignments}
        self._assignments = {table: by_name[table.facts.parameter] for table in tables}
        self.trained = [table for table in tables if self._assignments[table].update]
        self.closure_obstacle = "other optimizers or tables" if self.trained else None
        if {table for table in tables if table.is_in_kernel} != self._in_kernels:
            message = "tables were sharded or replaced after `tzopt.build`"
            raise config_error(
                "wrong-order", message, "call `tzopt.attach`, then shard, then build"
            )
        known = set(self._groups.values())
        self._groups = {
            g.planned.rule.name: g for g in run.groups if g.planned.rule.side == "sparse"
        }
        for group in set(self._groups.values()) - known:
            group.options |= group.planned.rule.spec.options(group.planned.rule.settings)
        if self._of_kernels is None:
            for kernel in run.inventory.kernels:
                verify(kernel, [self._assignments[table] for table in kernel.tables], run.recipe)
            self._of_kernels = [self._for_kernel(kernel) for kernel in run.inventory.kernels]
            guard_per_sample_weights(run.inventory.kernels, run.recipe)
        self._follow_modules([table for table in tables if not table.is_in_kernel], successors)
        self.updaters = self._of_kernels + [updater for _, updater in self._of_modules.values()]
        follow_evictions(self.updaters, run.inventory.kernels)
        for updater in self.updaters:
            if updater.scaler_proxy is not None:
                self._groups[updater.rule.name].options["params"].append(updater.scaler_proxy)
        fused = (a for a in self._assignments.values() if a.update is UpdateMode.IN_BACKWARD)
        self._fused_rules = {assignment.rule.name for assignment in fused}
        self.updates_in_backward = bool(self._fused_rules)
        rules = (group.planned.rule for group in self._groups.values())
        self.clips_in_backward = any(rule.settings["gradient_clipping"] for rule in rules)

    def _for_kernel(self, kernel: Kernel) -> Updater:
        assignment, is_sharded = self._assignments[kernel.tables[0]], bool(kernel.tables[0].pieces)
        rule = assignment.rule
        if rule.frozen:
            return FrozenKernel(rule, kernel) if is_sharded else FrozenTables(rule, kernel.tables)
        if assignment.update is UpdateMode.IN_BACKWARD:
            rate = partial(Schedules.of(self.run).current_rate, rule.name)
            return FusedKernel(rule, kernel, rate, self.run.recipe.checks_gradients)
        kind = CapturedKernel if is_sharded else DataParallelKernel
        return kind(rule, kernel, self._gradient_scale)

    def _follow_modules(self, tables: list[Table], successors: Successors) -> None:
        """A table that was replaced or thawed gets a new updater, with any state that it had."""
        earlier, self._of_modules = self._of_modules, {}
        by_successor = {successors.get(t.parameter): pair for t, pair in earlier.items()}
        guard_sparse_gradients([table for table in tables if table not in earlier], self.run.ddp)
        for table in tables:
            rule = self._assignments[table].rule
            form = table.parameter.shape, rule.name
            old_form, old = by_successor.get(table.parameter, (None, None))
            if old and table in earlier and old_form == form:
                self._of_modules[table] = form, old
            elif rule.frozen:
                self._of_modules[table] = form, FrozenTables(rule, [table])
            else:
                new = ModuleTable(rule, table, self._gradient_scale, self.run.inventory.model)
                if isinstance(old, ModuleTable):
                    new.go_on_from(old)
                else:
                    new.clip_earlier_gradient()
                self._of_modules[table] = form, new

    def _gradient_scale(self) -> float:
        """How many times too large the summed gradient of this window will be."""
        recipe, clock, loss_scale = self.run.recipe, self.run.clock, self.run.stage(LossScale)
        left = (recipe.steps or 0) - (clock.steps - clock.micro_batches + clock.left_over)
        size = left if 0 < left < recipe.accumulation_steps else recipe.accumulation_steps
        return (size + clock.left_over) * (loss_scale.scale if loss_scale else 1.0)

    def review(self, report: Report) -> None:
        check_sharders(self.run.inventory.model, self._assignments, report)

    def outside_scaler_problem(self) -> str | None:
        has_proxies = any(updater.scaler_proxy is not None for updater in self.updaters)
        for table in self.trained:
            assignment = self._assignments[table]
            if assignment.update is UpdateMode.IN_BACKWARD:
                problem = "is updated IN_BACKWARD, with gradients that are still scaled"
            elif table.is_split:
                problem = "is sharded, so the ranks' scalers would disagree after an overflow"
            elif assignment.rule.settings["gradient_clipping"]:
                problem = "has `gradient_clipping`, which needs the scale in the backward pass"
            elif table.pieces and self._has_stepped and not has_proxies:
                problem = "has been trained without one so far"
            else:
                continue
            return f"table `{table.name}` {problem}"
        return None

    def zero_grad(self) -> None:
        for updater in self.updaters:
            updater.zero_grad()

    def check_step(self, batch: MicroBatch) -> None:
        if any(updater.is_superseded for updater in self.updaters):
            raise RuntimeError(
                "a later `tzopt.build` has taken over the tables, `tzopt.detach` has let go of "
                "them, or this optimizer is a copy: use the newest that `tzopt.build` returned"
            )
        if not (self._has_stepped or batch.has_outside_scaler):
            for updater in self.updaters:  # with no scaler to see them, they would only cost time
                if (proxy := updater.scaler_proxy) is not None:
                    proxy.grad = updater.scaler_proxy = None
        self._has_stepped = True

    def check_flush(self) -> None:
        if self.clips_in_backward:
            raise RuntimeError(
                "`flush()` cannot go with a table's `gradient_clipping`, which has counted on a "
                "full window: clip with `grad_clipping` and `include_tables`"
            )

    def collect(self, batch: MicroBatch) -> None:
        gather_together((u for u in self.updaters if isinstance(u, ModuleTable)), batch.unscale)
        for updater in self.updaters:
            updater.gather(batch.unscale)

    def gather(self, update: Update) -> None:
        for _, updater in self._of_modules.values():
            for ranks, parameters in update.unaveraged:
                if updater.tables[0].parameter in parameters:
                    updater.average_over(ranks)
        recipe = self.run.recipe
        shows_norm = recipe.skips_tables_too or recipe.loss_scaling
        is_measured = bool(recipe.tracks_norms or recipe.clips_tables or shows_norm)
        if is_measured or recipe.checks_gradients:
            update.tables = self._shares(is_measured)

    def _unfrozen(self) -> list[Updater]:
        """The others keep their gradients until the update, since they may thaw in mid-window."""
        return [updater for updater in self.updaters if not self.run.clock.freezes(updater.rule)]

    def _shares(self, is_measured: bool) -> list[Share]:
        """Every rank has the same list, whichever its shards."""
        shares: dict[tuple[str, Groups, torch.device], list[Tensor]] = {}
        places = {}
        for table in self.trained:
            assignment, device = self._assignments[table], torch.device(table.facts.device)
            owner = assignment.rule.name if self.run.recipe.tracks_norms else "sparse"
            if assignment.update is UpdateMode.IN_BACKWARD or not is_measured:
                owner = UNCOUNTED
            split = (Ranks(table.ranks, device),) if table.is_split and table.ranks else ()
            places[table] = owner, shares.setdefault((owner, split, device), [])
        for updater in (updater for updater in self._unfrozen() if not updater.rule.frozen):
            owner, tensors = places[updater.tables[0]]
            tensors += updater.witnesses() if owner == UNCOUNTED else updater.gradients()
        return [Share(*key, tensors) for key, tensors in shares.items()]

    def prepare(self, update: Update) -> None:
        if update.clipped_tables or update.divisor != 1:
            correction = update.clipped_tables or Correction(1 / update.divisor)
            correction.apply_to_all(g for updater in self._unfrozen() for g in updater.gradients())

    def apply(self, update: Update) -> None:
        run = self.run
        options = {name: self._current_options(group) for name, group in self._groups.items()}
        seed = None if run.recipe.rounds_tables_at_random is False else run.clock.seed
        for updater in self._unfrozen():
            updater.update(options.get(updater.rule.name, {}), seed)

    def _current_options(self, group: LiveGroup) -> dict[str, object]:
        rule, options = group.planned.rule, options_of(group.options)
        built = rule.spec.options(rule.settings)
        lost = [key for key in _USUAL_OPTIONS if key not in built and options.get(key)]
        help = "its optimizer reads no such option after the build"
        decay_is_off = options.get("weight_decay_mode") == "NONE"
        if decay_is_off and options["weight_decay"] != built["weight_decay"]:
            lost, help = ["weight_decay"], "its `weight_decay_mode` is NONE"
        if not lost and rule.name in self._fused_rules:
            lost = [key for key in built if options[key] != built[key]]
            help = "the fused kernel takes only the rate from its group; set `update: AT_STEP`"
        if lost:
            message = f"something wrote {listing(lost)} of `{rule.name}`, to no effect"
            self.run.warn_once("no-effect", message, help)
        return {key: options[key] for key in built} | {"lr": float(options["lr"])}

    def clear_window(self) -> None:
        for updater in self.updaters:
            updater.discard()

    def state_of(self, parameter: Tensor) -> Iterable[Entry]:
        for table in self.trained:
            if table.parameter is parameter:
                updaters = [updater for updater in self.updaters if table in updater.tables]
                yield state.entries_of(updaters).get(table, {})

    def save(self, snapshot: Snapshot) -> None:
        for updater in self.updaters:
            updater.settle()
        for table, entry in state.entries_of(self.updaters).items():
            if entry:
                snapshot.entries[table.facts.parameter] = entry
        if self.run.clock.micro_batches:
            state.save_window(self.updaters, snapshot)
            if any(table.is_split for table in self.trained):
                snapshot.values["window"]["is_sharded"] = True

    def find_missing(self, snapshot: Snapshot) -> Iterable[str]:
        return state.find_missing(self.updaters, snapshot)

    def load(self, snapshot: Snapshot) -> None:
        state.load(self.updaters, self.trained, snapshot)
        if self.run.clock.micro_batches:
            state.load_window(self.updaters, snapshot, rescaling(self.run, snapshot))
