"""Ways in which a training loop could silently defeat the config, caught in `step()`."""

from __future__ import annotations

from tzopt.diagnostics import listing, warn
from tzopt.runtime.inventory import Inventory
from tzopt.runtime.parts import HALF_APPLIED, Parts
from tzopt.runtime.same_plan import check_ranks_agree

_INVENTORY_EVERY = 100
_USE_OURS = "add `grad_scaler { }` to the config and call `optimizer.scale(loss).backward()`"


class Guards:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._steps = 0
        self._overrun: set[str] = set()
        inventory = parts.inventory
        tables = (table.parameter for table in inventory.tables)
        self._known = {*inventory.trainable, *inventory.untrainable, *tables}
        self._untrainable = inventory.untrainable | {
            table.parameter: table.facts.names
            for table in inventory.tables
            if not table.is_in_kernel and not table.parameter.requires_grad
        }

    def before_step(self, has_outside_scaler: bool) -> None:
        parts = self._parts
        if self._steps % _INVENTORY_EVERY == 0:
            self._check_same_model()
        if not self._steps:
            check_ranks_agree(parts)
            parts.watch_ddp()
        if has_outside_scaler:
            self._check_outside_scaler()
        elif not self._steps:
            self._drop_scaler_proxies()
        self._steps += 1
        if parts.has_just_resumed:
            parts.has_just_resumed = False
            self._check_schedules_go_on()
        self._check_overrun()
        parts.plateaus.check_is_fed()
        if parts.loss_scale:
            if not parts.loss_scale.was_applied:
                raise RuntimeError(
                    "the config has a `grad_scaler`, but this step's loss was not scaled: call "
                    "`optimizer.scale(loss).backward()`, or remove it and let the host scale"
                )
            parts.loss_scale.was_applied = False
        self.before_update()
        if any(updater.is_superseded for updater in parts.tables.updaters):
            raise RuntimeError(
                "a later `tzopt.build` has taken over the tables, `tzopt.detach` has let go of "
                "them, or this optimizer is a copy: use the newest that `tzopt.build` returned"
            )
        if thawed := [p for p in self._untrainable if p.grad is not None and p.requires_grad]:
            warn(
                f"{listing(self._untrainable.pop(p)[0] for p in thawed)} had `requires_grad=False` "
                "at `tzopt.build`, so they are not trained. To start them late, build with them "
                "trainable, and turn them off afterwards or give their rule a late schedule"
            )

    def before_update(self) -> None:
        parts = self._parts
        if parts.averages and parts.averages.is_swapped_in:
            raise RuntimeError("`step()` inside `averaged_weights()` would train the averages")
        if parts.is_half_applied:
            parts.is_half_applied = False
            warn(HALF_APPLIED)

    def before_flush(self) -> None:
        parts = self._parts
        self.before_update()
        if any(parameter.grad is not None for parameter in parts.dense.values()):
            raise RuntimeError("`flush()` would lose the last backward pass: call `step()` first")
        if parts.tables.clips_in_backward:
            raise RuntimeError(
                "`flush()` cannot go with a table's `gradient_clipping`, which has counted on a "
                "full window: clip with `grad_clipping` and `include_tables`"
            )

    def before_weighing(self) -> None:
        parts = self._parts
        if parts.window and (parts.tables.updates_in_backward or parts.tables.clips_in_backward):
            raise RuntimeError(
                "with accumulation, `weight` cannot go with `update: IN_BACKWARD` or a table's "
                "`gradient_clipping`, which act before the window's total is known: remove those"
            )

    def _check_outside_scaler(self) -> None:
        parts = self._parts
        if parts.window and parts.window.is_unsynced:
            raise RuntimeError(
                "without gradient sync, as under `no_sync()`, the ranks' `GradScaler`s would "
                f"disagree after an overflow. Synchronise every micro-batch, or {_USE_OURS}"
            )
        if parts.loss_scale:
            raise RuntimeError("both the config's `grad_scaler` and a `GradScaler` scale: keep one")
        for table in parts.tables.trained:
            assignment = parts.tables.assignments[table]
            if assignment.update == "IN_BACKWARD":
                problem = "is updated IN_BACKWARD, with gradients that are still scaled"
            elif table.pieces and table.world_size > 1:
                problem = "is sharded, so the ranks' scalers would disagree after an overflow"
            elif assignment.rule.settings["gradient_clipping"]:
                problem = "has `gradient_clipping`, which needs the scale in the backward pass"
            elif table.pieces and self._steps and not self._has_scaler_proxies():
                problem = "has been trained without one so far"
            else:
                continue
            raise RuntimeError(
                f"a `GradScaler` cannot be used: table `{table.name}` {problem}. "
                f"Instead, {_USE_OURS}"
            )

    def _has_scaler_proxies(self) -> bool:
        return any(updater.scaler_proxy is not None for updater in self._parts.tables.updaters)

    def _drop_scaler_proxies(self) -> None:
        """With no outside scaler, they would only cost time."""
        for updater in self._parts.tables.updaters:
            if (scaler_proxy := updater.scaler_proxy) is not None:
                scaler_proxy.grad = updater.scaler_proxy = None

    def _check_same_model(self) -> None:
        now = Inventory(self._parts.inventory.model)
        found = now.trainable | {table.parameter: table.facts.names for table in now.tables}
        if new := {p: names[0] for p, names in found.items() if p not in self._known}:
            message = (
                f"{listing(new.values())} were added or replaced after `tzopt.build`, so nothing "
                "trains them: build last, after sharding, resizing and loading with `assign=True`"
            )
            if not self._steps:
                raise RuntimeError(message)
            self._known.update(new)  # a run that is under way is not worth ending for this
            warn(message)

    def _check_schedules_go_on(self) -> None:
        """Yesterday's checkpoint has used up yesterday's schedule."""
        clock, plan, ended = self._parts.clock, self._parts.plan, []
        for name, groups in self._parts.rules.items():
            if (schedule := groups.rule.schedule) is None or not groups.rule.lr_scale:
                continue
            now, length = (
                (clock.epoch, plan.epochs) if schedule.by_epoch else (clock.updates, plan.updates)
            )
            is_past_run = length is not None and now >= length and schedule.fitted_part()
            curve = groups.rule.curve()
            stays_at_0 = any(map(curve, (0, now // 2))) and not any(map(curve, (now, 2 * now + 1)))
            if is_past_run or stays_at_0:
                ended.append(name)
        if ended:
            self._overrun |= {"num_steps", "num_epochs"}
            rate = self._parts.rules[ended[0]].current_rate()
            warn(
                f"the schedule of {listing(ended)} was over when the checkpoint was saved, and is "
                f"at a rate of {rate:g}. To begin it again and keep the moments, load with "
                "`restart_schedules=True`; to draw it out, raise `num_steps`"
            )

    def _check_overrun(self) -> None:
        clock, plan = self._parts.clock, self._parts.plan
        for field, unit, length, count in (
            ("num_steps", "updates", plan.updates, clock.updates),
            ("num_epochs", "epochs", plan.epochs, clock.epoch),
        ):
            if length is not None and count >= length and field not in self._overrun:
                self._overrun.add(field)
                self._report_overrun(f"the {length} {unit} that `{field}` gives it")

    def _report_overrun(self, length: str) -> None:
        over = f"the run is past {length}"
        for name, groups in self._parts.rules.items():
            rule = groups.rule
            if rule.needs_epochs and not self._parts.clock.epoch:
                warn(f"{over}, and `{name}` is still in epoch 0: call `optimizer.end_epoch()`")
            elif rule.schedule and rule.lr and rule.lr_scale and not groups.current_rate():
                field = "num_epochs" if rule.schedule.by_epoch else "num_steps"
                warn(f"{over}, and the rate of `{name}` is 0: raise `{field}`")
