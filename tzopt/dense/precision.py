"""The three ways to update bf16 and fp16 weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tzopt.algorithms.rounding import draws_from, first_counter, round_at_random
from tzopt.dense.blocks import blocks_of, cut, is_worth_cutting
from tzopt.dense.draws import draws_for
from tzopt.dense.gradients import Correction, Pending, hand_over, in_fp32
from tzopt.dense.instance import DenseInstance
from tzopt.dense.packed_weights import write_packed
from tzopt.model.batches import Flat, batches, copy_all, shards
from tzopt.model.copying import placed_like
from tzopt.model.tensors import is_half, is_quantized, plain_copy, sharded_as

_WEIGHT = "weight"


class Native:
    """Each weight is updated as it is. The other two do that with fp32 and fp64 weights."""

    _widens = False

    def __init__(self) -> None:
        self.masters: dict[Tensor, Tensor] = {}

    def keep(self, parameters: Iterable[Tensor], successors: Mapping[Tensor, Tensor]) -> None:
        """Be ready to update these, as they are now."""

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        """Take over each value that something else has written to these."""

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        """Give these the values of their stand-ins."""

    def stand_ins(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """What an optimizer moves in their place, at any time."""
        return {parameter: self.masters.get(parameter, parameter) for parameter in parameters}

    def prepare(
        self, gradients: dict[Tensor, Tensor], correction: Correction | None, are_in_place: bool
    ) -> dict[Tensor, Tensor]:
        """Correct the gradients and put them in `.grad`. Returns those that must wait."""
        waiting = {}
        if self._widens:
            waiting = {p: gradient for p, gradient in gradients.items() if is_half(p)}
            gradients = {p: gradient for p, gradient in gradients.items() if not is_half(p)}
        if correction:
            correction.apply(gradients)
        if not are_in_place:
            hand_over(gradients)
        return waiting

    def step(self, instance: DenseInstance, pending: Pending) -> None:
        if instance.spec.is_plugin:  # it may look at all its gradients together
            self._step_batch(instance, instance.owned, pending)
        elif not (self._widens or instance.packed):
            instance.step(self.stand_ins(instance.owned) if instance.is_shared_out else None)
        else:  # in batches, so that few fp32 copies are there at once
            copied = {*pending.gradients, *instance.packed}
            for batch in batches(p for p in instance.owned if p in copied):
                self._step_batch(instance, batch, pending)
            self._step_batch(instance, [p for p in instance.owned if p not in copied], pending)

    def _step_batch(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        _step_on(instance, self.stand_ins(batch), pending)


class MasterWeights(Native):
    """Each has an fp32 copy, which is what its optimizer moves."""

    _widens = True

    def keep(self, parameters: Iterable[Tensor], successors: Mapping[Tensor, Tensor]) -> None:
        earlier = {successors[p]: master for p, master in self.masters.items() if p in successors}
        self.masters = {
            p: torch.nn.Parameter(placed_like(earlier.get(p, p), p, torch.float32))
            for p in parameters
            if is_half(p) and not is_quantized(p)  # which rounds in its own way
        }

    def read_model(self, parameters: Iterable[Tensor]) -> None:
        # Only comparing finds every write: one through `.data` leaves no other trace.
        for batch in batches(p for p in parameters if p in self.masters):
            _take_over_writes(shards(batch), shards(self.masters[p] for p in batch))

    def write_model(self, parameters: Iterable[Tensor]) -> None:
        for batch in batches(p for p in parameters if p in self.masters):
            copy_all(batch, (self.masters[parameter] for parameter in batch))

    def _step_batch(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        if is_worth_cutting(instance, batch, pending):
            self._step_blocks(instance, batch[0], pending)
        else:
            self.read_model(batch)
            _step_on(instance, self.stand_ins(batch), pending)
            self.write_model(batch)

    def _step_blocks(self, instance: DenseInstance, parameter: Tensor, pending: Pending) -> None:
        blocks = blocks_of(parameter, instance.state_of(parameter), pending)
        for block, master in zip(blocks, cut(self.masters[parameter]), strict=True):
            _take_over_writes([block.weight], [master])
            instance.step_part(parameter, master, block.gradient, block.entry)
            block.weight.copy_(master)


class Stochastic(Native):
    """A batch at a time is widened to fp32 with its state, updated, and rounded back at random."""

    _widens = True

    def stand_ins(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: parameter for parameter in parameters if not is_half(parameter)}

    def _step_batch(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        if is_worth_cutting(instance, batch, pending):
            self._step_blocks(instance, batch[0], pending)
        elif any(parameter in pending.gradients for parameter in batch):
            self._step_widened(instance, batch, pending)
        else:
            _step_on(instance, self.stand_ins(batch), pending)

    def _step_widened(self, instance: DenseInstance, batch: list[Tensor], pending: Pending) -> None:
        state = instance.optimizer.state
        moments = {
            (parameter, key): value
            for parameter in batch
            for key, value in state.get(parameter, {}).items()
            if isinstance(value, Tensor) and is_half(value)
        }
        keys, halves = [*moments, *((p, _WEIGHT) for p in batch)], [*moments.values(), *batch]
        flat = Flat(halves, torch.float32)
        wide = dict(zip(keys, map(sharded_as, flat.views, halves), strict=True))
        try:
            for parameter, key in moments:
                state[parameter][key] = wide[parameter, key]
            _step_on(instance, {p: wide[p, _WEIGHT] for p in batch}, pending)
        finally:
            for (parameter, key), half in moments.items():
                state[parameter][key] = half
        starts = [first_counter(instance.names[p], key, pending.seed) for p, key in keys]
        round_at_random(flat.values, batch[0].dtype, draws_for(halves, starts, flat))
        copy_all(halves, flat.views)

    def _step_blocks(self, instance: DenseInstance, parameter: Tensor, pending: Pending) -> None:
        name, state = instance.names[parameter], instance.state_of(parameter)
        keys = [key for key, value in state.items() if is_half(value)]
        starts = [first_counter(name, key, pending.seed) for key in (*keys, _WEIGHT)]
        flat = torch.empty(0, dtype=torch.float32, device=parameter.device)
        for weight, gradient, entry, place in blocks_of(parameter, state, pending):
            halves, size = [*(entry[key] for key in keys), weight], gradient.numel()
            wide = flat.resize_(len(halves) * size).chunk(len(halves))
            torch._foreach_copy_(wide, halves)
            entry.update(zip(keys, wide, strict=False))
            instance.step_part(parameter, wide[-1], gradient, entry)
            draws = [d for start in starts for d in draws_from(start + place, size, flat.device)]
            round_at_random(flat, weight.dtype, draws)
            torch._foreach_copy_(halves, wide)


def _step_on(instance: DenseInstance, stand_ins: dict[Tensor, Tensor], pending: Pending) -> None:
    """Update the stand-ins, with their pending gradients. A packed weight gets a plain one."""
    halves = {p: pending.gradients[p] for p in stand_ins if p in pending.gradients}
    packed = [p for p in stand_ins if p in instance.packed and (p in halves or p.grad is not None)]
    for weight in packed:
        stand_ins[weight] = plain_copy(weight, instance.packed[weight])
        if weight.dtype == stand_ins[weight].dtype:
            stand_ins[weight].grad = weight.grad
    try:
        for parameter, gradient in in_fp32(halves, pending.correction):
            stand_ins[parameter].grad = gradient
        instance.step(stand_ins)
    finally:
        for parameter in halves:
            stand_ins[parameter].grad = None
    for weight in packed:
        write_packed(weight, stand_ins[weight], first_counter(instance.names[weight], pending.seed))


def _take_over_writes(weights: list[Tensor], masters: list[Tensor]) -> None:
    # On a CPU, where looking costs no wait, this is a quicker way to the usual answer.
    if weights[0].is_cpu and all(map(_rounds_to, masters, weights)):
        return
    actual, flat = Flat(weights).values, Flat(masters)
    is_untouched = flat.values.to(actual.dtype) == actual
    torch.where(is_untouched, flat.values, actual, out=flat.values)
    copy_all(masters, flat.views)


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Bit for bit, on a CPU. `torch.equal` takes several times as long."""
    rounded, actual = (t.view(torch.int16).numpy() for t in (master.to(weight.dtype), weight))
    return bool((rounded == actual).all())
