"""One torch optimizer, with its groups and its state."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tzopt.algorithms.compiled import CompileError, try_compiler
from tzopt.algorithms.formula_optimizer import FormulaOptimizer
from tzopt.catalog.optimizer import Settings
from tzopt.dense.kernels import choose_kernel, is_fused_adam, step_fused_adam, step_safely
from tzopt.dense.packed_weights import refuse_with_quantized
from tzopt.diagnostics import Report, config_error, listing
from tzopt.groups import LiveGroup
from tzopt.model.batches import wide_dtype
from tzopt.model.copying import placed_like
from tzopt.model.param_groups import NOT_OPTIONS, ParamGroup, move_state, options_of, standing_in
from tzopt.model.tensors import (
    dtype_named,
    is_packed,
    is_quantized,
    local,
    map_tensors,
    plain_copy,
    unpacked,
)
from tzopt.plugins.optimizers import OptimizerClass, construct, dense_class, group_options
from tzopt.plugins.trials import ClosureUse
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.snapshot import Entry

_COUNTS = ("step", "mu_product")


class DenseInstance:
    """Its state exists before the first step, since hosts and checkpoints need it by then."""

    optimizer: torch.optim.Optimizer
    closure_use: ClosureUse | None = None

    def __init__(self, base: Rule, recipe: Recipe) -> None:
        """Its class is constructed with the settings of `base`, in the first `train`."""
        self.base, self.spec, self._recipe = base, base.dense_spec, recipe
        self._cls, self._arguments = dense_class(base), arguments_of(base)
        self.groups: list[LiveGroup] = []
        self.names: Mapping[Tensor, str] = {}
        self.owned: list[Tensor] = []
        """The parameters whose state is on this rank."""
        self.is_shared_out = self._is_uniform = self.starts_lazily = False
        self.placeholders: dict[Tensor, Entry] = {}
        """Zeros in the form of state that only a first step can make. The class never sees them."""
        self.packed: dict[Tensor, torch.dtype] = {}
        """The weights that it is shown plain copies of, with the dtype of those."""
        self._group_of: dict[Tensor, LiveGroup] = {}
        self._first_options: dict[LiveGroup, ParamGroup] = {}

    def train(
        self,
        groups: list[LiveGroup],
        owned: list[Tensor],
        stand_ins: Mapping[Tensor, Tensor],
        names: Mapping[Tensor, str],
    ) -> None:
        """From now on, these are its parameters. Those that it had keep their state."""
        self._group_of = {parameter: group for group in groups for parameter in group.parameters}
        packed = (p for p, stand_in in stand_ins.items() if is_packed(local(stand_in)))
        in_fp32 = self._recipe.updates_in_fp32
        self.packed = {p: wide_dtype(p) if in_fp32 else p.dtype for p in packed}
        for group in set(self.groups) - set(groups):
            self._remove_group(group)
        if added := [group for group in groups if group not in self.groups]:
            plain = {p: plain_copy(p, dtype) for p, dtype in self.packed.items()}
            self._add_groups(added, {**stand_ins, **plain})
        moves_weights = bool(self.closure_use) or hasattr(self.optimizer, "eval")
        for parameter in filter(is_quantized, self._group_of):
            rule = self._group_of[parameter].planned.rule
            refuse_with_quantized(parameter, names[parameter], rule, self._recipe, moves_weights)
        self.owned, self.names = owned, names
        self.is_shared_out = len(owned) < len(self._group_of)
        kinds = {(parameter.dtype, parameter.device) for parameter in self._group_of}
        self._is_uniform = len(kinds) == 1 and not self.spec.is_plugin
        for group in self.groups:
            choose_kernel(self.optimizer, group, names, in_fp32)
        kept = set(owned)
        for states in (self.optimizer.state, self.placeholders):
            for gone in [key for key in states if isinstance(key, Tensor) and key not in kept]:
                del states[gone]
        for parameter in owned:
            if self.optimizer.state.get(parameter):
                self.set_state(parameter, self.optimizer.state[parameter])
            else:
                self.reset(parameter)

    def _add_groups(self, groups: list[LiveGroup], stand_ins: Mapping[Tensor, Tensor]) -> None:
        for group in groups:
            group.options |= options_for_group(self._cls, self.base, group.planned.settings)
            self._first_options[group] = options_of(group.options)
            self.starts_lazily |= self.spec.starts_lazily(group.planned.settings)
        dicts = [group.options for group in groups]
        with standing_in(dicts, {}, stand_ins):
            if self.groups:
                for options in dicts:
                    self.optimizer.add_param_group(options)
            else:
                self.optimizer = construct(self.base, self._cls, dicts, self._arguments)
                self._start_compiler()
        move_state(self.optimizer.state, {new: old for old, new in stand_ins.items()})
        self.groups += groups

    def _remove_group(self, group: LiveGroup) -> None:
        dicts = self.optimizer.param_groups
        dicts[:] = [options for options in dicts if options is not group.options]
        self.groups.remove(group)
        del self._first_options[group]

    def _start_compiler(self) -> None:
        if not (self._recipe.compiles and isinstance(self.optimizer, FormulaOptimizer)):
            return
        try:  # now, so that a missing compiler does not end the run in the middle of an update
            for device in {p.device for p in self._group_of if not p.is_meta}:
                try_compiler(device)
        except CompileError as error:
            help = "it needs a C++ compiler on a CPU, and Triton on a GPU; or remove `compile`"
            span = self._recipe.at("dense_optimizer", "compile")
            raise config_error("unsupported", str(error), help, span) from error
        self.optimizer.is_compiled = True

    def review(self, report: Report) -> None:
        """What only the constructed class can tell."""
        for group, options in self._first_options.items():
            known = {*self._options_read(group), *NOT_OPTIONS, "lr"}
            if unread := sorted(options.keys() - known):
                name, span = group.planned.name, group.planned.rule.written.rule.at(unread[0])
                message = f"`{self._cls.__name__}` ignores {listing(unread)} in `{name}`"
                report.add("no-effect", span, message, "remove it")

    def _options_read(self, group: LiveGroup) -> set[str]:
        return set(self.optimizer.defaults)

    @property
    def is_elementwise(self) -> bool:
        """Whether it may be shown a part of a tensor, with that part of its state."""
        return self.spec.formula != "whole tensors" and not self.starts_lazily

    def step(self, stand_ins: Mapping[Tensor, Tensor] | None = None) -> None:
        """Update these, in the place of their parameters, or else all the parameters themselves."""
        if stand_ins is None:
            step_safely(self.optimizer, self._is_uniform)
            return
        with self._showing(stand_ins):
            step_safely(self.optimizer, self._is_uniform)

    def _showing(self, stand_ins: Mapping[Tensor, Tensor]) -> AbstractContextManager[None]:
        return standing_in(self.optimizer.param_groups, self.optimizer.state, stand_ins)

    def step_part(self, parameter: Tensor, weight: Tensor, gradient: Tensor, entry: Entry) -> None:
        """Update `weight`, which stands for a part of the parameter, with that part's state."""
        group, state = self._group_of[parameter].options, self.optimizer.state
        whole, weight.grad = state[parameter], gradient
        try:
            if is_fused_adam(self.optimizer, group):
                step_fused_adam({weight: entry}, group, [weight])
            else:
                state[parameter] = entry
                self.step({parameter: weight})
        finally:
            state[parameter], weight.grad = whole, None

    def call(self, method: str, stand_ins: Mapping[Tensor, Tensor], *arguments: Any) -> Any:
        with self._showing(stand_ins):
            return getattr(self.optimizer, method)(*arguments)

    @contextmanager
    def starting(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Around a step of these parameters, in which the class makes the state that they lack."""
        starters = [parameter for parameter in self.placeholders if parameter in parameters]
        try:
            for parameter in starters:
                del self.placeholders[parameter]
                self.optimizer.state.pop(parameter, None)
            yield
        except BaseException:
            for parameter in starters:  # it may be half made
                self.reset(parameter)
            raise
        if not self.spec.is_plugin:  # whose state stays as it has made it
            for parameter in starters:
                self.set_state(parameter, self.state_of(parameter))

    def state_of(self, parameter: Tensor) -> Entry:
        if parameter in self.placeholders:
            return self.placeholders[parameter]
        entry: Entry = self.optimizer.state[parameter]
        return entry

    def set_state(self, parameter: Tensor, entry: Entry) -> None:
        """It gets the device, dtype and layout that the optimizer expects."""
        options = self._group_of[parameter].options
        counts_on_host = not (options.get("fused") or options.get("capturable"))
        conformed = partial(self._conformed, parameter, self._moment_dtype(parameter))
        for key, value in entry.items():
            if key in _COUNTS and isinstance(value, Tensor):
                entry[key] = value.to("cpu" if counts_on_host else parameter.device)
            else:
                entry[key] = map_tensors(conformed, value)
        self.placeholders.pop(parameter, None)
        self.optimizer.state[parameter] = entry

    def flattened(self, value: Any) -> Any:
        """A value of its state, as a checkpoint holds it. `set_state` takes that form too."""
        return value

    def reset(self, parameter: Tensor) -> None:
        """Give a parameter the state that a run starts with."""
        self.optimizer.state.pop(parameter, None)
        self.placeholders.pop(parameter, None)
        if self.starts_lazily:
            self.placeholders[parameter] = self._zeros(parameter)
        else:
            self.set_state(parameter, self._zeros(parameter))

    def state_keys(self, parameter: Tensor) -> list[str]:
        """What decides whether another run's state fits, on whichever rank this one's is."""
        settings = self._group_of[parameter].planned.rule.settings
        return self.spec.state_keys(settings, tuple(parameter.shape))

    def _moment_dtype(self, parameter: Tensor) -> torch.dtype:
        return dtype_named(self.spec.state_dtype(str(parameter.dtype), self._recipe.half_precision))

    def _conformed(self, parameter: Tensor, dtype: torch.dtype, state: Tensor) -> Tensor:
        if state.shape == parameter.shape:  # fused kernels ignore strides
            return placed_like(state, parameter, dtype)
        return state.to(parameter.device, dtype)

    def _zeros(self, parameter: Tensor) -> Entry:
        group, parameter = self._group_of[parameter], unpacked(parameter)
        if isinstance(self.optimizer, FormulaOptimizer):
            return self.optimizer.initial_state(parameter, group.options)
        entry = {"step": torch.zeros((), dtype=torch.float32)} if self.spec.step_bytes else {}
        start = group.options.get("initial_accumulator_value", 0)
        start *= 1 + 1j if parameter.is_complex() else 1
        # By the config too, since a curve may take a momentum through 0.
        keys = self.spec.state(group.planned.rule.settings, ()) | self.spec.state(group.options, ())
        dtype = self._moment_dtype(parameter)
        return entry | {key: torch.full_like(parameter, start, dtype=dtype) for key in keys}


def arguments_of(base: Rule) -> dict[str, Any]:
    return {"lr": base.lr, **base.spec.options(base.settings)}


def options_for_group(cls: OptimizerClass, base: Rule, settings: Settings) -> dict[str, Any]:
    """Not all that it has in common with `base`: a plugin's arguments may be no options at all."""
    shared, options = base.spec.options(base.settings), base.spec.options(settings)
    own = {k: value for k, value in options.items() if k not in shared or shared[k] != value}
    return group_options(cls, shared) | own if base.spec.is_plugin else own
