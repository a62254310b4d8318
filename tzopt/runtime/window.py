"""Dense gradients over the micro-batches of one update."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from tzopt.model import fsdp
from tzopt.model.batches import batches, shards, wide_copies, wide_dtype, widened
from tzopt.runtime.unsynced import UnsyncedSums


class Window:
    """Hosts zero and unscale `.grad`, so the sums are kept apart from it, in fp32 at least."""

    def __init__(self, parameters: Sequence[Tensor], fsdp_modules: Sequence[nn.Module]) -> None:
        self._parameters, self._fsdp_modules = parameters, fsdp_modules
        self.sums: dict[Tensor, Tensor] = {}
        self.unsynced: list[UnsyncedSums] = []
        """One for each DDP wrapper."""

    @property
    def is_unsynced(self) -> bool:
        """Whether the last backward pass left each rank with a gradient of its own."""
        is_in_ddp = any(not wrapper.is_syncing for wrapper in self.unsynced)
        return is_in_ddp or fsdp.holds_gradients(self._fsdp_modules)

    def take(self, unscale: float) -> None:
        for wrapper in self.unsynced:
            wrapper.end_micro_batch()
        self._add_gradients(unscale)

    def synchronise(self) -> None:
        """Make the sums the mean over the ranks, if the last backward pass has not."""
        for wrapper in self.unsynced:
            wrapper.reduce()
        if fsdp.holds_gradients(self._fsdp_modules):
            fsdp.reduce_gradients(self._fsdp_modules)
            self._add_gradients(1.0)

    def zero_grad(self) -> None:
        for wrapper in self.unsynced:
            wrapper.zero_grad()

    def clear(self) -> None:
        self.sums.clear()
        for wrapper in self.unsynced:
            wrapper.clear()
        for parameter in self._parameters:
            parameter.grad = None

    def _add_gradients(self, unscale: float) -> None:
        found = {p: gradient for p in self._parameters if (gradient := p.grad) is not None}
        for parameter in [p for p in found if found[p].is_sparse or self._has_sparse_sum(p)]:
            (gradient,) = _taken([parameter], found)
            terms = [gradient.to(wide_dtype(parameter)) * unscale]
            terms += [self.sums[parameter]] if parameter in self.sums else []
            # torch adds a sparse tensor to a dense one, but not the other way round.
            self.sums[parameter] = reduce(torch.add, sorted(terms, key=lambda term: term.is_sparse))
        later = [parameter for parameter in found if parameter in self.sums]
        first = [parameter for parameter in found if parameter not in self.sums]
        for batch in batches(first):
            sums = wide_copies([found[parameter] for parameter in batch], like=batch)
            if unscale != 1:
                torch._foreach_mul_(shards(sums), unscale)
            self.sums.update(zip(batch, sums, strict=True))
        # Only now: sums in the gradients' places would send the next gradients to fresh pages.
        _taken(first, found)
        for batch in batches(later):
            terms = widened(shards(_taken(batch, found)))
            torch._foreach_add_(shards(self.sums[p] for p in batch), terms, alpha=unscale)

    def _has_sparse_sum(self, parameter: Tensor) -> bool:
        return parameter in self.sums and self.sums[parameter].is_sparse


def _taken(batch: list[Tensor], gradients: dict[Tensor, Tensor]) -> list[Tensor]:
    """Removes them from the parameters and from `gradients`, so that they can be freed."""
    for parameter in batch:
        parameter.grad = None
    return [gradients.pop(parameter) for parameter in batch]
