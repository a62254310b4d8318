"""ZeRO stage 1: each parameter has one rank that keeps its state, updates it and sends it out.

The shares are those of torch's `ZeroRedundancyOptimizer`. That class leaves no room for master
weights between its update and its broadcast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.diagnostics import Span, mistake
from tzopt.model.shards import has_ranks, is_dtensor
from tzopt.runtime.groups import ParamGroup


class StateSharding:
    def __init__(
        self, groups: Sequence[ParamGroup], ranks: dist.ProcessGroup | None, span: Span
    ) -> None:
        if not has_ranks():
            help = "call `torch.distributed.init_process_group` before `tzopt.build`, or remove it"
            raise mistake(
                "wrong-order", "`enable_state_sharding` needs a process group", help, span
            )
        if any(is_dtensor(parameter) for group in groups for parameter in group["params"]):
            help = "remove `enable_state_sharding`"
            raise mistake("conflict", "FSDP shards the state already", help, span)
        self._ranks = ranks or dist.group.WORLD
        self.members = dist.get_process_group_ranks(self._ranks)
        self._owners: dict[Tensor, int] = {}
        loads = dict.fromkeys(self.members, 0)
        for group in groups:
            for parameter in sorted(group["params"], key=Tensor.numel, reverse=True):
                owner = self._owners[parameter] = min(loads, key=loads.__getitem__)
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
