"""The adaptor for a `custom_optimizer`, whose needs are learnt from scratch instances."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.dense.instance import DenseInstance, arguments_of, differences
from tzopt.diagnostics import Report
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import ParamGroup
from tzopt.model.tensors import dtype_named, map_tensors
from tzopt.plan.facts import ParameterFacts
from tzopt.plugins import state as plugin_state
from tzopt.plugins import trials
from tzopt.plugins.optimizers import dense_class
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.snapshot import Entry


class PluginInstance(DenseInstance):
    steps_in_batches = False  # it may look at all its gradients together

    def __init__(self, base: Rule, recipe: Recipe) -> None:
        super().__init__(base, recipe)
        self._sketches: dict[tuple[Any, ...], Entry] = {}
        self._first_attributes: dict[str, Any] = {}
        self._constructor_makes_state = False

    def _add_groups(self, groups: list[LiveGroup], stand_ins: Mapping[Tensor, Tensor]) -> None:
        for rule in (group.planned.rule for group in groups):
            if rule.origin is Origin.RULE:
                dense_class(rule)  # which holds the rule's settings against its arguments
        is_first = not self.groups
        super()._add_groups(groups, stand_ins)
        if is_first:
            self.closure_use = trials.closure_use(partial(self._make_alone, groups[0]))

    def _construct(self, groups: list[ParamGroup]) -> None:
        super()._construct(groups)
        self._first_attributes = plugin_state.plain_attributes(self.optimizer)
        self._constructor_makes_state = bool(self.optimizer.state)

    def review(self, report: Report) -> None:
        super().review(report)
        base, name = self.base, self._cls.__name__
        rate = float(self.optimizer.defaults.get("lr", base.lr))
        if not math.isclose(rate, base.lr, rel_tol=1e-6):
            message = f"`{name}` would turn this `lr` into {rate:g}, but its groups get it as it is"
            help = "turn that off in `params`, and write the rate that you mean"
            report.add("changed-meaning", base.written.optimizer.at("lr"), message, help)

    @property
    def couples_parameters(self) -> bool:
        return trials.couples(partial(self._make_alone, self.groups[0]))

    @property
    def argument_names(self) -> set[str]:
        return set(inspect.signature(self._cls).parameters)

    @property
    def has_inner_state(self) -> bool:
        held = vars(self.optimizer).values()
        inner = (other for other in held if isinstance(other, torch.optim.Optimizer))
        return any(other.state and other.state is not self.optimizer.state for other in inner)

    def loose_state(self) -> dict[str, Any]:
        """What it keeps for no parameter: tensors in its attributes, and entries under a name."""
        held: Any = vars(self.optimizer).items()
        state: Any = self.optimizer.state.items()
        found = {
            "attributes": {name: value for name, value in held if type(value) is Tensor},
            "state": {key: value for key, value in state if isinstance(key, str)},
        }
        return dict(map_tensors(Tensor.cpu, found)) if any(found.values()) else {}

    def set_loose_state(self, saved: Mapping[str, Any]) -> None:
        holders: dict[str, Any] = {
            "attributes": vars(self.optimizer),
            "state": self.optimizer.state,
        }
        for kind, values in copy.deepcopy(saved).items():
            for key, value in values.items():
                like = holders[kind].get(key)
                device = (like if isinstance(like, Tensor) else next(iter(self._group_of))).device
                holders[kind][key] = map_tensors(partial(Tensor.to, device=device), value)

    def changed_attributes(self) -> dict[str, Any]:
        """Some count their steps in an attribute, which no state dict has."""
        now = plugin_state.plain_attributes(self.optimizer).items()
        return {name: value for name, value in now if self._first_attributes.get(name) != value}

    def set_attributes(self, changed: Mapping[str, Any]) -> None:
        vars(self.optimizer).update(self._first_attributes, **changed)

    def sketch(self, parameter: Tensor) -> Entry:
        """The form of its state for a parameter."""
        group, shape = self._group_of[parameter], tuple(parameter.shape)
        dtype = self._moment_dtype(parameter)
        if (key := (group, shape, dtype)) not in self._sketches:
            sketched = plugin_state.sketch(partial(self._make_alone, group), shape, dtype)
            self._sketches[key] = sketched or {}
        return self._sketches[key]

    def state_keys(self, parameter: Tensor) -> list[str]:
        return sorted(self.sketch(parameter))

    def reset(self, parameter: Tensor) -> None:
        if not self._constructor_makes_state:
            super().reset(parameter)
            return
        twin = nn.Parameter(parameter.detach().to(self._moment_dtype(parameter)))
        self.set_state(parameter, self._make_alone(self._group_of[parameter], [twin]).state[twin])

    def _after_first_step(self, parameters: list[Tensor]) -> None:
        """Its state stays as it has made it."""

    def _dtype_for(self, parameter: Tensor, state: Tensor) -> torch.dtype:
        return state.dtype

    def _zeros(self, parameter: Tensor) -> Entry:
        return plugin_state.placeholder(self.sketch(parameter), parameter)

    def _make_alone(self, like: LiveGroup, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        group = copy.deepcopy(self._first_options[like]) | {"params": parameters}
        return self._cls([group], **self._arguments)


def measure_plugin_state(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
    cls, options = dense_class(base), differences(base, rule.settings)
    return plugin_state.measure(
        lambda parameters: cls([{**options, "params": parameters}], **arguments_of(base)),
        parameter.shape,
        dtype_named(parameter.dtype),
    )
