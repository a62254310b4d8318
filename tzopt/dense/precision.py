"""The three ways to update bf16 and fp16 weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.dense.blocks import Block, blocks_of, cut, is_worth_cutting
from tzopt.dense.gradients import Correction, hand_over, in_fp32
from tzopt.dense.instance import DenseInstance
from tzopt.dense.packed_weights import lent_unpacked
from tzopt.dense.stochastic import lent_in_fp32, step_blocks_in_fp32
from tzopt.model.batches import Flat, batches, copy_all, shards
from tzopt.model.copying import placed_like
from tzopt.model.tensors import is_half, is_quantized


class Pending(NamedTuple):
    """The gradients that are corrected only once they are in fp32."""

    gradients: dict[Tensor, Tensor]
    correction: Correction | None
    seed: int


_Lent = AbstractContextManager[dict[Tensor, Tensor]]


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
        """So that few fp32 copies are there at once."""
        rest = dict.fromkeys(instance.owned)
        if instance.steps_in_batches:
            copied = [p for p in rest if p in pending.gradients or p in instance.packed]
            for batch in batches(copied):
                self._step_on(instance, batch, pending)
            for parameter in copied:
                del rest[parameter]
        self._step_on(instance, list(rest), pending)

    def _step_on(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        halves = {p: pending.gradients[p] for p in batch if p in pending.gradients}
        packed = {
            p: instance.packed[p]
            for p in batch
            if p in instance.packed and (p in halves or p.grad is not None)
        }
        with (
            self._lent(instance, batch, pending) as lent,
            lent_unpacked(packed, instance.names, pending.seed) as unpacked,
        ):
            stand_ins = lent | unpacked
            try:
                for parameter, gradient in in_fp32(halves, pending.correction):
                    stand_ins[parameter].grad = gradient
                instance.step(stand_ins)
            finally:
                for parameter in halves:
                    stand_ins[parameter].grad = None

    def _lent(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> _Lent:
        """Stand-ins for the batch. The model gets their values afterwards."""
        return nullcontext(self.stand_ins(batch))

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        """Take over each value that something else has written to these."""

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        """Give these the values of their stand-ins."""


class _InFp32(Native):
    def step(self, instance: DenseInstance, pending: Pending) -> None:
        self._step_in_batches(instance, pending)

    def _step_on(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        gradient = pending.gradients.get(batch[0]) if len(batch) == 1 else None
        if (
            gradient is not None
            and instance.is_elementwise
            and is_worth_cutting(batch[0], gradient)
        ):
            blocks = blocks_of(batch[0], gradient, instance.state_of(batch[0]), pending.correction)
            self._step_blocks(instance, batch[0], blocks, pending.seed)
        else:
            super()._step_on(instance, batch, pending)

    def _step_blocks(
        self, instance: DenseInstance, parameter: Tensor, blocks: Iterable[Block], seed: int
    ) -> None:
        raise NotImplementedError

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

    @contextmanager
    def _lent(
        self, instance: DenseInstance, batch: list[Tensor], pending: Pending
    ) -> Iterator[dict[Tensor, Tensor]]:
        self.read_model(batch)
        yield self.stand_ins(batch)
        self.write_model(batch)

    def _step_blocks(
        self, instance: DenseInstance, parameter: Tensor, blocks: Iterable[Block], seed: int
    ) -> None:
        for block, master in zip(blocks, cut(self.masters[parameter]), strict=True):
            if not _rounds_to(master, block.weight):
                _take_over_writes([block.weight], [master])
            instance.step_part(parameter, master, block.gradient, block.entry)
            block.weight.copy_(master)

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        # Only comparing finds every write: one through `.data` leaves no other trace.
        for batch in batches(p for p in parameters if p in self.masters):
            masters = [self.masters[parameter] for parameter in batch]
            # On a CPU, where looking costs no wait, this is a quicker way to the usual answer.
            if not (batch[0].is_cpu and all(map(_rounds_to, shards(masters), shards(batch)))):
                _take_over_writes(batch, masters)

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        for batch in batches(p for p in parameters if p in self.masters):
            copy_all(batch, (self.masters[parameter] for parameter in batch))


class Stochastic(_InFp32):
    """A batch at a time is widened to fp32, updated, and rounded back at random."""

    def stand_ins(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: parameter for parameter in parameters if not is_half(parameter)}

    def _lent(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> _Lent:
        if not any(parameter in pending.gradients for parameter in batch):
            return super()._lent(instance, batch, pending)
        return lent_in_fp32(batch, instance.optimizer.state, instance.names, pending.seed)

    def _step_blocks(
        self, instance: DenseInstance, parameter: Tensor, blocks: Iterable[Block], seed: int
    ) -> None:
        step_blocks_in_fp32(instance, parameter, blocks, seed)


def _take_over_writes(weights: list[Tensor], masters: list[Tensor]) -> None:
    actual, flat = Flat(weights).values, Flat(masters)
    is_untouched = flat.values.to(actual.dtype) == actual
    torch.where(is_untouched, flat.values, actual, out=flat.values)
    copy_all(masters, flat.views)


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Bit for bit, on a CPU. `torch.equal` takes several times as long."""
    rounded, actual = (t.view(torch.int16).numpy() for t in (master.to(weight.dtype), weight))
    return bool((rounded == actual).all())
