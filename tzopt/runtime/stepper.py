"""The working parts of an optimizer, made from its Plan, and what they do in one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tzopt.config.diagnostics import ConfigError
from tzopt.plan.plan import Assignment, Plan
from tzopt.plan.updates import clips_tables
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.runtime.dense import make_engines
from tzopt.runtime.ema import MovingAverage
from tzopt.runtime.gradients import Accumulator, Gradients, LossScale, Spread, spread_of
from tzopt.runtime.rates import Clock, Group, Rate
from tzopt.runtime.survey import Survey
from tzopt.tables.at_step import DataParallelKernel, FrozenTables, ModuleTable
from tzopt.tables.captured import CapturedKernel, FrozenKernel
from tzopt.tables.fused import FusedKernel, verify
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater


class Stepper:
    """All that changes in training lives here, since some hosts copy an optimizer's attributes."""

    def __init__(self, config: TrainConfig, plan: Plan, survey: Survey) -> None:
        self.config, self.plan, self.survey = config, plan, survey
        self.assignments = {assignment.name: assignment for assignment in plan.assignments}
        self.window = max(1, config.gradient_accumulation_steps)
        self.clock = Clock()
        self.rates: dict[str, Rate] = {}
        self.loss_scale = LossScale(config.grad_scaler) if config.HasField("grad_scaler") else None
        self._accumulator, self._overflowed = Accumulator(), False

        named = {names[0]: parameter for parameter, names in survey.trainable.items()}
        self.dense = {n: p for n, p in named.items() if not self.assignments[n].rule.frozen}
        self._frozen = [parameter for name, parameter in named.items() if name not in self.dense]
        self._by_spread: defaultdict[Spread, list[nn.Parameter]] = defaultdict(list)
        for parameter in self.dense.values():
            self._by_spread[spread_of(parameter)].append(parameter)
        self.engines = make_engines(config, plan, self.dense, self.rates)
        self.ema = None
        if config.dense_optimizer.HasField("ema"):
            decay = config.dense_optimizer.ema.decay
            self.ema = MovingAverage(decay, list(self.dense.values()), survey.fsdp_modules)

        self.tables = [table for table in survey.tables if self._plan_of(table).update]
        self._check_closure_optimizer()
        self.updaters = self._make_updaters()
        if not self.rates:
            raise ConfigError("there is nothing to train: no parameter, or only frozen ones")

    @property
    def groups(self) -> list[Group]:
        return [group for rate in self.rates.values() for group in rate.groups]

    @property
    def has_frozen(self) -> bool:
        return bool(self._frozen)

    def _plan_of(self, table: Table) -> Assignment:
        return self.assignments[table.facts.parameter]

    def _make_updaters(self) -> list[Updater]:
        for kernel in self.survey.kernels:
            verify(kernel, [self._plan_of(table) for table in kernel.tables])
        for table in sorted(self.tables, key=lambda t: self._plan_of(t).rule.name != "sparse"):
            rule = self._plan_of(table).rule
            if rule.name not in self.rates:
                self.rates[rule.name] = Rate(rule)
                self.rates[rule.name].new_group(rule.name, [])
            self.rates[rule.name].groups[0]["params"].append(table.parameter)
        updaters = [self._kernel_updater(kernel) for kernel in self.survey.kernels]
        for table in (table for table in self.survey.tables if table.modules):
            rule = self._plan_of(table).rule
            updaters.append(
                FrozenTables(rule, [table])
                if rule.frozen
                else ModuleTable(rule, table, self.inflation, self.survey.model)
            )
        for updater in updaters:
            if updater.probe is not None:
                self.rates[updater.rule.name].groups[0]["params"].append(updater.probe)
        return updaters

    def _kernel_updater(self, kernel: Kernel) -> Updater:
        assignment = self._plan_of(kernel.tables[0])
        rule, is_sharded = assignment.rule, bool(kernel.tables[0].pieces)
        if rule.frozen:
            return FrozenKernel(rule, kernel) if is_sharded else FrozenTables(rule, kernel.tables)
        if assignment.update == "IN_BACKWARD":
            return FusedKernel(rule, kernel, self.rates[rule.name].current)
        return (CapturedKernel if is_sharded else DataParallelKernel)(rule, kernel, self.inflation)

    def _check_closure_optimizer(self) -> None:
        self.closure_engine = next((e for e in self.engines if e.needs_closure), None)
        is_alone = len(self.engines) == 1 and not self.tables
        if self.closure_engine and not (
            is_alone and self.window == 1 and not self.loss_scale and not self._clips
        ):
            raise ConfigError(
                f"`{type(self.closure_engine.local).__name__}` computes its own gradients, so it "
                "cannot go with other rules, tables, clipping, accumulation or loss scaling"
            )

    @property
    def _clips(self) -> bool:
        return self.config.grad_clipping.clipping_type.lower() != "none"

    def inflation(self) -> float:
        """How many times a window's summed gradient is too large."""
        return self.window * (self.loss_scale.scale if self.loss_scale else 1.0)

    def zero_grad(self) -> None:
        """For what has no `.grad` in the parameter groups."""
        for parameter in self._frozen:
            parameter.grad = None
        for updater in self.updaters:
            updater.zero_grad()

    @torch.no_grad()
    def step(self, unscale: float, overflowed: bool) -> None:
        """Take one micro-batch. The arguments are an outside scaler's."""
        self._overflowed |= overflowed
        for updater in self.updaters:
            updater.gather(unscale)
        if self.window > 1:
            self._accumulator.take(list(self.dense.values()), unscale)
        elif unscale != 1:
            self._gradients(tables=False).multiply(unscale)
        self.clock.micro_batches += 1
        if self.clock.micro_batches < self.window:
            return
        if self._prepare_gradients():
            self._accumulator.hand_back()
            self.update()
        self.drop_window()

    def _prepare_gradients(self) -> bool:
        """Unscale, average and clip. Returns False if an overflow rules the update out."""
        if (inflation := self.inflation()) != 1:
            self._gradients(tables=True).multiply(1 / inflation)
        if self.loss_scale:
            self._overflowed = not self._gradients(tables=True).are_finite()
            self.loss_scale.record(self._overflowed)
        if self._clips and not self._overflowed:
            self._gradients(tables=clips_tables(self.config)).clip(self.config.grad_clipping)
        return not self._overflowed

    def _gradients(self, tables: bool) -> Gradients:
        gradients, sums = Gradients(), self._accumulator.sums
        for spread, parameters in self._by_spread.items():
            found = (sums.get(p) if self.window > 1 else p.grad for p in parameters)
            gradients.add(spread, parameters[0].device, [g for g in found if g is not None])
        if tables:
            for spread, device in dict.fromkeys(map(_table_spread, self.tables)):
                gradients.add(spread, device, [])
            for updater in self.updaters:
                if not updater.rule.frozen:
                    gradients.add(*_table_spread(updater.tables[0]), updater.gradients())
        return gradients

    def update(self, closure: Callable[[], Any] | None = None) -> Any:
        rates = {name: rate.current() for name, rate in self.rates.items()}
        results = [engine.step(closure) for engine in self.engines]
        with torch.no_grad():
            for updater in self.updaters:
                updater.update(rates.get(updater.rule.name, 0.0))
            if self.ema:
                self.ema.update()
        self.clock.updates += 1
        self.follow_clock()
        return results[0] if closure else None

    def follow_clock(self) -> None:
        for rate in self.rates.values():
            rate.follow(self.clock)
        for updater in self.updaters:
            if isinstance(updater, FusedKernel):
                updater.push_rate()

    def drop_window(self) -> None:
        self.clock.micro_batches, self._overflowed = 0, False
        self._accumulator.sums.clear()
        for updater in self.updaters:
            updater.discard()
        for parameter in self.dense.values() if self.window > 1 else ():
            parameter.grad = None


def _table_spread(table: Table) -> tuple[Spread, torch.device]:
    is_split = table.pieces and table.world_size > 1
    return (table.ranks,) if is_split and table.ranks else (), torch.device(table.facts.device)
