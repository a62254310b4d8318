"""torch's fused kernels, used only where they give the result of its plain ones."""

from __future__ import annotations

import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tzopt.catalog.dense import DENSE
from tzopt.diagnostics import mistake
from tzopt.model.shards import local
from tzopt.plan.dense import leaves_kernel_to_us, may_fuse
from tzopt.plan.facts import ParameterFacts
from tzopt.plan.plan import Group
from tzopt.runtime.fused_adam import is_fused_adam, step_fused_adam
from tzopt.runtime.groups import ParamGroup


@cache
def missing_kernels(device: torch.device) -> tuple[str, ...]:
    """The classes that torch cannot fuse there. That varies with its version, so they are tried."""
    if device.type in ("cpu", "meta"):
        return ()
    paths = (str(spec.class_path) for spec in DENSE.values() if spec.fused_on)
    return tuple(path for path in paths if not _fuses(pkgutil.resolve_name(path), device))


def _fuses(cls: Callable[..., torch.optim.Optimizer], device: torch.device) -> bool:
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
    weight.grad = torch.zeros_like(weight)
    try:
        cls([weight], fused=True).step()
    except RuntimeError:  # as is NotImplementedError
        return False
    return True


def choose_kernels(
    optimizer: torch.optim.Optimizer,
    planned: Sequence[Group],
    groups: Sequence[ParamGroup],
    facts_of: Callable[[Tensor], ParameterFacts],
) -> None:
    """Decide as the plan did, for the parameters as they are now. Refuse a wrong `fused: true`."""
    facts: defaultdict[str, list[ParameterFacts]] = defaultdict(list)
    for own, group in zip(planned, groups, strict=True):
        if leaves_kernel_to_us(own.rule) or group.get("fused"):
            facts[own.rule.name] += map(facts_of, group["params"])
    for own, group in zip(planned, groups, strict=True):
        rule = own.rule
        if leaves_kernel_to_us(rule):
            group["fused"] = may_fuse(rule, facts[rule.name]) or None
        elif group.get("fused"):
            for parameter in facts[rule.name]:
                if fault := _fault(optimizer, rule.spec.class_path, parameter):
                    span = rule.written.optimizer.at("fused")
                    raise mistake("unsupported", fault, "remove `fused`", span)
        if group.get("fused") and not all(map(_is_dense, group["params"])):
            message = f"`{rule.name}` has a weight with gaps in memory, which a fused kernel misses"
            help = "remove `fused`, or make the weights contiguous"
            raise mistake("unsupported", message, help, rule.written.optimizer.at("fused"))


def _fault(optimizer: torch.optim.Optimizer, path: str | None, p: ParameterFacts) -> str | None:
    if path in p.lacks_kernels:
        return f"torch {torch.__version__} has no fused {type(optimizer).__name__} on {p.device}"
    if isinstance(optimizer, torch.optim.SGD) and p.is_half and p.device == "cpu":
        weights = f"half-precision weights such as `{p.names[0]}`"
        return f"torch's fused SGD leaves {weights} unmoved on a CPU"
    return None


def _is_dense(parameter: Tensor) -> bool:
    shard = local(parameter)
    return (
        shard.is_contiguous() or shard.stride() == torch.empty_like(shard, device="meta").stride()
    )


def step_safely(optimizer: torch.optim.Optimizer, is_uniform: bool) -> None:
    """A fused kernel reads a gradient by its weight's strides, and tells autograd of no change.

    `is_uniform` says that the optimizer is a built-in one, on one device and in one dtype.
    """
    is_direct = is_uniform and is_fused_adam(optimizer)
    for group in optimizer.param_groups:
        if group.get("fused") and (weights := _with_matching_gradients(group["params"])):
            torch.autograd.graph.increment_version(weights)
            if is_direct:
                step_fused_adam(optimizer.state, group, weights)
    if not is_direct:
        optimizer.step()


def _with_matching_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """Those that have a gradient, which is then laid out as they are."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse or gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient.to_dense())
            found.append(parameter)
    return found
