"""Who holds what. We talk only over process groups that the model uses or the program has named."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzopt.distributed.ddp import DdpFinder, averaged_by
from tzopt.distributed.declaration import Declaration
from tzopt.distributed.ranks import own_rank, rank_count
from tzopt.model.tensors import is_dtensor
from tzopt.torch_internals import may_run_out


class Ranks(NamedTuple):
    """A process group, and the device on which its collectives take their tensors."""

    group: dist.ProcessGroup
    device: torch.device

    @classmethod
    def of(cls, group: dist.ProcessGroup, near: torch.device) -> Ranks:
        """For tensors on `near`, which under CPU offloading is not where NCCL takes them."""
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if near.type in kinds:
            return cls(group, near)
        for kind in kinds:
            if (module := torch.get_device_module(kind)).is_available():
                index = "" if kind == "cpu" else f":{module.current_device()}"
                return cls(group, torch.device(kind + index))
        world = dist.group.WORLD
        return cls(world if world and group.size() == world.size() else group, near)

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(dist.get_process_group_ranks(self.group))

    def gather(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        sent = mine.to(self.device)
        everyones = [torch.empty_like(sent) for _ in range(self.group.size())]
        dist.all_gather(everyones, sent, self.group)
        return torch.stack(everyones).to(mine.device)


Groups = tuple[Ranks, ...]
"""A collective over each in turn reaches all their ranks, as over the axes of a mesh."""


def mesh_groups(tensor: Tensor, is_replicated: bool) -> Groups:
    """Those of a DTensor's mesh over which it is replicated, or else those over which it is not."""
    if not is_dtensor(tensor):
        return ()
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    dims = (dim for dim, placement in placements if placement.is_replicate() == is_replicated)
    return tuple(Ranks.of(mesh.get_group(d), tensor.device) for d in dims if mesh.size(d) > 1)


class Layout:
    """For each parameter, the ranks that have other values of it, and those that have the same."""

    def __init__(
        self,
        ddp: DdpFinder,
        declaration: Declaration,
        parameters: Sequence[Tensor],
        of_tables: Sequence[Ranks],
    ) -> None:
        self._ddp, self._of_tables = ddp, of_tables
        device = parameters[0].device if parameters else torch.device("cpu")
        self.stages: Groups = tuple(Ranks.of(group, device) for group in declaration.of_stages)
        """Over these, the other ranks have other parameters."""
        one_of_each = {p.device_mesh: p for p in parameters if is_dtensor(p)}.values()
        self._of_meshes = [
            Ranks.of(group, p.device)
            for p in one_of_each
            for group in p.device_mesh.get_all_groups()
        ]
        self._averaging = {
            p: _of_ddp(wrapper) for wrapper in self.wrappers for p in averaged_by(wrapper)
        }
        self._apart: dict[Tensor, Groups] = {
            parameter: (_of_ddp(wrapper),)
            for wrapper in self.wrappers
            for parameter in wrapper.parameters()
            if parameter not in self._averaging and not is_dtensor(parameter)
        }
        self._declared: list[Ranks] = []
        for module, groups in declaration.of_modules:
            declared = [Ranks.of(group, device) for group in groups]
            self._declared += declared
            for parameter in module.parameters():
                shown = {ranks.members for ranks in mesh_groups(parameter, is_replicated=False)}
                self._apart[parameter] = tuple(r for r in declared if r.members not in shown)

    @property
    def wrappers(self) -> list[DistributedDataParallel]:
        """Each DDP over several ranks that is known so far."""
        return [wrapper for wrapper in self._ddp.wrappers if wrapper.process_group.size() > 1]

    @property
    def has_unlike_ranks(self) -> bool:
        """Whether another rank has parameters that are no part of any of this one's."""
        return bool(self.stages) or any(self._apart.values())

    @property
    def may_run_out(self) -> bool:
        """Whether some ranks may make fewer steps than others, and so miss our collectives."""
        return any(map(may_run_out, self.wrappers))

    def apart_over(self, parameter: Tensor) -> Groups:
        """Where each rank has another tensor in its place, as with experts."""
        return self._apart.get(parameter, ())

    def split_over(self, parameter: Tensor) -> Groups:
        """Where each rank has other values of it."""
        return mesh_groups(parameter, is_replicated=False) + self.apart_over(parameter)

    def copied_over(self, parameter: Tensor) -> Groups:
        """Where each rank should have the same values of it."""
        by_ddp = (self._averaging[parameter],) if parameter in self._averaging else ()
        if by_ddp or is_dtensor(parameter) or parameter in self._apart:
            return mesh_groups(parameter, is_replicated=True) + by_ddp
        return _distinct(self._of_meshes)  # as beside tensor parallelism

    def by_split(self, parameters: Iterable[Tensor]) -> dict[Groups, list[Tensor]]:
        found = defaultdict(list)
        for parameter in parameters:
            found[self.split_over(parameter)].append(parameter)
        return found

    def in_this_stage(self) -> Groups:
        """They reach every rank that has these layers."""
        of_wrappers = map(_of_ddp, self.wrappers)
        return _distinct([*of_wrappers, *self._of_meshes, *self._of_tables, *self._declared])

    def everyone(self) -> Groups:
        """They reach every rank that trains the model."""
        return self.in_this_stage() + self.stages

    def count_readers(self, by_fsdp: int) -> int:
        """How many ranks of this stage have batches of their own. Tensor parallel ones share."""
        by_ddp = max((wrapper.process_group.size() for wrapper in self.wrappers), default=1)
        return max([by_ddp * by_fsdp, *(ranks.group.size() for ranks in self._of_tables)])

    def count_unknown_ranks(self) -> int:
        """Those of the job that no wrapper, mesh or declaration accounts for."""
        is_known = [float(rank == own_rank()) for rank in range(rank_count())]
        return largest(is_known, self.everyone()).count(0)


def _of_ddp(wrapper: DistributedDataParallel) -> Ranks:
    return Ranks(wrapper.process_group, wrapper.device)


def _distinct(groups: Iterable[Ranks]) -> Groups:
    found: dict[tuple[int, ...], Ranks] = {}
    for ranks in groups:
        if ranks.group.size() > 1:
            found.setdefault(ranks.members, ranks)
    return tuple(found.values())


def mean(value: float, groups: Groups) -> float:
    for ranks in groups:
        total = torch.tensor(value, dtype=torch.float64, device=ranks.device)
        dist.all_reduce(total, group=ranks.group)
        value = total.item() / ranks.group.size()
    return value


def largest(values: Sequence[float], groups: Groups) -> list[float]:
    found = torch.tensor(values, dtype=torch.float64, device="cpu")
    for ranks in groups:
        found = ranks.gather(found).amax(dim=0)
    return found.tolist()


def differ(values: Sequence[int], groups: Groups) -> list[bool]:
    """For each of these, whether any rank has another. Every rank gets the same answer."""
    bounds = largest([*values, *(-value for value in values)], groups)
    return [high != -low for high, low in zip(bounds, bounds[len(values) :], strict=False)]
