"""Dense gradients over the micro-batches of one update."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzopt import torch_internals
from tzopt.dense.gradients import Correction
from tzopt.distributed.ddp import averaged_by
from tzopt.distributed.unsynced import UnsyncedSums
from tzopt.inventory import Successors
from tzopt.model.batches import batches, shards, wide_copies, wide_dtype, widened
from tzopt.model.copying import fill, fits, placed_like
from tzopt.model.tensors import is_dtensor
from tzopt.snapshot import WINDOW_KEY, Snapshot
from tzopt.step.loss_scale import rescaling
from tzopt.step.run import Run
from tzopt.step.stage import MicroBatch, Stage, Update


class Accumulate(Stage):
    """Hosts zero and unscale `.grad`, so the sums are kept apart from it, in fp32 at least."""

    closure_obstacle = "`gradient_accumulation_steps`"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sums: dict[Tensor, Tensor] = {}
        self._spent: dict[Tensor, Tensor] = {}
        """The last window's sums on a CPU. Each is freed only when its successor can take its
        memory, which would otherwise go back to the system and be slow to get again."""
        self._unsynced: list[UnsyncedSums] = []
        """One for each DDP wrapper."""

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return run.recipe.accumulates

    def follow_model(self, successors: Successors) -> None:
        earlier = {successors[p]: total for p, total in self._sums.items() if p in successors}
        self._sums.clear()
        self._spent.clear()
        for p, total in earlier.items():
            self._sums[p] = total if total.is_sparse else placed_like(total, p, wide_dtype(p))
        for sums in self._unsynced:
            sums.parameters = self._dense_in(sums.wrapper)

    def _dense_in(self, wrapper: DistributedDataParallel) -> list[Tensor]:
        averaged = set(averaged_by(wrapper))
        return [parameter for parameter in self.run.dense if parameter in averaged]

    def _follow_ddp(self) -> None:
        known = {sums.wrapper: sums for sums in self._unsynced}
        self._unsynced = [
            known.pop(wrapper)
            if wrapper in known
            else UnsyncedSums(wrapper, self._dense_in(wrapper), self._sums)
            for wrapper in self.run.ddp.wrappers
        ]
        for superseded in known.values():
            superseded.stop_lending()

    def is_unsynced(self) -> bool:
        """Whether the last backward pass left each rank with a gradient of its own."""
        self._follow_ddp()
        shared = (sums for sums in self._unsynced if sums.wrapper.process_group.size() > 1)
        is_in_ddp = any(not sums.is_syncing for sums in shared)
        return is_in_ddp or torch_internals.fsdp_holds_gradients(self.run.inventory.fsdp_modules)

    def zero_grad(self) -> None:
        for sums in self._unsynced:
            sums.zero_grad()

    def check_flush(self) -> None:
        if any(parameter.grad is not None for parameter in self.run.dense):
            raise RuntimeError("`flush()` would lose the last backward pass: call `step()` first")

    def collect(self, batch: MicroBatch) -> None:
        self._follow_ddp()
        for sums in self._unsynced:
            sums.end_micro_batch()
        self._add_gradients(batch.unscale)

    def gather(self, update: Update) -> None:
        """Average the sums over the ranks, if the last backward pass has not."""
        for sums in self._unsynced:
            sums.reduce()
            if sums.missed_a_sync:
                update.unaveraged.append((sums.wrapper.process_group, {*averaged_by(sums.wrapper)}))
        fsdp_modules = self.run.inventory.fsdp_modules
        if torch_internals.fsdp_awaits_all_reduce(fsdp_modules):
            raise RuntimeError(
                "an update is due, but FSDP has not all-reduced its gradients: call "
                "`set_requires_all_reduce(True)` before the last backward pass of a window"
            )
        if torch_internals.fsdp_holds_gradients(fsdp_modules):
            torch_internals.reduce_fsdp_gradients(fsdp_modules)
            self._add_gradients(1.0)
        update.gradients, update.are_in_place = self._sums, False
        update.divisor = self.run.clock.micro_batches

    def clear_window(self) -> None:
        self._spent = {p: total for p, total in self._sums.items() if total.is_cpu}
        self._sums.clear()
        for sums in self._unsynced:
            sums.clear()
        for parameter in self.run.dense:
            parameter.grad = None

    def save(self, snapshot: Snapshot) -> None:
        fsdp_modules = self.run.inventory.fsdp_modules
        is_apart = any(sums.differ_by_rank for sums in self._unsynced)
        if is_apart or torch_internals.fsdp_holds_gradients(fsdp_modules):
            self.run.recipe.warn(
                "lost-state",
                "the state is taken in mid-window, while each rank has gradients of its own",
                "use `tzopt.save_checkpoint`, which shares them first",
            )
        for parameter, total in self._sums.items():
            name = self.run.names[parameter]
            if is_dtensor(total):
                snapshot.entries.setdefault(name, {})[WINDOW_KEY] = total
                snapshot.values["window"]["is_sharded"] = True
            else:
                snapshot.tensors.setdefault(WINDOW_KEY, {})[name] = total.to_dense()

    def load(self, snapshot: Snapshot) -> None:
        if not self.run.clock.micro_batches:
            return
        copies, unsharded = [], snapshot.tensors.get(WINDOW_KEY, {})
        for parameter in self.run.dense:
            name = self.run.names[parameter]
            saved = snapshot.entries.get(name, {}).get(WINDOW_KEY, unsharded.get(name))
            if name not in snapshot.misfits and fits(saved, parameter, name in snapshot.grown):
                self._sums[parameter] = torch.zeros_like(parameter, dtype=wide_dtype(parameter))
                copies.append((saved, self._sums[parameter]))
        fill(copies)
        Correction(rescaling(self.run, snapshot)).apply(self._sums)
        for sums in self._unsynced:
            sums.doubt()

    def _add_gradients(self, unscale: float) -> None:
        found = {p: gradient for p in self.run.dense if (gradient := p.grad) is not None}
        for parameter in [p for p in found if found[p].is_sparse or self._has_sparse_sum(p)]:
            (gradient,) = _taken([parameter], found)
            total = gradient.to(wide_dtype(parameter)) * unscale
            if (earlier := self._sums.get(parameter)) is not None:
                # torch adds a sparse tensor to a dense one, but not the other way round.
                total = total + earlier if earlier.is_sparse else earlier + total
            self._sums[parameter] = total
        later = [parameter for parameter in found if parameter in self._sums]
        first = [parameter for parameter in found if parameter not in self._sums]
        for batch in batches(first):
            for parameter in batch:
                self._spent.pop(parameter, None)
            sums = wide_copies([found[parameter] for parameter in batch], like=batch)
            if unscale != 1:
                torch._foreach_mul_(shards(sums), unscale)
            self._sums.update(zip(batch, sums, strict=True))
        # Freed after the sums are allocated, so that the next backward pass reuses their memory.
        _taken(first, found)
        for batch in batches(later):
            terms = widened(shards(_taken(batch, found)))
            torch._foreach_add_(shards(self._sums[p] for p in batch), terms, alpha=unscale)

    def _has_sparse_sum(self, parameter: Tensor) -> bool:
        return parameter in self._sums and self._sums[parameter].is_sparse


def _taken(batch: list[Tensor], gradients: dict[Tensor, Tensor]) -> list[Tensor]:
    """Removes them from the parameters and from `gradients`, so that they can be freed."""
    for parameter in batch:
        parameter.grad = None
    return [gradients.pop(parameter) for parameter in batch]
