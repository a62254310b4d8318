"""The three ways to update bf16 and fp16 weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.dense.gradients import Correction, hand_over, in_fp32
from tzopt.dense.instance import DenseInstance
from tzopt.dense.packed_weights import lent_unpacked
from tzopt.dense.stochastic import lent_in_fp32
from tzopt.model.batches import Flat, batches, copy_all, shards
from tzopt.model.copying import placed_like
from tzopt.model.tensors import is_half, is_quantized


class Pending(NamedTuple):
    """The gradients that are corrected only once they are in fp32."""

    gradients: dict[Tensor, Tensor]
    correction: Correction | None
    seed: int


class Native:
    """Each weight is updated as it is. The other two do that with fp32 and fp64 weights."""

    def __init__(self) -> None:
        self.masters: dict[Tensor, Tensor] = {}

    def keep(self, parameters: Iterable[Tensor], successors: Mapping[Tensor, Tensor]) -> None:
        """Be ready to update these, as they are now."""

    def prepare(
        self, gradients: dict[Tensor, Tensor], correction: Correction | None, are_in_place: bool
    ) -> dict[Tensor, Tensor]:
        """Correct the gradients and put them in `.grad`. Returns those that must wait."""
        if correction:
            correction.apply(gradients)
        if not are_in_place:
            hand_over(gradients)
        return {}

    def stand_ins(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """What an optimizer moves in their place, at any time."""
        return {parameter: self.masters.get(parameter, parameter) for parameter in parameters}

    def step(self, instance: DenseInstance, pending: Pending) -> None:
        if instance.packed:
            self._step_in_batches(instance, pending)
        else:
            instance.step(self.stand_ins(instance.owned) if instance.is_shared_out else None)

    def _step_in_batches(self, instance: DenseInstance, pending: Pending) -> None:
        stand_ins = self.stand_ins(instance.owned)
        if instance.steps_in_batches:  # so that few fp32 copies are there at once
            copied = (p for p in instance.owned if p in pending.gradients or p in instance.packed)
            for batch in batches(copied):
                self._step_on(instance, {p: stand_ins.pop(p) for p in batch}, pending)
        self._step_on(instance, stand_ins, pending)

    def _step_on(
        self, instance: DenseInstance, stand_ins: dict[Tensor, Tensor], pending: Pending
    ) -> None:
        halves = {p: pending.gradients[p] for p in stand_ins if p in pending.gradients}
        packed = {
            p: dtype
            for p, dtype in instance.packed.items()
            if p in stand_ins and (p in halves or p.grad is not None)
        }
        with lent_unpacked(packed, instance.names, pending.seed) as lent:
            stand_ins = stand_ins | lent
            try:
                for parameter, gradient in in_fp32(halves, pending.correction):
                    stand_ins[parameter].grad = gradient
                instance.step(stand_ins)
            finally:
                for parameter in halves:
                    stand_ins[parameter].grad = None

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        """Take over each value that something else has written to these."""

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        """Give these the values of their stand-ins."""


class _InFp32(Native):
    def prepare(
        self, gradients: dict[Tensor, Tensor], correction: Correction | None, are_in_place: bool
    ) -> dict[Tensor, Tensor]:
        others = {p: gradient for p, gradient in gradients.items() if not is_half(p)}
        super().prepare(others, correction, are_in_place)
        return {p: gradient for p, gradient in gradients.items() if p not in others}


class MasterWeights(_InFp32):
    """Each has an fp32 copy, which is what its optimizer moves."""

    def keep(self, parameters: Iterable[Tensor], successors: Mapping[Tensor, Tensor]) -> None:
        earlier = {successors[p]: master for p, master in self.masters.items() if p in successors}
        self.masters = {
            p: torch.nn.Parameter(placed_like(earlier.get(p, p), p, torch.float32))
            for p in parameters
            if is_half(p) and not is_quantized(p)  # which rounds in its own way
        }

    def step(self, instance: DenseInstance, pending: Pending) -> None:
        self._step_in_batches(instance, pending)

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        # Only comparing finds every write: one through `.data` leaves no other trace.
        for batch in batches(p for p in parameters if p in self.masters):
            copies = [self.masters[parameter] for parameter in batch]
            pairs = zip(shards(batch), shards(copies), strict=True)
            if batch[0].is_cpu and all(_rounds_to(copy, w) for w, copy in pairs):
                continue  # a quicker way to the usual answer, where looking costs no wait
            weights, masters = Flat(batch).values, Flat(copies)
            is_untouched = masters.values.to(weights.dtype) == weights
            torch.where(is_untouched, masters.values, weights, out=masters.values)
            copy_all(copies, masters.views)

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        for batch in batches(p for p in parameters if p in self.masters):
            copy_all(batch, (self.masters[parameter] for parameter in batch))


class Stochastic(_InFp32):
    """A batch at a time is widened to fp32, updated, and rounded back at random."""

    def stand_ins(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: parameter for parameter in parameters if not is_half(parameter)}

    def step(self, instance: DenseInstance, pending: Pending) -> None:
        for batch in batches(p for p in instance.owned if p in pending.gradients):
            with lent_in_fp32(
                batch, instance.optimizer.state, instance.names, pending.seed
            ) as lent:
                self._step_on(instance, lent, pending)
        self._step_on(instance, self.stand_ins(instance.owned), pending)


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Bit for bit. On a CPU, `torch.equal` takes several times as long."""
    rounded, actual = (t.reshape(-1).view(torch.uint8) for t in (master.to(weight.dtype), weight))
    return not (actual.numel() and rounded.bitwise_xor_(actual).max())
