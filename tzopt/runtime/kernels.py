"""torch's fused kernels, used only where they give the result of its plain ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tzopt.diagnostics import mistake
from tzopt.model.shards import local
from tzopt.plan.dense import leaves_kernel_to_us, may_fuse
from tzopt.plan.facts import ParameterFacts
from tzopt.plan.plan import Group
from tzopt.runtime.groups import ParamGroup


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
        elif group.get("fused") and isinstance(optimizer, torch.optim.SGD):
            for p in (p for p in facts[rule.name] if p.is_half and p.device == "cpu"):
                raise mistake(
                    "unsupported",
                    f"torch's fused SGD leaves half-precision weights such as `{p.names[0]}` "
                    "unmoved on a CPU",
                    "remove `fused`",
                    rule.written.optimizer.at("fused"),
                )
        if group.get("fused") and not all(map(_is_dense, group["params"])):
            message = f"`{rule.name}` has a weight with gaps in memory, which a fused kernel misses"
            help = "remove `fused`, or make the weights contiguous"
            raise mistake("unsupported", message, help, rule.written.optimizer.at("fused"))


def _is_dense(parameter: Tensor) -> bool:
    shard = local(parameter)
    return (
        shard.is_contiguous() or shard.stride() == torch.empty_like(shard, device="meta").stride()
    )


def step_safely(optimizer: torch.optim.Optimizer) -> None:
    """A fused kernel reads a gradient by its weight's strides, and tells autograd of no change."""
    fused = []
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse or gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient.to_dense())
            fused.append(parameter)
    torch.autograd.graph.increment_version(fused)
    optimizer.step()
