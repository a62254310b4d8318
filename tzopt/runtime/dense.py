"""The torch optimizers that update dense parameters, and their state."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzopt.config.diagnostics import ConfigError, listing, warn
from tzopt.plan import catalog
from tzopt.plan.plan import Plan
from tzopt.plan.planner import plan_without_model
from tzopt.plan.rules import Rule
from tzopt.plugins import construct, dense_class_and_kwargs
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.runtime.rates import Group, Rate
from tzopt.runtime.survey import is_distributed

Entry = dict[str, Any]


class Engine:
    """One torch optimizer, whose state exists from the start and follows its parameters."""

    def __init__(self, base: Rule, groups: list[tuple[Rule, Group]], sharded: bool) -> None:
        """The class is constructed with the settings of `base`; each group has its differences."""
        cls, kwargs = _class_and_kwargs(base)
        for rule, group in groups:
            for key, value in _differences(rule, base).items():
                group.setdefault(key, value)
        self.groups = [group for _, group in groups]
        self.is_custom = base.custom_type is not None
        self.needs_closure = _needs_closure(cls)
        if sharded:
            self._stepper = _shard_state(cls, self.groups, kwargs)
            self.local = self._stepper.optim
        else:
            self._stepper = self.local = construct(cls, self.groups, kwargs)
        for rule, group in groups:
            if unread := group.keys() - self.local.defaults.keys() - _LABELS - kwargs.keys():
                warn(f"`{cls.__name__}` ignores {listing(sorted(unread))} in `{rule.name}`")
            for key, value in self.local.defaults.items():
                group.setdefault(key, value)
        # State that only the class can start. Until it has, zeros of the right shapes stand in.
        self.unstarted: set[nn.Parameter] = set()
        self._base, self._sketches = base, dict[tuple[Any, ...], Entry]()
        self.starts_lazily = self.is_custom or any(g.get("dampening") for g in self.groups)
        self._made_by_class = bool(self.local.state)
        for parameter, group in self.owned():
            if not self.local.state.get(parameter):
                self.reset(parameter, group)

    def owned(self) -> Iterator[tuple[nn.Parameter, Group]]:
        """The parameters whose state is on this rank."""
        return ((p, group) for group in self.local.param_groups for p in group["params"])

    def reset(self, parameter: nn.Parameter, group: Group) -> None:
        """Give a parameter the state that a run starts with."""
        if self.is_custom and self._made_by_class:
            cls, kwargs = _class_and_kwargs(self._base)
            entry = construct(cls, [parameter], kwargs).state[parameter]
        else:
            entry = self._stand_in(parameter) if self.is_custom else self._zeros(parameter, group)
            if self.starts_lazily:
                self.unstarted.add(parameter)
        self.local.state[parameter] = entry

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        starting = [p for p in self.unstarted if closure or p.grad is not None]
        for parameter in starting:
            self.unstarted.remove(parameter)
            del self.local.state[parameter]
        self.follow_devices()
        return self._stepper.step(closure) if closure else self._stepper.step()

    def follow_devices(self) -> None:
        """Hosts move the model after the optimizer is built, which lazy state never notices."""
        for group in self.local.param_groups:
            first = group["params"][:1]
            tensors = [t for p in first for t in _tensors(self.local.state[p]) if t.dim()]
            if tensors and tensors[0].device != first[0].device:
                for parameter in group["params"]:
                    entry = self.local.state[parameter]
                    entry.update({k: place(k, v, parameter, group) for k, v in entry.items()})

    def _zeros(self, parameter: nn.Parameter, group: Group) -> Entry:
        if hasattr(self.local, "initial_state"):
            entry: Entry = self.local.initial_state(parameter, group)
            return entry
        row = catalog.DENSE[self._base.optimizer or ""]
        entry = {"step": place("step", torch.zeros(()), parameter, group)} if row.step_bytes else {}
        start = group.get("initial_accumulator_value", 0)
        return entry | {name: torch.full_like(parameter, start) for name in row.state(group, ())}

    def _stand_in(self, parameter: nn.Parameter) -> Entry:
        key = (tuple(parameter.shape), parameter.dtype)
        if key not in self._sketches:
            self._sketches[key] = _sketch_state(self._base, *key) or {}

        def zeros(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.shape == parameter.shape and value.is_meta:
                return torch.zeros_like(parameter, dtype=value.dtype)
            device = parameter.device if value.is_meta else value.device
            return torch.zeros(value.shape, dtype=value.dtype, device=device)

        return {name: zeros(value) for name, value in self._sketches[key].items()}


_LABELS = {"params", "name", "param_names"}


def make_engines(
    config: TrainConfig, plan: Plan, parameters: dict[str, nn.Parameter], rates: dict[str, Rate]
) -> list[Engine]:
    """Adds each dense rule that trains something to `rates`. The block's own comes first."""
    sharded = config.dense_optimizer.enable_state_sharding
    owned = plan.by_rule()
    rules = [r for r in plan.rules if r.side == "dense" and not r.frozen and owned[r.name]]
    buckets: defaultdict[Any, list[tuple[Rule, Group]]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.name != "dense"):
        rate = rates[rule.name] = Rate(rule)
        decays = bool(rule.custom_type or rule.settings["weight_decay"])
        kinds = defaultdict(list)
        for assignment in owned[rule.name]:
            parameter = parameters[assignment.name]
            # ZeRO takes one dtype at a time.
            kinds[assignment.no_decay and decays, sharded and parameter.dtype].append(parameter)
        mixed = len({dtype for _, dtype in kinds}) > 1
        for (exempt, dtype), members in sorted(kinds.items(), key=lambda kind: kind[0][0]):
            name = rule.name + " (no decay)" * exempt + f" ({dtype})" * mixed
            group = rate.new_group(rule.settings.get("name", name), members)
            if exempt:
                group["weight_decay"] = 0.0
            buckets[_engine_key(rule, sharded), dtype].append((rule, group))
    return [
        Engine(_base_rule(config, groups[0][0]), groups, sharded) for groups in buckets.values()
    ]


def _is_given_group(rule: Rule) -> bool:
    return rule.name != "dense" and not rule.names and rule.pattern is None


def _engine_key(rule: Rule, sharded: bool) -> Any:
    """A rule has an optimizer to itself, but sharding balances best over many parameters."""
    if _is_given_group(rule):
        return "params"
    if not sharded:
        return rule.name
    alike = {key: key == "weight_decay" or value for key, value in rule.settings.items()}
    return rule.optimizer, rule.custom_type, repr(alike)


def _base_rule(config: TrainConfig, rule: Rule) -> Rule:
    return plan_without_model(config).rules[-1] if _is_given_group(rule) else rule


def _differences(rule: Rule, base: Rule) -> dict[str, Any]:
    shared = base.settings
    own = {k: v for k, v in rule.settings.items() if k not in shared or shared[k] != v}
    # With a relative step, Adafactor never reads the rate, so the scale must reach it apart.
    return own | {"lr_scale": rule.lr_scale} if _is_relative(rule) else own


def _is_relative(rule: Rule) -> bool:
    return rule.optimizer == "adafactor" and rule.settings["relative_step"]


def _class_and_kwargs(rule: Rule) -> tuple[Any, dict[str, Any]]:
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


def place(key: str, value: Any, parameter: Tensor, group: Group) -> Any:
    """A piece of state where torch wants it: with its parameter, but for most step counts."""
    if isinstance(value, list):
        return [place("", item, parameter, group) for item in value]
    if not isinstance(value, Tensor):
        return value
    on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
    return value.to("cpu" if on_host else parameter.device)


def _tensors(entry: Entry) -> list[Tensor]:
    return [value for value in entry.values() if isinstance(value, Tensor)]


def _sketch_state(
    rule: Rule, shape: catalog.Shape, dtype: torch.dtype, may_allocate: bool = True
) -> Entry | None:
    """The layout of a plugin's state, from one step on a scratch parameter; None if it fails."""
    cls, kwargs = _class_and_kwargs(rule)
    for device in ("meta", "cpu") if may_allocate else ("meta",):
        scratch = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        scratch.grad = torch.ones_like(scratch)
        try:
            with torch.random.fork_rng(devices=[]):
                optimizer = cls([scratch], **kwargs)
                optimizer.step()
        except Exception:  # it may read a value, need a closure or a GPU, or refuse the shape
            continue
        return {
            name: value.to("meta") if isinstance(value, Tensor) and value.dim() else value
            for name, value in optimizer.state[scratch].items()
        }
    return None


def measure_custom_state(rule: Rule, shape: catalog.Shape, dtype: torch.dtype) -> int | None:
    if _is_given_group(rule):  # whose options need not be arguments of the class
        return None
    # A plan may be for a model that fits in no memory.
    sketch = _sketch_state(rule, shape, dtype, may_allocate=math.prod(shape) <= 2**24)
    return None if sketch is None else sum(tensor.nbytes for tensor in _tensors(sketch))
