"""MASTER_WEIGHTS: an fp32 copy of each half-precision weight, which is what its optimizer moves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tzopt.model.batches import Flat, batches, copy_all, shards
from tzopt.model.shards import fits, is_half, laid_out
from tzopt.stateful import MASTER_KEY, Snapshot, Stateful


class MasterWeights(Stateful):
    def __init__(self, names: Mapping[Tensor, str]) -> None:
        self._names = names
        self.copies: dict[Tensor, Tensor] = {}

    def keep(self, parameters: Iterable[Tensor]) -> None:
        """Have a copy of each of these that is in half precision now, laid out as it is now."""
        for parameter in parameters:
            old = self.copies.get(parameter)
            if not is_half(parameter):
                self.copies.pop(parameter, None)
            elif old is None or (old.device, old.stride()) != (
                parameter.device,
                parameter.stride(),
            ):
                new = torch.empty_like(parameter, dtype=torch.float32)
                new.copy_(parameter.detach() if old is None else old.detach())
                self.copies[parameter] = torch.nn.Parameter(new)

    def follow_model(self, parameters: Iterable[Tensor]) -> None:
        """Take over each value that something else has written to the model.

        Only comparing finds them all: a write through `.data` leaves no other trace.
        """
        for batch in batches(p for p in parameters if p in self.copies):
            copies = [self.copies[parameter] for parameter in batch]
            pairs = zip(shards(batch), shards(copies), strict=True)
            if batch[0].is_cpu and all(_rounds_to(copy, w) for w, copy in pairs):
                continue  # a quicker way to the usual answer, where looking costs no wait
            weights, masters = Flat(batch).values, Flat(copies)
            is_untouched = masters.values.to(weights.dtype) == weights
            torch.where(is_untouched, masters.values, weights, out=masters.values)
            copy_all(copies, masters.views)

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        for batch in batches(p for p in parameters if p in self.copies):
            copy_all(batch, (self.copies[parameter] for parameter in batch))

    def save(self, snapshot: Snapshot) -> None:
        for parameter, copy in self.copies.items():
            snapshot.entries.setdefault(self._names[parameter], {})[MASTER_KEY] = copy.detach()

    def check(self, snapshot: Snapshot) -> list[str]:
        saved = self._saved(snapshot).items()
        return [f"{self._names[p]}.{MASTER_KEY}" for p, value in saved if not fits(value, p)]

    def load(self, snapshot: Snapshot) -> None:
        saved = self._saved(snapshot)
        for parameter, copy in self.copies.items():
            copy.copy_(laid_out(saved.get(parameter, parameter), copy))

    def _saved(self, snapshot: Snapshot) -> dict[Tensor, Tensor]:
        """There are none from a run without master weights."""
        names = {p: self._names[p] for p in self.copies if self._names[p] not in snapshot.fresh}
        entries = {p: snapshot.entries.get(name, {}) for p, name in names.items()}
        return {p: entry[MASTER_KEY] for p, entry in entries.items() if MASTER_KEY in entry}


def _rounds_to(copy: Tensor, weight: Tensor) -> bool:
    """Bit for bit. On a CPU, `torch.equal` takes several times as long."""
    rounded, actual = (t.reshape(-1).view(torch.uint8) for t in (copy.to(weight.dtype), weight))
    return not (actual.numel() and rounded.bitwise_xor_(actual).max())
