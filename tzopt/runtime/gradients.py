"""The gradients of one update, and what must be done to them first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import Flat, batches, copy_all, shards, upload, wide_copies, wide_dtype
from tzopt.model.shards import is_half, local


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


def _multiply_each(gradients: Mapping[Tensor, Tensor], factors: Mapping[Tensor, Tensor]) -> None:
    """Both are by parameter. A GPU would take a list of single factors one by one."""
    values = {p: g._values() if g.is_sparse else local(g) for p, g in gradients.items()}
    by_values = {values[parameter]: factors[parameter] for parameter in gradients}
    for batch in batches(by_values):
        own = torch.stack([by_values[tensor] for tensor in batch])
        if len(batch) == 1 or own.is_cpu:
            torch._foreach_mul_(batch, own.unbind())
            continue
        flat = Flat(batch, wide_dtype(batch[0]))
        sizes = upload([tensor.numel() for tensor in batch], own.device)
        flat.values.mul_(own.repeat_interleave(sizes, output_size=len(flat.values)))
        copy_all(batch, flat.views)


class Gradients:
    """The dense ones: each parameter's `.grad`, or its sum over the window."""

    def __init__(self, dense: dict[Tensor, Tensor], widens: bool) -> None:
        self.dense, self._correction = dense, Correction()
        self._own_factors: Mapping[Tensor, Tensor] = {}
        self.deferred = {parameter for parameter in dense if is_half(parameter)} if widens else ()
        """Those that are corrected only once they are in fp32, since unscaling would lose them."""

    def correct(self, correction: Correction) -> None:
        self._correction = correction
        correction.apply(g for parameter, g in self.dense.items() if parameter not in self.deferred)

    def correct_each(self, factors: Mapping[Tensor, Tensor]) -> None:
        """In place of `correct`, with a factor for each parameter."""
        self._own_factors = factors
        _multiply_each({p: g for p, g in self.dense.items() if p not in self.deferred}, factors)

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
            if self._own_factors:
                _multiply_each(dict(zip(batch, wide, strict=True)), self._own_factors)
            yield from zip(batch, wide, strict=True)
