"""What is done to dense gradients before an optimizer sees them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.model.batches import Flat, batches, copy_all, shards, upload, wide_copies, wide_dtype
from tzopt.model.tensors import as_real, blank_like, is_half, stored_values


class Correction(NamedTuple):
    """Unscaling, averaging and clipping, in one pass."""

    factor: float | Tensor = 1.0
    limit: float | None = None
    factors: Mapping[Tensor, Tensor] | None = None
    """One for each parameter, in place of `factor`."""

    def apply(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """In place. They are by parameter."""
        if self.factors is None:
            self.apply_to_all(gradients.values())
        else:
            _multiply_each(gradients, self.factors)

    def apply_to_all(self, gradients: Iterable[Tensor]) -> None:
        if not isinstance(self.factor, Tensor) and self.factor == 1 and self.limit is None:
            return
        for batch in batches(shards(gradients), math.inf):
            if isinstance(self.factor, Tensor):
                _multiply(batch, self.factor.to(batch[0].device, wide_dtype(batch[0])))
            elif self.factor != 1:
                torch._foreach_mul_(batch, self.factor)
            if self.limit is not None:
                # A conjugate view has no real one, but the limits are the same for either sign.
                parts = [as_real(g.conj() if g.is_conj() else g) for g in batch]
                torch._foreach_clamp_min_(parts, -self.limit)
                torch._foreach_clamp_max_(parts, self.limit)


class Pending(NamedTuple):
    """Gradients that are corrected only once they are in fp32, as unscaling would lose them."""

    gradients: dict[Tensor, Tensor]
    correction: Correction | None
    seed: int


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    """A GPU takes a list one by one unless the factor has its dtype, which would round it."""
    if not is_half(gradients[0]):
        torch._foreach_mul_(gradients, factor)
        return
    for batch in batches(map(stored_values, gradients)):
        wide = wide_copies(batch)
        torch._foreach_mul_(wide, factor)
        copy_all(batch, wide)


def _multiply_each(gradients: Mapping[Tensor, Tensor], factors: Mapping[Tensor, Tensor]) -> None:
    """Both are by parameter. A GPU would take a list of single factors one by one."""
    by_values = {stored_values(gradient): factors[p] for p, gradient in gradients.items()}
    for batch in batches(by_values):
        own = torch.stack([by_values[tensor] for tensor in batch])
        if len(batch) == 1 or own.is_cpu:
            torch._foreach_mul_(batch, own.unbind())
            continue
        flat = Flat(batch, wide_dtype(batch[0]))
        sizes = upload([tensor.numel() for tensor in batch], own.device)
        flat.values.mul_(own.repeat_interleave(sizes, output_size=len(flat.values)))
        copy_all(batch, flat.views)


def hand_over(gradients: Mapping[Tensor, Tensor]) -> None:
    """Put them where an optimizer looks for them, in their parameters' dtype."""
    for batch in batches(gradients):
        sums = [gradients[parameter] for parameter in batch]
        if is_half(batch[0]) and not any(total.is_sparse for total in sums):
            wide, sums = sums, [blank_like(parameter) for parameter in batch]
            copy_all(sums, wide)
        for parameter, total in zip(batch, sums, strict=True):
            parameter.grad = total.to(parameter.dtype)


def in_fp32(
    gradients: Mapping[Tensor, Tensor], correction: Correction | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter with its gradient, widened and corrected."""
    for batch in batches(gradients):
        wide = [gradients[parameter].to_dense() for parameter in batch]
        if any(map(is_half, wide)):
            wide = wide_copies(wide, like=batch)
        by_parameter = dict(zip(batch, wide, strict=True))
        if correction:
            correction.apply(by_parameter)
        yield from by_parameter.items()
