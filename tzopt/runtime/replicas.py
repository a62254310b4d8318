"""The other ranks that train this model. We talk only over process groups that it already uses."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzopt.model.shards import has_ranks, is_dtensor
from tzopt.model.wrappers import averaged_by, every_ddp
from tzopt.runtime.inventory import Inventory


class Replicas:
    def __init__(self, inventory: Inventory, trained: Collection[Tensor]) -> None:
        self._inventory, self._trained = inventory, trained
        self._wrappers: list[DistributedDataParallel] | None = None
        self._on_meshes = list({p.device_mesh: p for p in trained if is_dtensor(p)}.values())

    def find_wrappers(self) -> list[DistributedDataParallel]:
        """Each DDP over several ranks that has some of our parameters."""
        if not has_ranks() or dist.get_world_size() == 1:
            return []
        wrappers = self._inventory.ddp_wrappers or [w for w in every_ddp() if self.averaged_by(w)]
        return [wrapper for wrapper in wrappers if wrapper.process_group.size() > 1]

    @property
    def wrappers(self) -> list[DistributedDataParallel]:
        """As they are once training has begun."""
        if self._wrappers is None:
            self._wrappers = self.find_wrappers()
        return self._wrappers

    def averaged_by(self, wrapper: DistributedDataParallel) -> list[Tensor]:
        return [parameter for parameter in averaged_by(wrapper) if parameter in self._trained]

    def mean(self, value: float) -> float:
        for ranks, device in self._groups():
            total = torch.tensor(value, dtype=torch.float64, device=device)
            dist.all_reduce(total, group=ranks)
            value = total.item() / ranks.size()
        return value

    def differ_in(self, values: list[int]) -> list[bool]:
        """For each of these, whether any rank has another. Every rank gets the same answer."""
        bounds = torch.tensor([values, [-value for value in values]], dtype=torch.int64)
        for ranks, device in self._groups():
            everyones = [torch.empty_like(bounds, device=device) for _ in range(ranks.size())]
            dist.all_gather(everyones, bounds.to(device), ranks)
            bounds = torch.stack(everyones).amax(dim=0).cpu()
        differs: list[bool] = (bounds[0] != -bounds[1]).tolist()
        return differs

    def _groups(self) -> list[tuple[dist.ProcessGroup, torch.device]]:
        """One after the other, they reach every rank."""
        found: dict[tuple[int, ...], tuple[dist.ProcessGroup, torch.device]] = {}
        for ranks, device in self._uses():
            if ranks.size() > 1:
                found.setdefault(tuple(dist.get_process_group_ranks(ranks)), (ranks, device))
        return list(found.values())

    def _uses(self) -> Iterator[tuple[dist.ProcessGroup, torch.device]]:
        for wrapper in self.wrappers:
            yield wrapper.process_group, wrapper.device
        for parameter in self._on_meshes:
            for ranks in parameter.device_mesh.get_all_groups():
                yield ranks, parameter.device
        for table in self._inventory.tables:
            if table.is_in_kernel and table.ranks:
                yield table.ranks, torch.device(table.facts.device)
