"""One torch optimizer, whose state exists from the start and follows its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzopt.config.diagnostics import ConfigError, listing, warn
from tzopt.plan import catalog
from tzopt.plan.rules import Rule
from tzopt.plugins import construct, dense_class_and_kwargs
from tzopt.runtime import plugin_state
from tzopt.runtime.plugin_state import Entry
from tzopt.runtime.rates import NOT_OPTIONS, Group, options_of
from tzopt.runtime.survey import is_distributed

_COUNTS = ("step", "mu_product")


class Engine:
    def __init__(self, base: Rule, groups: list[Group], sharded: bool) -> None:
        """The class is constructed with the settings of `base`; each group has its differences."""
        self.groups, self._row = groups, catalog.DENSE.get(base.optimizer or "")
        self.is_custom = self._row is None
        self._cls, self._kwargs = cls, kwargs = class_and_kwargs(base)
        self._own_options = [options_of(group) for group in groups]
        self.needs_closure = _needs_closure(cls)
        if sharded:
            self._whole = _shard_state(cls, groups, kwargs)
            self.local = self._whole.optim
        else:
            self._whole = self.local = construct(cls, groups, kwargs)
        for group in groups:
            if unread := group.keys() - {*self.local.defaults, *NOT_OPTIONS, *kwargs}:
                warn(f"`{cls.__name__}` ignores {listing(sorted(unread))} in `{group['name']}`")
            for key, value in self.local.defaults.items():
                group.setdefault(key, value)
        self._index = {p: index for index, group in enumerate(groups) for p in group["params"]}
        self._sketches: dict[tuple[Any, ...], Entry] = {}
        self._devices: list[torch.device] = []
        self._is_made_by_class = self.is_custom and bool(self.local.state)
        # Zeros are the wrong start for a dampened momentum, and a scheduler may turn one on.
        self.starts_lazily = self.is_custom or any(
            group.get("dampening") or group.get("momentum") == 0
            for group in (groups if base.optimizer == "sgd" else ())
        )
        self.unstarted: set[nn.Parameter] = set()
        """Parameters whose state only the class can start. Until it has, zeros stand in."""
        for parameter in () if self._is_made_by_class else self.owned():
            self.reset(parameter)

    def owned(self) -> Iterator[nn.Parameter]:
        """The parameters whose state is on this rank."""
        return (parameter for group in self.local.param_groups for parameter in group["params"])

    def reset(self, parameter: nn.Parameter) -> None:
        """Give a parameter the state that a run starts with."""
        if self._is_made_by_class:
            self.local.state[parameter] = self._alone(parameter, parameter).state[parameter]
            return
        if self.is_custom:
            self.local.state[parameter] = plugin_state.stand_in(self.sketch(parameter), parameter)
        else:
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
        dtype = state.dtype
        if self._row:
            is_wide = self._row.state_is_fp32 and parameter.element_size() < 4
            dtype = torch.float32 if is_wide else parameter.dtype
        is_permuted = state.shape == parameter.shape and state.stride() != parameter.stride()
        if is_permuted and not is_distributed(parameter):  # fused kernels ignore strides
            return torch.empty_like(parameter, dtype=dtype).copy_(state)
        return state.to(parameter.device, dtype)

    def _alone(self, parameter: nn.Parameter, like: nn.Parameter) -> Any:
        """An instance for one parameter, with the options of the group that `like` is in."""
        options = self._own_options[self._index[like]]
        return self._cls([{**options, "params": [parameter]}], **self._kwargs)

    def _zeros(self, parameter: nn.Parameter) -> Entry:
        assert self._row
        group = self.groups[self._index[parameter]]
        if hasattr(self.local, "initial_state"):
            entry: Entry = self.local.initial_state(parameter, group)
            return entry
        entry = {"step": torch.zeros((), dtype=torch.float32)} if self._row.step_bytes else {}
        start = group.get("initial_accumulator_value", 0)
        return entry | {
            key: torch.full_like(parameter, start) for key in self._row.state(group, ())
        }


def class_and_kwargs(rule: Rule) -> tuple[Any, dict[str, Any]]:
    assert rule.optimizer
    return dense_class_and_kwargs(rule.optimizer, rule.custom_type, rule.lr, rule.settings)


def _needs_closure(cls: Any) -> bool:
    closure = inspect.signature(cls.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _shard_state(cls: Any, groups: list[Group], kwargs: dict[str, Any]) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ConfigError(
            "`enable_state_sharding` needs a process group: call "
            "`torch.distributed.init_process_group` before `tzopt.build`, or remove the setting"
        )
    if any(is_distributed(parameter) for group in groups for parameter in group["params"]):
        raise ConfigError("FSDP shards the state already: remove `enable_state_sharding`")
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return construct(ZeroRedundancyOptimizer, groups, {"optimizer_class": cls, **kwargs})
