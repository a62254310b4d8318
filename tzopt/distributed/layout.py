"""Who holds what. We talk only over process groups that the model already uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzopt.distributed.ddp import DdpFinder
from tzopt.model.tensors import is_dtensor


class Ranks(NamedTuple):
    """A process group, and the device on which its collectives take their tensors."""

    group: dist.ProcessGroup
    device: torch.device

    def gather(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        sent = mine.to(self.device)
        everyones = [torch.empty_like(sent) for _ in range(self.group.size())]
        dist.all_gather(everyones, sent, self.group)
        return torch.stack(everyones).to(mine.device)


Split = tuple[Ranks, ...]
"""The groups over which each rank has other values of a tensor; none where each has all of it."""


class Layout:
    def __init__(
        self, ddp: DdpFinder, parameters: Iterable[Tensor], of_tables: Sequence[Ranks]
    ) -> None:
        self._ddp, self._of_tables = ddp, of_tables
        self._on_meshes = list({p.device_mesh: p for p in parameters if is_dtensor(p)}.values())

    @property
    def wrappers(self) -> list[DistributedDataParallel]:
        """Each DDP over several ranks that is known so far."""
        return [wrapper for wrapper in self._ddp.wrappers if wrapper.process_group.size() > 1]

    def split_of(self, parameter: Tensor) -> Split:
        if not is_dtensor(parameter):
            return ()
        mesh, placements = parameter.device_mesh, enumerate(parameter.placements)
        dims = (dim for dim, placement in placements if not placement.is_replicate())
        return tuple(Ranks(mesh.get_group(dim), parameter.device) for dim in dims)

    def by_split(self, parameters: Iterable[Tensor]) -> dict[Split, list[Tensor]]:
        found = defaultdict(list)
        for parameter in parameters:
            found[self.split_of(parameter)].append(parameter)
        return found

    def mean(self, value: float) -> float:
        for ranks in self.all_ranks():
            total = torch.tensor(value, dtype=torch.float64, device=ranks.device)
            dist.all_reduce(total, group=ranks.group)
            value = total.item() / ranks.group.size()
        return value

    def differ_in(self, values: list[int]) -> list[bool]:
        """For each of these, whether any rank has another. Every rank gets the same answer."""
        bounds = torch.tensor([values, [-value for value in values]], dtype=torch.int64)
        for ranks in self.all_ranks():
            bounds = ranks.gather(bounds).amax(dim=0)
        differs: list[bool] = (bounds[0] != -bounds[1]).tolist()
        return differs

    def all_ranks(self) -> list[Ranks]:
        """One after the other, these groups reach every rank that trains the model."""
        found: dict[tuple[int, ...], Ranks] = {}
        for ranks in self._groups_in_use():
            if ranks.group.size() > 1:
                found.setdefault(tuple(dist.get_process_group_ranks(ranks.group)), ranks)
        return list(found.values())

    def _groups_in_use(self) -> Iterator[Ranks]:
        for wrapper in self.wrappers:
            yield Ranks(wrapper.process_group, wrapper.device)
        for parameter in self._on_meshes:
            for group in parameter.device_mesh.get_all_groups():
                yield Ranks(group, parameter.device)
        yield from self._of_tables
