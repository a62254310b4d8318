"""One torch optimizer, with its groups, its state, and its share of the ranks' work."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.algorithms.compiled import CompileError, try_compiler
from tzopt.algorithms.formula_optimizer import FormulaOptimizer
from tzopt.catalog.optimizer import Settings
from tzopt.diagnostics import Report, listing, mistake
from tzopt.model.batches import batches
from tzopt.model.shards import dtype_named, is_half
from tzopt.plan.facts import ParameterFacts
from tzopt.plan.plan import Instance
from tzopt.plugins import state as plugin_state
from tzopt.plugins import trials
from tzopt.plugins.optimizers import construct, dense_class
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.runtime.gradients import Gradients
from tzopt.runtime.groups import NOT_OPTIONS, ParamGroup, options_of
from tzopt.runtime.inventory import facts_of
from tzopt.runtime.kernels import choose_kernels, step_safely
from tzopt.runtime.master_weights import MasterWeights
from tzopt.runtime.moments import Moments
from tzopt.runtime.stand_ins import move_state, standing_in
from tzopt.runtime.state_sharding import StateSharding
from tzopt.runtime.stochastic import lent_in_fp32


class DenseInstance:
    def __init__(
        self,
        planned: Instance,
        groups: list[ParamGroup],
        recipe: Recipe,
        names: Mapping[Tensor, str],
        masters: MasterWeights,
        sharding: StateSharding | None,
    ) -> None:
        base = planned.base
        self.planned, self.groups, self.spec = planned, groups, base.dense_spec
        self.sharding, self._recipe, self._names, self._masters = sharding, recipe, names, masters
        self._cls, self._arguments = dense_class(base), _arguments(base)
        self._own_options: dict[Tensor, dict[str, Any]] = {}
        for own, group in zip(planned.groups, groups, strict=True):
            if own.rule.origin is Origin.RULE and self.spec.is_plugin:
                dense_class(own.rule)  # which holds the rule's settings against its arguments
            group |= _differences(base, own.settings)
            self._own_options |= dict.fromkeys(group["params"], options_of(group))
        group_of = {parameter: group for group in groups for parameter in group["params"]}
        self.parameters: list[Tensor] = list(group_of)
        self.owned = [p for p in self.parameters if not sharding or sharding.is_mine(p)]
        """The parameters whose state is on this rank."""
        self._layout: list[object] = []
        self._is_uniform = False

        self._keep_masters()
        stand_ins = self._stand_ins()
        with standing_in(groups, {}, stand_ins):
            self.optimizer = construct(base, self._cls, groups, self._arguments)
        move_state(self.optimizer.state, {new: old for old, new in stand_ins.items()})
        if recipe.compiles and isinstance(self.optimizer, FormulaOptimizer):
            self._try_compiler()
            self.optimizer.is_compiled = True
        self._first_attributes = plugin_state.plain_attributes(self.optimizer)
        is_lazy = any(self.spec.starts_lazily(group.settings) for group in planned.groups)
        self.moments = Moments(
            self.optimizer, self.spec, group_of, recipe.half_precision, is_lazy, self._make_alone
        )
        self._make_scratch = partial(self._make_alone, self.parameters[0])
        self.closure_use = trials.closure_use(self._make_scratch) if self.spec.is_plugin else None
        if not self.moments.is_made_by_class:
            for parameter in self.owned:
                self.moments.reset(parameter)
        self.follow_model()

    def check(self, report: Report) -> None:
        """What only the constructed class can tell."""
        name, known = self._cls.__name__, {*self.optimizer.defaults, *NOT_OPTIONS, "lr"}
        for own, group in zip(self.planned.groups, self.groups, strict=True):
            if unread := sorted(self._own_options[group["params"][0]].keys() - known):
                message = f"`{name}` ignores {listing(unread)} in `{own.name}`"
                report.add("no-effect", own.rule.written.rule.at(unread[0]), message, "remove it")
        base = self.planned.base
        if not math.isclose(
            rate := float(self.optimizer.defaults.get("lr", base.lr)), base.lr, rel_tol=1e-6
        ):
            message = f"`{name}` would turn this `lr` into {rate:g}, but its groups get it as it is"
            help = "turn that off in `params`, and write the rate that you mean"
            report.add("changed-meaning", base.written.optimizer.at("lr"), message, help)
        is_shared_out = self.sharding and len(self.sharding.members) > 1
        if is_shared_out and self.spec.is_plugin and trials.couples(self._make_scratch):
            message = f"`{name}` looks at all its parameters together, but a rank has only some"
            span = self._recipe.at("dense_optimizer", "enable_state_sharding")
            report.add("changed-meaning", span, message, "remove `enable_state_sharding`")

    def changed_attributes(self) -> dict[str, Any]:
        """Some plugins count their steps in an attribute, which no state dict has."""
        now = plugin_state.plain_attributes(self.optimizer).items()
        return {name: value for name, value in now if self._first_attributes.get(name) != value}

    def set_attributes(self, changed: Mapping[str, Any]) -> None:
        vars(self.optimizer).update(self._first_attributes, **changed)

    def follow_model(self, anyway: bool = False) -> bool:
        """Hosts move and convert the model after the build. Returns whether one has."""
        layout: list[object] = [(p.dtype, p.device, p.stride()) for p in self.parameters]
        if layout == self._layout and not anyway:
            return False
        self._keep_masters()
        choose_kernels(self.optimizer, self.planned.groups, self.groups, self._facts_of)
        for parameter in self.owned:
            self.moments.conform(parameter)
        self._layout = layout
        kinds = {(p.dtype, p.device) for p in self.parameters}
        self._is_uniform = len(kinds) == 1 and not self.spec.is_plugin
        return True

    def step(self, gradients: Gradients, update: int) -> None:
        if self.moments.placeholders:
            with self.moments.starting(gradients.dense.keys()):
                self._step(gradients, update)
        else:
            self._step(gradients, update)

    def _step(self, gradients: Gradients, update: int) -> None:
        if not (self._recipe.widens or self.sharding):
            step_safely(self.optimizer, self._is_uniform)
            return
        halves = [p for p in self.owned if p in gradients.deferred]
        if self._recipe.half_precision == "STOCHASTIC":
            for batch in batches(halves):
                with lent_in_fp32(batch, self.optimizer.state, self._names, update) as lent:
                    self._step_stand_ins(lent, gradients)
        with self._moving_weights() as stand_ins:
            # In batches, so that few gradients are in fp32 at once. A plugin may need them all.
            if self._recipe.half_precision == "MASTER_WEIGHTS" and not self.spec.is_plugin:
                for batch in batches(halves):
                    self._step_stand_ins({p: stand_ins.pop(p) for p in batch}, gradients)
            self._step_stand_ins(stand_ins, gradients)

    def step_with(self, closure: Callable[[], Any]) -> Any:
        """For a class that computes its own gradients."""
        with self.moments.starting(set(self.owned)):
            return self._call("step", closure)

    def switch_to(self, mode: str) -> None:
        """A schedule-free optimizer keeps other weights in the model for training than for use."""
        self._call(mode)

    def _call(self, method: str, *arguments: Any) -> Any:
        state = self.optimizer.state
        with self._moving_weights() as stand_ins, standing_in(self.groups, state, stand_ins):
            return getattr(self.optimizer, method)(*arguments)

    def _step_stand_ins(self, stand_ins: dict[Tensor, Tensor], gradients: Gradients) -> None:
        copied = [p for p, other in stand_ins.items() if other is not p and p in gradients.deferred]
        try:
            for parameter, gradient in gradients.in_fp32(copied):
                stand_ins[parameter].grad = gradient
            with standing_in(self.groups, self.optimizer.state, stand_ins):
                step_safely(self.optimizer, self._is_uniform)
        finally:
            for parameter in copied:
                stand_ins[parameter].grad = None

    @contextmanager
    def _moving_weights(self) -> Iterator[dict[Tensor, Tensor]]:
        """Yields the tensors for the class to move, and then brings every rank's model there."""
        self._masters.follow_model(self.owned)
        yield self._stand_ins()
        if self.sharding and self._recipe.averaging:
            self.sharding.broadcast(instead=self._masters.copies)
            self._masters.write_model(self.parameters)
            return
        self._masters.write_model(self.owned)
        if self.sharding:
            self.sharding.broadcast(instead={})

    def _stand_ins(self) -> dict[Tensor, Tensor]:
        """STOCHASTIC's are left out, since they exist for one batch at a time."""
        skips_halves = self._recipe.half_precision == "STOCHASTIC"
        kept = (p for p in self.owned if not (skips_halves and is_half(p)))
        return {parameter: self._masters.copies.get(parameter, parameter) for parameter in kept}

    def _try_compiler(self) -> None:
        """Now, so that a missing compiler does not end the run in the middle of an update."""
        try:
            for device in {p.device for p in self.parameters if not p.is_meta}:
                try_compiler(device)
        except CompileError as error:
            help = "it needs a C++ compiler on a CPU, and Triton on a GPU; or remove `compile`"
            span = self._recipe.at("dense_optimizer", "compile")
            raise mistake("unsupported", str(error), help, span) from error

    def _keep_masters(self) -> None:
        if self._recipe.half_precision == "MASTER_WEIGHTS":
            # Every rank averages every copy.
            self._masters.keep(self.parameters if self._recipe.averaging else self.owned)

    def _facts_of(self, parameter: Tensor) -> ParameterFacts:
        return facts_of(parameter, (self._names[parameter],)).as_optimized(self._recipe.widens)

    def _make_alone(self, like: Tensor, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        group = copy.deepcopy(self._own_options[like]) | {"params": parameters}
        return self._cls([group], **self._arguments)


def measure_plugin_state(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
    cls, options = dense_class(base), _differences(base, rule.settings)
    return plugin_state.measure(
        lambda parameters: cls([{**options, "params": parameters}], **_arguments(base)),
        parameter.shape,
        dtype_named(parameter.dtype),
    )


def _arguments(base: Rule) -> dict[str, Any]:
    return {"lr": base.lr, **base.spec.options(base.settings)}


def _differences(base: Rule, settings: Settings) -> dict[str, Any]:
    """A group holds only these, since a plugin's other arguments may be no options at all."""
    shared, own = base.spec.options(base.settings), base.spec.options(settings)
    return {key: value for key, value in own.items() if key not in shared or shared[key] != value}
