"""DDP averages only the parameters that were trainable when it wrapped the model."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.parallel import DistributedDataParallel

from tzopt.distributed.ddp import average_gradients, averaged_by
from tzopt.inventory import Successors
from tzopt.model.hooks import Hook
from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update
from tzopt.torch_internals import after_backward, tensors_in


class LateJoiners(Stage):
    """It averages the gradients of the others. Where DDP has done so too, that changes nothing.

    It does so as the backward pass ends, since a loop may clip or unscale them before `step()`.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._outsiders: dict[DistributedDataParallel, list[Tensor]] = {}
        """The dense parameters that have joined late, or may yet."""
        self._averaged: set[Tensor] = set()

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.layout.wrappers and (run.late_joiners or run.inventory.untrainable))

    def follow_model(self, successors: Successors) -> None:
        run, hooked = self.run, self._outsiders
        joiners = set(run.late_joiners)
        outsiders = {*joiners.intersection(run.dense), *run.inventory.untrainable}
        outsiders |= {twin for twin, first in run.inventory.twins.items() if first in outsiders}
        self._outsiders, self._late = {}, {}
        for wrapper in run.layout.wrappers:
            parameters = averaged_by(wrapper)
            self._outsiders[wrapper] = [p for p in parameters if p in outsiders]
            self._late[wrapper] = joiners.intersection(parameters)
            if wrapper not in hooked:
                wrapper.register_forward_hook(Hook(self._after_forward))

    def _after_forward(self, wrapper: DistributedDataParallel, _: Any, output: Any) -> None:
        self._averaged.clear()
        thawed = [p for p in self._outsiders.get(wrapper, ()) if p.requires_grad]
        if thawed and wrapper.require_backward_grad_sync:
            average = partial(self._average_in_place, wrapper, thawed)
            outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            register_multi_grad_hook(outputs, lambda _: after_backward(average), mode="any")

    def _average_in_place(self, wrapper: DistributedDataParallel, parameters: list[Tensor]) -> None:
        means = {p: gradient for p in parameters if (gradient := p.grad) is not None}
        average_gradients(means, parameters, wrapper.process_group)
        for parameter, mean in means.items():
            parameter.grad = mean.to(parameter.dtype)
        self._averaged.update(parameters)

    def gather(self, update: Update) -> None:
        for wrapper, late in self._late.items():
            update.unaveraged.append((wrapper.process_group, late))
            dense = [parameter for parameter in self._outsiders[wrapper] if parameter in late]
            if not update.are_in_place:
                average_gradients(update.gradients, dense, wrapper.process_group)
            elif not self._averaged.issuperset(dense):
                self._average_in_place(wrapper, dense)

    def clear_window(self) -> None:
        self._averaged.clear()
