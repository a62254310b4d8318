"""One torch optimizer, whose state exists from the start and follows its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.algorithms.parameterwise import ParameterwiseOptimizer
from tzopt.catalog.optimizer import Settings
from tzopt.diagnostics import Report, listing, mistake
from tzopt.model.shards import has_ranks, is_dtensor
from tzopt.plan.facts import ParameterFacts
from tzopt.plan.plan import Instance
from tzopt.plugins import state as plugin_state
from tzopt.plugins.optimizers import construct, dense_class
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.runtime.groups import NOT_OPTIONS, ParamGroup, options_of
from tzopt.stateful import Entry

_COUNTS = ("step", "mu_product")


class DenseInstance:
    def __init__(
        self, planned: Instance, groups: list[ParamGroup], recipe: Recipe, report: Report
    ) -> None:
        base = planned.base
        self.groups, self.spec = groups, base.dense_spec
        self._cls, self._arguments = dense_class(base), _arguments(base)
        for own, group in zip(planned.groups, groups, strict=True):
            group |= _differences(base, own.settings)
        self._own_options = [options_of(group) for group in groups]
        if recipe.shards_state:
            self._whole = self._shard_state(base, recipe)
            self.local: torch.optim.Optimizer = self._whole.optim
            """The object that holds this rank's state."""
        else:
            self._whole = self.local = construct(base, self._cls, groups, self._arguments)
        for own, group in zip(planned.groups, groups, strict=True):
            if unread := sorted(
                group.keys() - {*self.local.defaults, *NOT_OPTIONS, *self._arguments}
            ):
                message = f"`{self._cls.__name__}` ignores {listing(unread)} in `{own.name}`"
                report.add("no-effect", own.rule.written.rule.at(unread[0]), message, "remove it")
            for key, value in self.local.defaults.items():
                group.setdefault(key, value)
        self._index = {p: index for index, group in enumerate(groups) for p in group["params"]}
        self._sketches: dict[tuple[Any, ...], Entry] = {}
        self._devices: list[torch.device] = []
        self._is_made_by_class = self.spec.is_plugin and bool(self.local.state)
        self.starts_lazily = any(self.spec.starts_lazily(g.settings) for g in planned.groups)
        self.unstarted: set[nn.Parameter] = set()
        """Only the class's first step can make their state. A checkpoint needs its form from the
        start, so until then they have zeros of that form, which the class never sees."""
        if not self._is_made_by_class:
            for parameter in self.owned():
                self.reset(parameter)

    @property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self._cls.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def owned(self) -> Iterator[nn.Parameter]:
        """The parameters whose state is on this rank."""
        return (parameter for group in self.local.param_groups for parameter in group["params"])

    def reset(self, parameter: nn.Parameter) -> None:
        """Give a parameter the state that a run starts with."""
        if self._is_made_by_class:
            self.local.state[parameter] = self._alone(parameter, parameter).state[parameter]
            return
        self.local.state[parameter] = self._zeros(parameter)
        if self.starts_lazily:
            self.unstarted.add(parameter)

    def sketch(self, parameter: nn.Parameter) -> Entry:
        """The form of a plugin's state for a parameter, on whichever rank that is."""
        shape, dtype = tuple(parameter.shape), parameter.dtype
        if (key := (self._index[parameter], shape, dtype)) not in self._sketches:
            sketched = plugin_state.sketch(lambda p: self._alone(p, parameter), shape, dtype)
            self._sketches[key] = sketched or {}
        return self._sketches[key]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # Hosts move and convert the model after the build, which lazy state would never notice.
        devices = [group["params"][0].device for group in self.groups]
        if devices != self._devices:
            self._devices = devices
            for parameter in self.owned():
                self.conform(parameter)
        for parameter in [p for p in self.unstarted if closure or p.grad is not None]:
            self.unstarted.remove(parameter)
            del self.local.state[parameter]
        return self._whole.step(closure) if closure else self._whole.step()

    def conform(self, parameter: nn.Parameter) -> None:
        """Give a parameter's state the device, dtype and layout that its optimizer expects."""
        entry, group = self.local.state[parameter], self.groups[self._index[parameter]]
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for key, value in entry.items():
            if key in _COUNTS and isinstance(value, Tensor):
                entry[key] = value.to("cpu" if counts_on_host else parameter.device)
            else:
                entry[key] = plugin_state.map_tensors(lambda t: self._like(parameter, t), value)

    def _like(self, parameter: Tensor, state: Tensor) -> Tensor:
        dtype = state.dtype if self.spec.is_plugin else parameter.dtype
        if self.spec.state_is_fp32:
            dtype = torch.promote_types(dtype, torch.float32)
        is_permuted = state.shape == parameter.shape and state.stride() != parameter.stride()
        if is_permuted and not is_dtensor(parameter):  # fused kernels ignore strides
            return torch.empty_like(parameter, dtype=dtype).copy_(state)
        return state.to(parameter.device, dtype)

    def _alone(self, parameter: nn.Parameter, like: nn.Parameter) -> torch.optim.Optimizer:
        """An instance for one parameter, with the options of the group that `like` is in."""
        options = self._own_options[self._index[like]]
        return self._cls([{**options, "params": [parameter]}], **self._arguments)

    def _zeros(self, parameter: nn.Parameter) -> Entry:
        group = self.groups[self._index[parameter]]
        if self.spec.is_plugin:
            return plugin_state.placeholder(self.sketch(parameter), parameter)
        if isinstance(self.local, ParameterwiseOptimizer):
            return self.local.initial_state(parameter, group)
        entry = {"step": torch.zeros((), dtype=torch.float32)} if self.spec.step_bytes else {}
        start = group.get("initial_accumulator_value", 0)
        return entry | {
            key: torch.full_like(parameter, start) for key in self.spec.state(group, ())
        }

    def _shard_state(self, base: Rule, recipe: Recipe) -> Any:
        span = recipe.at("dense_optimizer", "enable_state_sharding")
        if not has_ranks():
            help = "call `torch.distributed.init_process_group` before `tzopt.build`, or remove it"
            raise mistake(
                "wrong-order", "`enable_state_sharding` needs a process group", help, span
            )
        if any(is_dtensor(parameter) for group in self.groups for parameter in group["params"]):
            help = "remove `enable_state_sharding`"
            raise mistake("conflict", "FSDP shards the state already", help, span)
        from torch.distributed.optim import ZeroRedundancyOptimizer

        arguments = {"optimizer_class": self._cls, **self._arguments}
        return construct(base, ZeroRedundancyOptimizer, self.groups, arguments)


def measure_plugin_state(base: Rule, rule: Rule, parameter: ParameterFacts) -> int | None:
    cls, options = dense_class(base), _differences(base, rule.settings)
    dtype = getattr(torch, parameter.dtype.removeprefix("torch."))
    return plugin_state.measure(
        lambda p: cls([{**options, "params": [p]}], **_arguments(base)), parameter.shape, dtype
    )


def _arguments(base: Rule) -> dict[str, Any]:
    return {"lr": base.lr, **base.spec.options(base.settings)}


def _differences(base: Rule, settings: Settings) -> dict[str, Any]:
    """A group holds only these, since a plugin's other arguments may be no options at all."""
    shared, own = base.spec.options(base.settings), base.spec.options(settings)
    return {key: value for key, value in own.items() if key not in shared or shared[key] != value}
