"""A dense optimizer's state: it exists from the start, and follows its parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.algorithms.formula_optimizer import FormulaOptimizer
from tzopt.catalog.dense import DenseSpec
from tzopt.model.shards import dtype_named, is_dtensor
from tzopt.plugins import state as plugin_state
from tzopt.runtime.groups import ParamGroup
from tzopt.stateful import Entry

_COUNTS = ("step", "mu_product")


class Moments:
    """Hosts and checkpoints need the state before the first step, which is when torch makes it."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        spec: DenseSpec,
        group_of: Mapping[Tensor, ParamGroup],
        half_precision: str | None,
        starts_lazily: bool,
        make_alone: Callable[[Tensor, list[nn.Parameter]], torch.optim.Optimizer],
    ) -> None:
        """`make_alone(like, parameters)` is a scratch instance with the options that `like` has."""
        self._optimizer, self._spec, self._group_of = optimizer, spec, group_of
        self._half_precision, self._make_alone = half_precision, make_alone
        self._switched_on = {
            id(group): {key: group[key] for key in spec.optional_moments.values() if group.get(key)}
            for group in optimizer.param_groups
        }
        """As at the build, since a curve may take such a setting through 0."""
        self._sketches: dict[tuple[Any, ...], Entry] = {}
        self.is_made_by_class = spec.is_plugin and bool(optimizer.state)
        self.starts_lazily = starts_lazily
        self.placeholders: dict[Tensor, Entry] = {}
        """Zeros in the form of state that only a first step can make. The class never sees them."""

    def __getitem__(self, parameter: Tensor) -> Entry:
        if parameter in self.placeholders:
            return self.placeholders[parameter]
        entry: Entry = self._optimizer.state[parameter]
        return entry

    def __setitem__(self, parameter: Tensor, entry: Entry) -> None:
        self.placeholders.pop(parameter, None)
        self._optimizer.state[parameter] = entry
        self.conform(parameter)

    def reset(self, parameter: Tensor) -> None:
        """Give a parameter the state that a run starts with."""
        self._optimizer.state.pop(parameter, None)
        self.placeholders.pop(parameter, None)
        if self.is_made_by_class:
            twin = nn.Parameter(parameter.detach().to(self._dtype(parameter)))
            self[parameter] = self._make_alone(parameter, [twin]).state[twin]
        elif self.starts_lazily:
            self.placeholders[parameter] = self._zeros(parameter)
        else:
            self[parameter] = self._zeros(parameter)

    @contextmanager
    def starting(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Around a step of these parameters, in which the class makes the state that they lack."""
        starters = [parameter for parameter in self.placeholders if parameter in parameters]
        try:
            for parameter in starters:
                del self.placeholders[parameter]
                self._optimizer.state.pop(parameter, None)
            yield
        except BaseException:
            for parameter in starters:  # it may be half made
                self.reset(parameter)
            raise
        for parameter in starters:
            if not self._spec.is_plugin:
                self.conform(parameter)

    def sketch(self, parameter: Tensor) -> Entry:
        """The form of a plugin's state for a parameter, on whichever rank that is."""
        shape, dtype = tuple(parameter.shape), self._dtype(parameter)
        if (key := (self._group_of[parameter]["name"], shape, dtype)) not in self._sketches:
            sketched = plugin_state.sketch(partial(self._make_alone, parameter), shape, dtype)
            self._sketches[key] = sketched or {}
        return self._sketches[key]

    def conform(self, parameter: Tensor) -> None:
        """Give a parameter's state the device, dtype and layout that its optimizer expects."""
        if parameter in self.placeholders:
            return self.reset(parameter)
        entry, group = self[parameter], self._group_of[parameter]
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for key, value in entry.items():
            if key in _COUNTS and isinstance(value, Tensor):
                entry[key] = value.to("cpu" if counts_on_host else parameter.device)
            else:
                entry[key] = plugin_state.map_tensors(partial(self._like, parameter), value)
        return None

    def _dtype(self, parameter: Tensor) -> torch.dtype:
        return dtype_named(self._spec.state_dtype(str(parameter.dtype), self._half_precision))

    def _like(self, parameter: Tensor, state: Tensor) -> Tensor:
        dtype = state.dtype if self._spec.is_plugin else self._dtype(parameter)
        is_permuted = state.shape == parameter.shape and state.stride() != parameter.stride()
        if is_permuted and not is_dtensor(parameter):  # fused kernels ignore strides
            return torch.empty_like(parameter, dtype=dtype).copy_(state)
        return state.to(parameter.device, dtype)

    def _zeros(self, parameter: Tensor) -> Entry:
        group = self._group_of[parameter]
        if self._spec.is_plugin:
            return plugin_state.placeholder(self.sketch(parameter), parameter)
        if isinstance(self._optimizer, FormulaOptimizer):
            return self._optimizer.initial_state(parameter, group)
        entry = {"step": torch.zeros((), dtype=torch.float32)} if self._spec.step_bytes else {}
        start, dtype = group.get("initial_accumulator_value", 0), self._dtype(parameter)
        for key in self._spec.state(group | self._switched_on[id(group)], ()):
            entry[key] = torch.full_like(parameter, start, dtype=dtype)
        return entry
