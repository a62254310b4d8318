"""`scale(loss, weight=n)`: the update's gradient is Σ nᵢgᵢ / Σ nᵢ, over micro-batches and ranks."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from tzopt.diagnostics import warn
from tzopt.runtime.replicas import Replicas
from tzopt.stateful import Snapshot, Stateful


class LossWeights(Stateful):
    def __init__(self, window: int, replicas: Replicas, trained: Collection[Tensor]) -> None:
        self._window, self._replicas, self._trained = window, replicas, trained
        self._unit: float | None = None
        """In a window, a loss is multiplied by n over this, to stay in the range of fp16. It is
        the same on all ranks, and a power of two, so it changes no rounding."""
        self._passes: list[float] = []
        self._taken: list[float | None] = []
        self._hooks: list[RemovableHandle] = []

    def weigh(self, loss: Tensor, weight: float) -> Tensor:
        if not 0 <= weight < math.inf:
            raise ValueError(f"`weight` is {weight}: give the number of tokens or examples")
        if self._window == 1:
            # The total is known now, which an IN_BACKWARD table needs.
            counted = self._replicas.mean(weight)
            weighted = loss * (weight / counted if counted else 0.0)
        else:
            self._unit = self._unit or _power_of_two(self._replicas.mean(weight))
            weighted, counted = loss * (weight / self._unit if self._unit else 0.0), weight
        if weight == 0:  # the mean of nothing is NaN, and so would be 0 times its gradient
            leaves = (p for p in self._trained if p.requires_grad and p.is_leaf)
            self._hooks += [parameter.register_hook(_without_nan) for parameter in leaves]
        # Counted only in the backward pass: `zero_grad()` may come before that, or discard it.
        weighted.register_hook(lambda _: self._passes.append(counted))
        return weighted

    def zero_grad(self) -> None:
        self._passes = []

    def end_micro_batch(self) -> None:
        if self._window == 1 and len(self._passes) > 1:
            warn(
                "several weighted losses in one `step()` are each weighted over the ranks, but not "
                "against each other: for that, accumulate with `gradient_accumulation_steps`"
            )
        self._taken.append(sum(self._passes) if self._passes else None)
        self._forget_passes()
        if len({weight is None for weight in self._taken}) > 1:
            raise RuntimeError("give `scale` a `weight` on every micro-batch, or on none")

    def divisor(self) -> float:
        """What makes a mean of the window's summed gradient; 0 if it has no weight at all."""
        weights = [weight for weight in self._taken if weight is not None]
        if not weights:
            return len(self._taken)
        if self._unit is None or self._window == 1:
            return 1 if any(weights) else 0
        total, unit = self._replicas.mean(sum(weights)), self._unit
        self._unit = _power_of_two(total / len(weights)) or unit
        return total / unit

    def clear(self) -> None:
        self._taken = []
        self._forget_passes()

    def _forget_passes(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._passes, self._hooks = [], []

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["weight_unit"] = self._unit

    def load(self, snapshot: Snapshot) -> None:
        self._unit = snapshot.manifest.get("weight_unit")


def _power_of_two(near: float) -> float | None:
    return 2.0 ** round(math.log2(near)) if near else None


def _without_nan(gradient: Tensor) -> Tensor:
    return torch.nan_to_num(gradient, 0.0, math.inf, -math.inf)
