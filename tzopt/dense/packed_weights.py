"""Weights inside a tensor subclass, such as torchao's in int8, which has few of torch's operations.

An optimizer is shown a plain copy of each, which is then written back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from tzopt.algorithms.rounding import first_counter
from tzopt.catalog.choices import HalfPrecision
from tzopt.diagnostics import config_error
from tzopt.model.tensors import is_dtensor, is_half, plain_copy
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule


@contextmanager
def lent_unpacked(
    dtypes: Mapping[Tensor, torch.dtype], names: Mapping[Tensor, str], update: int
) -> Iterator[dict[Tensor, Tensor]]:
    """Yields a stand-in for each of these weights, with its gradient if that has its dtype."""
    lent = {weight: plain_copy(weight, dtype) for weight, dtype in dtypes.items()}
    for weight, stand_in in lent.items():
        stand_in.grad = weight.grad if weight.dtype == stand_in.dtype else None
    yield lent
    for weight, stand_in in lent.items():
        # Quantizing may round at random. Each rank, and a resumed run, must draw the same.
        with _seeded(weight.device, first_counter(names[weight], update)):
            weight.copy_(stand_in)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    state = torch.Generator(device).manual_seed(seed).get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.get_device_module(device) if accelerators else torch).set_rng_state(
            state, *accelerators
        )
        yield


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
