"""Weights inside a tensor subclass, such as torchao's in int8, which has few of torch's operations.

An optimizer is shown a plain copy of each, which is then written back.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tzopt.catalog.choices import HalfPrecision
from tzopt.diagnostics import config_error
from tzopt.model.tensors import is_dtensor, is_half
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule


def write_packed(weight: Tensor, values: Tensor, seed: int) -> None:
    """Quantizing may round at random. Each rank, and a resumed run, must draw the same."""
    device = weight.device
    state = torch.Generator(device).manual_seed(seed).get_state()
    with torch.random.fork_rng([] if weight.is_cpu else [device], device_type=device.type):
        if weight.is_cpu:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        weight.copy_(values)


def refuse_with_quantized(
    weight: Tensor, name: str, rule: Rule, recipe: Recipe, moves_weights_itself: bool
) -> None:
    """These would write to the weight in ways that its class lacks, or that it would round."""
    is_stochastic = is_half(weight) and recipe.half_precision is HalfPrecision.STOCHASTIC
    obstacles = {
        "`clamp`": rule.clamp is not None,
        "`half_precision: STOCHASTIC`": is_stochastic,
        "`enable_state_sharding`": recipe.shards_state,
        "FSDP2 or tensor parallelism": is_dtensor(weight),
        f"`{rule.custom_type}`, which also moves weights between updates": moves_weights_itself,
    }
    for obstacle in (obstacle for obstacle, is_there in obstacles.items() if is_there):
        message = f"`{name}` is quantized, and so cannot train with {obstacle}"
        help = "do without one of the two, or freeze that weight"
        raise config_error("unsupported", message, help, rule.written.rule.span)
