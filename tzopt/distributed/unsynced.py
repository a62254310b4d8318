"""Accumulation under DDP's `no_sync()`, with one all-reduce in a window.

DDP averages whatever is in `.grad` at the end of a synchronised backward pass, but `step()` has
taken the earlier gradients away by then. So as such a pass begins, they are put back.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from tzopt.distributed.ddp import average_gradients, averaged_by
from tzopt.model.hooks import Hook


class UnsyncedSums:
    """Averaging what is equal on all ranks changes nothing, so in doubt, a sum is averaged."""

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        parameters: Sequence[Tensor],
        sums: dict[Tensor, Tensor],
    ) -> None:
        self.wrapper, self.parameters = wrapper, parameters
        self._sums = sums
        self._hooks: list[RemovableHandle] = []
        self._is_lent = self.differ_by_rank = False
        self._sums_differ = bool(sums)  # a wrapper that is found late may have missed some passes
        self.missed_a_sync = bool(sums)
        """Whether any pass of this window was unsynchronised. Tables' rows are not put back."""
        self._ddp_expects_more = False
        """Whether a window has ended unsynchronised, unknown to a DDP that notes which parameters
        are used. Its next reduction fails unless all that it has noted have a gradient."""
        self.is_syncing: bool = wrapper.require_forward_param_sync
        wrapper.register_forward_pre_hook(Hook(self._before_forward))

    def _before_forward(self, wrapper: DistributedDataParallel, _: object) -> None:
        if torch.is_grad_enabled():
            self.is_syncing = wrapper.require_backward_grad_sync

    def _before_gradient(self, _: Tensor) -> None:
        """All at once, for DDP also averages the parameters that this pass does not reach."""
        if not self.is_syncing or self._is_lent:
            return
        self._is_lent = True
        for parameter in self.parameters:
            if (total := self._sums.get(parameter)) is not None:
                lent = total.to(parameter.dtype, copy=True)
                parameter.grad = lent if parameter.grad is None else lent.add_(parameter.grad)
            elif self._ddp_expects_more and parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        if self.wrapper.find_unused_parameters:
            self._stand_in_for_dropped()

    def _stand_in_for_dropped(self) -> None:
        """DDP has also noted the use of frozen parameters and tables, of which we keep no sums."""
        ours, modules = set(self.parameters), self.wrapper.modules()
        sparse = {module.weight for module in modules if getattr(module, "sparse", None) is True}
        for parameter in averaged_by(self.wrapper):
            if parameter not in ours and parameter.grad is None and parameter.requires_grad:
                zeros = torch.zeros_like(parameter[:0] if parameter in sparse else parameter)
                if parameter in sparse:
                    ids = zeros.new_empty(1, 0, dtype=torch.long)
                    zeros = torch.sparse_coo_tensor(
                        ids, zeros, parameter.shape, check_invariants=False
                    )
                parameter.grad = zeros

    def zero_grad(self) -> None:
        self._is_lent = False

    def end_micro_batch(self) -> None:
        """Call before the gradients are added to the sums."""
        if self._is_lent:
            for parameter in self.parameters:
                if (gradient := parameter.grad) is not None:
                    self._sums.pop(parameter, None)
                    if self._ddp_expects_more and not gradient.any():  # the zeros that we lent
                        parameter.grad = None
            self._ddp_expects_more = self.differ_by_rank = False
            self.stop_lending()
        if not self.is_syncing:
            self._sums_differ = self.missed_a_sync = True
            self.differ_by_rank = self.wrapper.process_group.size() > 1
            if not self._hooks:
                trainable = (p for p in self.wrapper.parameters() if p.requires_grad and p.is_leaf)
                self._hooks = [p.register_hook(self._before_gradient) for p in trainable]

    def reduce(self) -> None:
        if self._sums_differ:
            average_gradients(self._sums, self.parameters, self.wrapper.process_group)
        self.differ_by_rank = False

    def doubt(self) -> None:
        """After a load, which may have brought each rank sums of its own."""
        self._sums_differ = self.missed_a_sync = True

    def clear(self) -> None:
        self._ddp_expects_more |= self._sums_differ and self.wrapper.find_unused_parameters
        if not self._ddp_expects_more:
            self.stop_lending()
        self._is_lent = self._sums_differ = self.missed_a_sync = self.differ_by_rank = False

    def stop_lending(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._is_lent, self._sums_differ = [], False, False
