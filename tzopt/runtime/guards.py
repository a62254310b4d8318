"""Ways in which a training loop could silently defeat the config, caught in `step()`."""

from __future__ import annotations

from typing import Any

import torch

from tzopt.config.diagnostics import listing, warn
from tzopt.runtime.stepper import Stepper
from tzopt.runtime.survey import Survey
from tzopt.tables.updater import Hook

_SURVEY_EVERY = 100
_USE_OURS = "add `grad_scaler { }` to the config and call `optimizer.scale(loss).backward()`"


class Guards:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._steps, self._is_unsynced = 0, False
        self._overrun: set[str] = set()
        survey = stepper.survey
        tables = (table.parameter for table in survey.tables)
        self._known = {*survey.trainable, *survey.untrainable, *tables}
        self._untrainable = survey.untrainable | {
            table.parameter: table.facts.names
            for table in survey.tables
            if table.modules and not table.facts.trainable
        }
        if stepper.window > 1:
            for wrapper in stepper.survey.ddp_wrappers:
                wrapper.register_forward_pre_hook(Hook(self._note_sync))

    def _note_sync(self, wrapper: Any, _: Any) -> None:
        if torch.is_grad_enabled():
            self._is_unsynced = not wrapper.require_backward_grad_sync

    def before_step(self, has_outside_scaler: bool) -> None:
        stepper = self._stepper
        if has_outside_scaler:
            self._check_outside_scaler()
        if self._steps % _SURVEY_EVERY == 0:
            self._check_same_model()
        if not self._steps and not has_outside_scaler:
            self._drop_probes()
        self._steps += 1
        self._check_overrun()
        if stepper.loss_scale:
            if not stepper.loss_scale.was_applied:
                raise RuntimeError(
                    "the config has a `grad_scaler`, but this step's loss was not scaled: call "
                    "`optimizer.scale(loss).backward()`, or remove it and let the host scale"
                )
            stepper.loss_scale.was_applied = False
        if stepper.ema and stepper.ema.is_swapped_in:
            raise RuntimeError("`step()` inside `averaged_weights()` would train the averages")
        if self._is_unsynced:
            raise RuntimeError(
                "with `gradient_accumulation_steps`, each `step()` takes the gradients away, so "
                "under `no_sync()` they would never be averaged over the ranks: remove `no_sync()`"
            )
        if any(updater.is_superseded for updater in stepper.updaters):
            raise RuntimeError(
                "a later `tzopt.build` has taken over the tables, or this optimizer is a copy: "
                "use the newest one that `tzopt.build` returned for this model"
            )
        if thawed := [p for p in self._untrainable if p.grad is not None and p.requires_grad]:
            warn(
                f"{listing(self._untrainable.pop(p)[0] for p in thawed)} had `requires_grad=False` "
                "at `tzopt.build`, so they are not trained. To start them late, build with them "
                "trainable, and turn them off afterwards or give their rule a late schedule"
            )

    def _check_outside_scaler(self) -> None:
        stepper = self._stepper
        if stepper.loss_scale:
            raise RuntimeError("both the config's `grad_scaler` and a `GradScaler` scale: keep one")
        for table in stepper.tables:
            assignment = stepper.assignments[table.facts.parameter]
            if assignment.update == "IN_BACKWARD":
                problem = "is updated IN_BACKWARD, with gradients that are still scaled"
            elif table.pieces and table.world_size > 1:
                problem = "is sharded, so the ranks' scalers would disagree after an overflow"
            elif assignment.rule.settings["gradient_clipping"]:
                problem = "has `gradient_clipping`, which needs the scale in the backward pass"
            elif table.pieces and self._steps and not self._has_probes():
                problem = "has been trained without one so far"
            else:
                continue
            raise RuntimeError(
                f"a `GradScaler` cannot be used: table `{table.name}` {problem}. "
                f"Instead, {_USE_OURS}"
            )

    def _has_probes(self) -> bool:
        return any(updater.probe is not None for updater in self._stepper.updaters)

    def _drop_probes(self) -> None:
        """With no outside scaler, they would only cost time."""
        for updater in self._stepper.updaters:
            if (probe := updater.probe) is not None:
                probe.grad = updater.probe = None

    def _check_same_model(self) -> None:
        now = Survey(self._stepper.survey.model)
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

    def _check_overrun(self) -> None:
        clock, plan = self._stepper.clock, self._stepper.plan
        for field, unit, length, count in (
            ("num_steps", "updates", plan.updates, clock.updates),
            ("num_epochs", "epochs", plan.epochs, clock.epoch),
        ):
            if length is not None and count >= length and field not in self._overrun:
                self._overrun.add(field)
                self._report_overrun(f"the {length} {unit} that `{field}` gives it")

    def _report_overrun(self, length: str) -> None:
        over = f"the run is past {length}"
        for name, rate in self._stepper.rates.items():
            rule = rate.rule
            if rule.needs_epochs and not self._stepper.clock.epoch:
                warn(f"{over}, and `{name}` is still in epoch 0: call `optimizer.end_epoch()`")
            elif rule.schedule and rule.lr and rule.lr_scale and not rate.current():
                field = "num_epochs" if rate.by_epoch else "num_steps"
                warn(f"{over}, and the rate of `{name}` is 0: raise `{field}`")
