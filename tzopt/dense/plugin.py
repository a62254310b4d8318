"""The adaptor for a `custom_optimizer`, whose needs are learnt from scratch instances."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.catalog.optimizer import Shape
from tzopt.dense.instance import DenseInstance, arguments_of, options_for_group
from tzopt.diagnostics import Report, listing
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import ParamGroup, options_of
from tzopt.model.tensors import dtype_named, map_tensors, plain_copy, unpacked
from tzopt.plan.facts import ParameterFacts
from tzopt.plugins import state as plugin_state
from tzopt.plugins import trials
from tzopt.plugins.optimizers import dense_class, group_options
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

    def _add_later_group(self, group: LiveGroup) -> None:
        super()._add_later_group(group)
        for key, value in self._filled_in(group).items():
            group.options.setdefault(key, value)

    def _filled_in(self, group: LiveGroup, *left_out: str) -> ParamGroup:
        """The options that its constructor gives such a group. Not every class has `defaults`."""
        first = self._first_options[group].items()
        options = {key: copy.deepcopy(value) for key, value in first if key not in left_out}
        with suppress(Exception), torch.random.fork_rng(devices=[]):  # a plugin may raise anything
            options["params"] = [trials.scratch((4, 4), torch.float32)]
            return options_of(self._cls([options], **self._arguments).param_groups[0])
        return {}

    def _options_read(self, group: LiveGroup) -> set[str]:
        known = {*self.optimizer.defaults, *group_options(self._cls, self._arguments)}
        if others := self._first_options[group].keys() - known - {"lr"}:
            known.update(self._filled_in(group, *others))
        return known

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
        span = base.written.optimizer.at("params")
        if {"use_muon", "adamw_lr"} <= self._arguments.keys():
            help = "give AdamW's parameters a rule with `use_muon=False` and their own `lr`"
            report.add("no-effect", span, "each group has its `lr`, so `adamw_lr` is unused", help)
        if classes := plugin_state.classes_in(map(self.sketch, self._group_of)):
            report.add(
                "object-in-state",
                base.written.optimizer.at("type"),
                f"the state of `{name}` holds {listing(classes)}, which a default load refuses",
                "pass `weights_only=False` to each save and load. Where a host does the loading, "
                "give those classes to `torch.serialization.add_safe_globals` before `build`",
            )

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

    def sketch(self, parameter: Tensor, shape: Shape | None = None) -> Entry:
        """The form of its state for a parameter, or for one like it but for the shape."""
        group, shape = self._group_of[parameter], shape or tuple(parameter.shape)
        dtype = self._moment_dtype(parameter)
        if (key := (group, shape, dtype)) not in self._sketches:
            sketched = plugin_state.sketch(partial(self._make_alone, group), shape, dtype)
            self._sketches[key] = sketched or {}
        return self._sketches[key]

    def sketch_like(self, parameter: Tensor, state: Entry) -> Entry:
        """The form that another run's `state` should have.

        A class that quantizes its state spares small parameters, and takes that form for any.
        Trainer has bitsandbytes keep it for embeddings.
        """
        usual = self.sketch(parameter)
        if state.keys() >= usual.keys():
            return usual
        small = self.sketch(parameter, shape := (2,) * parameter.dim())
        if small.keys() != state.keys():
            return usual
        whole = torch.empty(parameter.shape, device="meta")
        return dict(map_tensors(lambda like: whole if like.shape == shape else like, small))

    def state_keys(self, parameter: Tensor) -> list[str]:
        return sorted(self.sketch(parameter))

    def reset(self, parameter: Tensor) -> None:
        if not self._constructor_makes_state:
            super().reset(parameter)
            return
        twin = nn.Parameter(plain_copy(parameter, self._moment_dtype(parameter)))
        self.set_state(parameter, self._make_alone(self._group_of[parameter], [twin]).state[twin])

    def _after_first_step(self, parameters: list[Tensor]) -> None:
        """Its state stays as it has made it."""

    def _dtype_for(self, parameter: Tensor, state: Tensor) -> torch.dtype:
        return state.dtype

    def _zeros(self, parameter: Tensor) -> Entry:
        return plugin_state.placeholder(self.sketch(parameter), unpacked(parameter))

    def _make_alone(self, like: LiveGroup, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        group = copy.deepcopy(self._first_options[like]) | {"params": parameters}
        return self._cls([group], **self._arguments)


def measure_plugin_state(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
    cls = dense_class(base)
    options = options_for_group(cls, base, rule.settings)
    return plugin_state.measure(
        lambda parameters: cls([{**options, "params": parameters}], **arguments_of(base)),
        parameter.shape,
        dtype_named(parameter.dtype),
    )
