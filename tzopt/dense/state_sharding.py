"""ZeRO stage 1: each parameter has one rank that keeps its state, updates it and sends it out.

The shares are those of torch's `ZeroRedundancyOptimizer`. That class leaves no room for master
weights between its update and its broadcast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.diagnostics import Span, config_error
from tzopt.distributed.ranks import has_ranks
from tzopt.groups import LiveGroup
from tzopt.model.tensors import is_dtensor


class StateSharding:
    def __init__(self, ranks: dist.ProcessGroup | None, span: Span) -> None:
        if not has_ranks():
            message = "`enable_state_sharding` needs a process group"
            help = "call `torch.distributed.init_process_group` before `tzopt.build`, or remove it"
            raise config_error("wrong-order", message, help, span)
        self._ranks, self._span = ranks or dist.group.WORLD, span
        self.members = dist.get_process_group_ranks(self._ranks)
        self._owners: dict[Tensor, int] = {}

    def follow_model(self, successors: Mapping[Tensor, Tensor]) -> None:
        """A parameter's state stays on its rank."""
        self._owners = {successors[p]: rank for p, rank in self._owners.items() if p in successors}

    def share_out(self, groups: Sequence[LiveGroup]) -> None:
        """Give each parameter that has no owner to the rank with the least of these groups."""
        by_size = (sorted(group.parameters, key=Tensor.numel, reverse=True) for group in groups)
        parameters = [parameter for members in by_size for parameter in members]
        if any(map(is_dtensor, parameters)):
            help = "remove `enable_state_sharding`"
            raise config_error("conflict", "FSDP shards the state already", help, self._span)
        loads = dict.fromkeys(self.members, 0)
        for parameter in sorted(parameters, key=lambda parameter: parameter not in self._owners):
            owner = self._owners.setdefault(parameter, min(loads, key=loads.__getitem__))
            loads[owner] += parameter.numel()

    def is_mine(self, parameter: Tensor) -> bool:
        return self._owners[parameter] == dist.get_rank()

    def broadcast(self, instead: Mapping[Tensor, Tensor]) -> None:
        """Give every rank the owner's value of each parameter, or of what is there `instead`."""
        sent = [
            dist.broadcast(instead.get(p, p).detach(), owner, self._ranks, async_op=True)
            for p, owner in self._owners.items()
        ]
        for work in sent:
            work.wait()
        torch.autograd.graph.increment_version(list(self._owners))
