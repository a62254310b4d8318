"""The adaptor for a `custom_optimizer`, whose needs are learnt from scratch instances."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.catalog.optimizer import Shape
from tzopt.dense.instance import DenseInstance, arguments_of, options_for_group
from tzopt.diagnostics import Report, listing, nearest
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import ParamGroup, options_of
from tzopt.model.tensors import (
    dtype_named,
    is_dtensor,
    is_packed,
    local,
    map_tensors,
    plain_copy,
    unpacked,
)
from tzopt.plan.facts import ParameterFacts
from tzopt.plugins import state as plugin_state
from tzopt.plugins import trials
from tzopt.plugins.attributes import Attributes, Changes, optimizers_in, replace_in_attributes
from tzopt.plugins.objects import Classes, Flattened, restored
from tzopt.plugins.optimizers import dense_class, group_options, swallowed
from tzopt.plugins.overrides import pass_on_overrides, takes_overrides
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.snapshot import Entry, SavedGroup, Snapshot

_WHOLE, _BY_PARAMETER = "plugins", "plugins_by_parameter"


class PluginInstance(DenseInstance):
    _attributes: Attributes

    def __init__(self, base: Rule, recipe: Recipe) -> None:
        super().__init__(base, recipe)
        self._sketches: dict[tuple[Any, ...], Entry] = {}
        self._classes: Classes = {}
        self._constructor_makes_state = False
        self._known_as: dict[Tensor, Tensor] = {}
        """For each parameter, the tensor by which the class's attributes know it."""

    def follow_model(self, successors: Mapping[Tensor, Tensor]) -> None:
        self._known_as = {successors.get(p, p): known for p, known in self._known_as.items()}

    def train(
        self,
        groups: list[LiveGroup],
        owned: list[Tensor],
        stand_ins: Mapping[Tensor, Tensor],
        names: Mapping[Tensor, str],
    ) -> None:
        for parameter in self._known_as.keys() - stand_ins.keys():
            self._attributes.gone.add(id(self._known_as.pop(parameter)))
        super().train(groups, owned, stand_ins, names)
        self._introduce(stand_ins)

    def _introduce(self, stand_ins: Mapping[Tensor, Tensor]) -> None:
        """Each takes the place of its parameter's last one, and gets marks such as `p.lr_mul`."""
        moves = {}
        for parameter, stand_in in stand_ins.items():
            vars(stand_in).update(vars(parameter))
            if (known := self._known_as.get(parameter, stand_in)) is not stand_in:
                moves[id(known)] = stand_in
        if moves:
            replace_in_attributes(self.optimizer, moves)
        self._known_as |= stand_ins

    def _add_groups(self, groups: list[LiveGroup], stand_ins: Mapping[Tensor, Tensor]) -> None:
        for rule in (group.planned.rule for group in groups):
            if rule.origin is Origin.RULE:
                dense_class(rule)  # which holds the rule's settings against its arguments
        is_first = not self.groups
        self._introduce(stand_ins)
        super()._add_groups(groups, stand_ins)
        if is_first:
            self._constructor_makes_state = bool(self.optimizer.state)
            self.closure_use = trials.closure_use(self._maker(groups[0]))
            twin = trials.twin(self._maker(groups[0]))
            self._attributes = Attributes(self.optimizer, twin, self._classes)
        else:
            for group in groups:
                for key, value in self._filled_in(group).items():
                    group.options.setdefault(key, value)
        for parameter in self._group_of:
            self.sketch(parameter)  # which learns the classes in its state

    def _maker(self, like: LiveGroup, *left_out: str) -> trials.Make:
        """For scratch instances with one such group."""
        options = {k: value for k, value in self._first_options[like].items() if k not in left_out}
        return partial(trials.make_alone, self._cls, self._arguments, options)

    def _filled_in(self, group: LiveGroup, *left_out: str) -> ParamGroup:
        """The options that its constructor gives such a group. Not every class has `defaults`."""
        twin = trials.twin(self._maker(group, *left_out))
        return options_of(twin.param_groups[0]) if twin else {}

    def _options_read(self, group: LiveGroup) -> set[str]:
        known = {*self.optimizer.defaults, *group_options(self._cls, self._arguments)}
        if others := self._first_options[group].keys() - known - {"lr"}:
            known.update(self._filled_in(group, *others))
        return known

    def review(self, report: Report) -> None:
        super().review(report)
        base, name = self.base, self._cls.__name__
        rate = float(self.optimizer.defaults.get("lr", base.lr))
        if not math.isclose(rate, base.lr, rel_tol=1e-6):
            message = f"`{name}` would turn this `lr` into {rate:g}, but its groups get it as it is"
            help = "turn that off in `params`, and write the rate that you mean"
            report.add("changed-meaning", base.written.optimizer.at("lr"), message, help)
        span = base.written.optimizer.at("params")
        if unread := swallowed(self.optimizer, self._arguments):
            near = nearest(unread[0], self.argument_names)
            help = f"did you mean `{near[0]}`?" if near else "remove it"
            report.add("no-effect", span, f"`{name}` ignores {listing(unread)}", help)
        if {"use_muon", "adamw_lr"} <= self._arguments.keys():
            help = "give AdamW's parameters a rule with `use_muon=False` and their own `lr`"
            report.add("no-effect", span, "each group has its `lr`, so `adamw_lr` is unused", help)
        state = [*map(self.sketch, self._group_of), *map(options_of, self.optimizer.param_groups)]
        if kinds := sorted(Flattened(state, self._classes).obstacles):
            report.add(
                "object-in-state",
                base.written.optimizer.at("type"),
                f"the state of `{name}` holds a {listing(kinds)}, which a default save refuses",
                "pass `weights_only=False` to each save and load",
            )

    @property
    def couples_parameters(self) -> bool:
        return trials.couples(self._maker(self.groups[0]))

    @property
    def argument_names(self) -> set[str]:
        return set(inspect.signature(self._cls).parameters)

    @contextmanager
    def _showing(self, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
        self._introduce(stand_ins)
        try:
            with super()._showing(stand_ins):
                for optimizer in filter(takes_overrides, optimizers_in(self.optimizer).values()):
                    pass_on_overrides(optimizer, {new: old for old, new in stand_ins.items()})
                yield
        finally:  # a plain copy lasts for one step
            self._introduce({weight: weight for weight in self.packed})

    def flattened(self, value: Any) -> Any:
        return Flattened(value, self._classes).value

    def set_state(self, parameter: Tensor, entry: Entry) -> None:
        super().set_state(parameter, entry)
        entry.update({key: restored(value, self._classes) for key, value in entry.items()})

    def _conformed(self, parameter: Tensor, dtype: torch.dtype, state: Tensor) -> Tensor:
        """Its state keeps the dtype that it has given it."""
        if is_packed(local(state)):
            return state
        return super()._conformed(parameter, state.dtype, state)

    def save_rest(
        self, snapshot: Snapshot, groups: list[SavedGroup], stand_ins: Mapping[Tensor, Tensor]
    ) -> None:
        """All but its parameters' state. `groups` are its own in the snapshot."""
        changes = self._attributes.changes(stand_ins)
        if changes.lost:
            name = type(self.optimizer).__name__
            message = f"`{name}` has state in {listing(changes.lost)}, in a form that is not saved"
            self._recipe.warn("lost-state", message, "let it keep them in `self.state`")
        numbers = {k: value for k, value in changes.whole.items() if type(value) in (int, float)}
        others = {k: value for k, value in changes.whole.items() if k not in numbers}
        for saved in groups:
            saved.options = {key: self.flattened(value) for key, value in saved.options.items()}
            saved.values |= {"attributes": numbers, "lost_attributes": changes.lost}
            if saved.parameters and others:
                snapshot.tensors.setdefault(_WHOLE, {})[saved.parameters[0]] = others
        for parameter, stand_in in stand_ins.items():
            if items := changes.by_parameter.get(stand_in):
                snapshot.tensors.setdefault(_BY_PARAMETER, {})[self.names[parameter]] = items

    def check_rest(self, snapshot: Snapshot) -> None:
        if (saved := self._saved_group(snapshot)) and (lost := saved.values.get("lost_attributes")):
            message = f"`{self._cls.__name__}` would resume without its {listing(lost)}"
            self._recipe.warn("changes-result", message, "no checkpoint holds that")

    def _saved_group(self, snapshot: Snapshot) -> SavedGroup | None:
        names = (self.names[parameter] for parameter in self._group_of)
        return snapshot.group_of(name for name in names if name not in snapshot.fresh)

    def load_rest(self, snapshot: Snapshot, stand_ins: Mapping[Tensor, Tensor]) -> None:
        names = {p: self.names[p] for p in self._group_of if self.names[p] not in snapshot.fresh}
        for group in self.groups:  # for `Schedules`, which comes later
            if saved := snapshot.group_of(self.names[p] for p in group.parameters):
                saved.options = restored(saved.options, self._classes)
        whole = {}
        if saved := self._saved_group(snapshot):
            others = snapshot.tensors.get(_WHOLE, {}).get(saved.parameters[0], {})
            whole = saved.values.get("attributes", {}) | others
        items = snapshot.tensors.get(_BY_PARAMETER, {})
        by_parameter = {stand_ins[p]: items[names[p]] for p in stand_ins if names.get(p) in items}
        self._attributes.restore(Changes(whole, by_parameter, []), stand_ins)

    def sketch(self, parameter: Tensor, shape: Shape | None = None) -> Entry:
        """The form of its state for a parameter, or for one like it but for the shape."""
        group, shape = self._group_of[parameter], shape or tuple(parameter.shape)
        dtype = self._moment_dtype(parameter)
        if (key := (group, shape, dtype)) not in self._sketches:
            make = self._maker(group)
            self._sketches[key] = plugin_state.sketch(make, shape, dtype, self._classes) or {}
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
        self.set_state(parameter, self._maker(self._group_of[parameter])([twin]).state[twin])

    def _zeros(self, parameter: Tensor) -> Entry:
        sketched = self.sketch(parameter)
        packed = [key for key, value in sketched.items() if is_packed(value)]
        if not (packed and is_dtensor(parameter)):
            return plugin_state.placeholder(sketched, unpacked(parameter))
        # The class packs each shard, where the sketch is of the whole.
        twin = nn.Parameter(torch.zeros_like(parameter, dtype=self._moment_dtype(parameter)))
        twin.grad = torch.zeros_like(twin)
        with trials.on_trial(self._maker(self._group_of[parameter]), [twin]) as trial:
            trial.step()
        rest = {key: value for key, value in sketched.items() if key not in packed}
        return {**trial.state[twin], **plugin_state.placeholder(rest, parameter)}


def measure_plugin_state(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
    cls = dense_class(base)
    options = options_for_group(cls, base, rule.settings)
    make = partial(trials.make_alone, cls, arguments_of(base), options)
    return plugin_state.measure(make, parameter.shape, dtype_named(parameter.dtype))
