"""A step of torch's fused Adam or AdamW: the same kernel, with less Python around it.

`step()` sorts and checks each group's tensors anew, which for small ones takes longer than the
update. We have checked them already, in `choose_kernels`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tzopt.runtime.groups import ParamGroup

# A Python 1 would be made a tensor once for each count on a CPU.
_ONE = torch.tensor(1.0, dtype=torch.float32, device="cpu")


def is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step_fused_adam` does all that its own `step()` would."""
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
        group["fused"] and not (group["amsgrad"] or isinstance(group["lr"], Tensor))
        for group in optimizer.param_groups
    )


def step_fused_adam(state: dict[Tensor, Any], group: ParamGroup, weights: list[Tensor]) -> None:
    """`weights` have gradients that are laid out as they are, and one device and dtype."""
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
