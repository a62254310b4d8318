"""optax's AdaBelief, compiled as one function, on copies of a torch model's tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import optax
import torch
from torch import Tensor, nn


class OptaxAdaBelief:
    def __init__(self, model: nn.ParameterList, lr: float, donate: bool) -> None:
        optimizer = optax.adabelief(lr)

        def update(weights: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(gradients, state, weights)
            return optax.apply_updates(weights, updates), state

        self._update = jax.jit(update, donate_argnums=(0, 1) if donate else ())
        self._weights = [jax.numpy.array(p.detach().numpy()) for p in model]
        self._gradients = [jax.numpy.array(p.grad.numpy()) for p in model]
        self._state = jax.block_until_ready(optimizer.init(self._weights))

    def step(self) -> None:
        updated = self._update(self._weights, self._state, self._gradients)
        self._weights, self._state = jax.block_until_ready(updated)

    def extra_bytes(self) -> int:
        """XLA's own count of a step's temporaries, and of the outputs that reuse no input."""
        compiled = self._update.lower(self._weights, self._state, self._gradients).compile()
        sizes = compiled.memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes

    def weights(self) -> Iterator[Tensor]:
        return (torch.tensor(jax.device_get(weight)) for weight in self._weights)
