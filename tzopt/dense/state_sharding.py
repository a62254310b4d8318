"""ZeRO stage 1: each parameter has one rank that keeps its state, updates it and sends it out.

The shares are those of torch's `ZeroRedundancyOptimizer`. That class leaves no room for master
weights between its update and its broadcast.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.diagnostics import Span, config_error, listing
from tzopt.distributed.layout import Layout, Ranks, differ
from tzopt.distributed.ranks import has_ranks, own_rank
from tzopt.groups import LiveGroup
from tzopt.model.checksums import checksums
from tzopt.model.tensors import is_dtensor


class StateSharding:
    def __init__(self, span: Span) -> None:
        if not has_ranks():
            message = "`enable_state_sharding` needs a process group"
            help = "call `torch.distributed.init_process_group` before `tzopt.build`, or remove it"
            raise config_error("wrong-order", message, help, span)
        self._span = span
        self._owners: dict[Tensor, tuple[Ranks, int]] = {}
        """Among the ranks that have a copy. A parameter that has no copies is not here."""
        self._has_checked = False

    @property
    def is_shared_out(self) -> bool:
        return any(ranks.group.size() > 1 for ranks, _ in self._owners.values())

    def follow_model(self, successors: Mapping[Tensor, Tensor]) -> None:
        """A parameter's state stays on its rank."""
        self._owners = {
            successors[p]: owner for p, owner in self._owners.items() if p in successors
        }

    def share_out(
        self, groups: Sequence[LiveGroup], layout: Layout, unique: Collection[Tensor]
    ) -> None:
        """Give each parameter that has no owner to the rank with the least of these groups."""
        by_size = (sorted(group.parameters, key=Tensor.numel, reverse=True) for group in groups)
        parameters = [parameter for members in by_size for parameter in members]
        if any(map(is_dtensor, parameters)):
            help = "remove `enable_state_sharding`"
            raise config_error("conflict", "FSDP shards the state already", help, self._span)
        loads = Counter[int]()
        for parameter in sorted(parameters, key=lambda parameter: parameter not in self._owners):
            if (ranks := _copies_of(parameter, layout, unique)) is None:
                self._owners.pop(parameter, None)
                continue
            least_loaded = min(ranks.members, key=loads.__getitem__)
            earlier, owner = self._owners.setdefault(parameter, (ranks, least_loaded))
            if earlier.members != ranks.members:
                message = "the state is sharded over other ranks than those of the model's DDP"
                help = "give `tzopt.build` the DDP wrapper"
                raise config_error("wrong-order", message, help, self._span)
            loads[owner] += parameter.numel()

    def check_copies_are_equal(self, names: Mapping[Tensor, str]) -> None:
        """Once, before any weight is sent."""
        if self._has_checked:
            return
        for ranks in dict.fromkeys(ranks for ranks, _ in self._owners.values()):
            weights = [weight for weight, (its, _) in self._owners.items() if its == ranks]
            parted = [names[weight] for weight in weights]
            if not differ([len(weights)], (ranks,))[0]:
                parted = list(compress(parted, differ(checksums(weights), (ranks,))))
            if parted:
                raise config_error(
                    "conflict",
                    f"state sharding would overwrite {listing(parted)}, which differ by rank",
                    "say so in `split_over`, or start every rank from the same weights",
                    self._span,
                )
        self._has_checked = True

    def is_mine(self, parameter: Tensor) -> bool:
        return parameter not in self._owners or self._owners[parameter][1] == own_rank()

    def broadcast(self, instead: Mapping[Tensor, Tensor]) -> None:
        """Give every rank the owner's value of each parameter, or of what is there `instead`."""
        sent = [
            dist.broadcast(instead.get(p, p).detach(), owner, ranks.group, async_op=True)
            for p, (ranks, owner) in self._owners.items()
        ]
        for work in sent:
            work.wait()
        torch.autograd.graph.increment_version(list(self._owners))


def _copies_of(parameter: Tensor, layout: Layout, unique: Collection[Tensor]) -> Ranks | None:
    """With no DDP in sight, one may yet wrap the model, or the loop may average by hand."""
    if copies := layout.copied_over(parameter):
        return copies[0]
    if layout.stages or layout.apart_over(parameter) or parameter in unique:
        return None
    assert dist.group.WORLD
    return Ranks(dist.group.WORLD, parameter.device)
