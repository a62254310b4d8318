"""torch's fused kernels, used only where they give the result of its plain ones."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.dense import DENSE
from tzopt.diagnostics import config_error
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import ParamGroup
from tzopt.model.tensors import is_dtensor, is_quantized, local
from tzopt.plan.dense import leaves_kernel_to_us
from tzopt.plan.facts import ParameterFacts

# A Python 1 would be made a tensor once for each count on a CPU.
_ONE = torch.tensor(1.0, dtype=torch.float32, device="cpu")


def facts_of(tensor: Tensor, names: tuple[str, ...]) -> ParameterFacts:
    return ParameterFacts(
        names,
        tuple(tensor.shape),
        str(tensor.dtype),
        tensor.element_size(),
        tensor.device.type,
        is_plain=tensor.is_floating_point() and tensor.is_contiguous(),
        is_distributed=is_dtensor(tensor),
        is_quantized=is_quantized(tensor),
        lacks_kernels=missing_kernels(tensor.device),
    )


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


def choose_kernel(
    optimizer: torch.optim.Optimizer, group: LiveGroup, names: Mapping[Tensor, str], in_fp32: bool
) -> None:
    """Take the Plan's choice, and refuse a `fused: true` that would give a wrong result."""
    rule, options = group.planned.rule, group.options
    span = rule.written.optimizer.at("fused")
    if leaves_kernel_to_us(rule):
        options["fused"] = rule.settings.get("fused") or None
    elif options.get("fused"):
        for parameter in group.parameters:
            facts = facts_of(parameter, (names[parameter],)).as_optimized(in_fp32)
            if fault := _fault(optimizer, rule.spec.class_path, facts):
                raise config_error("unsupported", fault, "remove `fused`", span)
    if options.get("fused") and not all(map(_is_dense, group.parameters)):
        message = f"`{rule.name}` has a weight with gaps in memory, which a fused kernel misses"
        help = "remove `fused`, or make the weights contiguous"
        raise config_error("unsupported", message, help, span)


def _fault(optimizer: torch.optim.Optimizer, path: str | None, p: ParameterFacts) -> str | None:
    if path in p.lacks_kernels:
        return f"torch {torch.__version__} has no fused {type(optimizer).__name__} on {p.device}"
    if isinstance(optimizer, torch.optim.SGD) and p.is_half and p.device == "cpu":
        weights = f"half-precision weights such as `{p.names[0]}`"
        return f"torch's fused SGD leaves {weights} unmoved on a CPU"
    return None


def _is_dense(parameter: Tensor) -> bool:
    if (shard := local(parameter)).is_contiguous():
        return True
    return shard.stride() == torch.empty_like(shard, device="meta").stride()


def step_safely(optimizer: torch.optim.Optimizer, is_uniform: bool) -> None:
    """A fused kernel reads a gradient by its weight's strides, and tells autograd of no change.

    `is_uniform` says that the optimizer is a built-in one, on one device and in one dtype.
    """
    is_direct = is_uniform and all(is_fused_adam(optimizer, g) for g in optimizer.param_groups)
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


def is_fused_adam(optimizer: torch.optim.Optimizer, group: ParamGroup) -> bool:
    """Whether `step_fused_adam` does all that its own `step()` would for this group."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    return bool(group["fused"]) and not (group["amsgrad"] or isinstance(group["lr"], Tensor))


def step_fused_adam(state: dict[Tensor, Any], group: ParamGroup, weights: list[Tensor]) -> None:
    """torch's own `step()` spends more time on sorting small tensors than on updating them."""
    entries = [state[weight] for weight in weights]
    counts = [entry["step"] for entry in entries]
    if counts[0].is_cpu:
        torch._foreach_add_(counts, _ONE, alpha=1.0)
    else:
        torch._foreach_add_(counts, 1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    kernel(
        weights,
        [weight.grad for weight in weights],  # type: ignore[misc]
        [entry["exp_avg"] for entry in entries],
        [entry["exp_avg_sq"] for entry in entries],
        [],
        counts,
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )
