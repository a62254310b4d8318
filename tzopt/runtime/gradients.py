"""The gradients of one update, and what must be done to them first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import batches, copy_all, shards, wide_copies, wide_dtype
from tzopt.model.shards import is_half


class Correction(NamedTuple):
    """Unscaling, averaging and clipping, in one pass."""

    factor: float | Tensor = 1.0
    limit: float | None = None

    @property
    def changes_nothing(self) -> bool:
        return not isinstance(self.factor, Tensor) and self.factor == 1 and self.limit is None

    def apply(self, gradients: Iterable[Tensor]) -> None:
        if self.changes_nothing:
            return
        for batch in batches(shards(gradients), math.inf):
            if isinstance(self.factor, Tensor):
                _multiply(batch, self.factor.to(batch[0].device, wide_dtype(batch[0])))
            elif self.factor != 1:
                torch._foreach_mul_(batch, self.factor)
            if self.limit is not None:
                torch._foreach_clamp_min_(batch, -self.limit)
                torch._foreach_clamp_max_(batch, self.limit)


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    """A GPU takes a list one by one unless the factor has its dtype, which would round it."""
    if not is_half(gradients[0]):
        return torch._foreach_mul_(gradients, factor)
    for batch in batches(
        gradient._values() if gradient.is_sparse else gradient for gradient in gradients
    ):
        wide = wide_copies(batch)
        torch._foreach_mul_(wide, factor)
        copy_all(batch, wide)
    return None


class Gradients:
    """The dense ones: each parameter's `.grad`, or its sum over the window."""

    def __init__(self, dense: dict[Tensor, Tensor], widens: bool) -> None:
        self.dense, self._correction = dense, Correction()
        self.deferred = {parameter for parameter in dense if is_half(parameter)} if widens else ()
        """Those that are corrected only once they are in fp32, since unscaling would lose them."""

    def correct(self, correction: Correction) -> None:
        self._correction = correction
        correction.apply(g for parameter, g in self.dense.items() if parameter not in self.deferred)

    def hand_over(self) -> None:
        """Put the sums where an optimizer looks for them."""
        for batch in batches(p for p in self.dense if p not in self.deferred):
            if is_half(batch[0]) and not any(self.dense[p].is_sparse for p in batch):
                narrow = [torch.empty_like(parameter) for parameter in batch]
                torch._foreach_copy_(shards(narrow), shards(self.dense[p] for p in batch))
                self.dense.update(zip(batch, narrow, strict=True))
            for parameter in batch:
                parameter.grad = self.dense[parameter].to(parameter.dtype)

    def in_fp32(self, deferred: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """These parameters with their corrected gradients. Ask only once for each."""
        for batch in batches(deferred):
            wide = [self.dense[parameter].to_dense() for parameter in batch]
            if any(self.dense[parameter] is parameter.grad for parameter in batch):
                wide = wide_copies(wide, like=batch)
            self._correction.apply(wide)
            yield from zip(batch, wide, strict=True)
