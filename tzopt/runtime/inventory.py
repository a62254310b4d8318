"""A model's parameters and tables, under the names that its author gave them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tzopt.diagnostics import mistake
from tzopt.model.shards import is_dtensor
from tzopt.model.wrappers import NORMS, BufferSlot, Visit, is_a, reshard, walk
from tzopt.plan.facts import ParameterFacts
from tzopt.resolve.name_index import Traits
from tzopt.runtime.kernels import missing_kernels
from tzopt.tables.discover import TableFinder, is_sharded_collection


def facts_of(tensor: Tensor, names: tuple[str, ...]) -> ParameterFacts:
    return ParameterFacts(
        names,
        tuple(tensor.shape),
        str(tensor.dtype),
        tensor.element_size(),
        tensor.device.type,
        is_plain=tensor.is_floating_point() and tensor.is_contiguous(),
        is_distributed=is_dtensor(tensor),
        lacks_kernels=missing_kernels(tensor.device),
    )


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"expected the model, a torch.nn.Module, not a {type(model).__name__}; "
                "parameter groups go in `params=`"
            )
        self.model = model
        self.ddp_wrappers: list[DistributedDataParallel] = []
        self.fsdp_modules: list[nn.Module] = []
        self.buffers: dict[BufferSlot, str] = {}
        """Those outside tables, with their names."""
        self.renormalised: list[str] = []
        self.traits: dict[str, Traits] = {}
        self._names: dict[nn.Parameter, list[str]] = {}
        self._in_norms: set[nn.Parameter] = set()
        finder = TableFinder()
        for visit in walk(Visit(model), is_sharded_collection):
            finder.visit(visit)
            if not is_sharded_collection(visit.module):
                self._note(visit)
        self.tables, self.kernels = list(finder.tables.values()), finder.kernels
        self.self_updating = finder.self_updating
        self.names = {p: tuple(names) for p, names in self._names.items()}
        """Of every parameter, in the model's order, but for sharded tables, which come last."""
        self.names |= {t.parameter: (t.facts.parameter,) for t in self.tables if t.is_in_kernel}
        dense = {p: names for p, names in self.names.items() if p not in finder.tables}
        self.trainable = {p: names for p, names in dense.items() if p.requires_grad}
        self.untrainable = {p: names for p, names in dense.items() if not p.requires_grad}

    def _note(self, visit: Visit) -> None:
        module = visit.module
        if is_a(module, "FullyShardedDataParallel"):
            message = f"{visit.label} is wrapped in FSDP1, which hides parameters' names and shapes"
            raise mistake("unsupported", message, "use `torch.distributed.fsdp.fully_shard`")
        if isinstance(module, DistributedDataParallel):
            self.ddp_wrappers.append(module)
        if is_a(module, "FSDPModule"):
            self.fsdp_modules.append(module)
        if not type(module).__module__.startswith(("torchrec", "fbgemm")):
            for slot, name in visit.buffers():
                self.buffers.setdefault(slot, name)
        for name, parameter in visit.parameters():
            self._names.setdefault(parameter, []).append(name)
            ndim = 0 if nn.parameter.is_lazy(parameter) else parameter.ndim
            classes = frozenset(cls.__name__ for cls in type(module).__mro__)
            self.traits[name] = Traits(ndim, classes)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                self.renormalised.append(name)
            if isinstance(module, NORMS):
                self._in_norms.add(parameter)

    def facts(self, parameter: nn.Parameter) -> ParameterFacts:
        names = self.trainable[parameter]
        if nn.parameter.is_lazy(parameter):
            raise mistake("wrong-order", f"`{names[0]}` is lazy", "run one batch through it first")
        return replace(facts_of(parameter, names), in_norm=parameter in self._in_norms)

    def reshard(self) -> None:
        """FSDP2 may have kept gathered copies of the weights, which no write to them reaches."""
        for module in self.fsdp_modules:
            reshard(module)

    def floating_buffers(self) -> dict[str, BufferSlot]:
        return {n: slot for slot, n in self.buffers.items() if slot.get().is_floating_point()}

    def name_groups(self, params: Iterable[Any]) -> list[tuple[tuple[str, ...], dict[str, Any]]]:
        """Parameter groups as torch takes them, as each one's names and options."""
        given = list(params)
        if not given or not isinstance(given[0], dict):
            given = [{"params": given}]
        tables = {table.parameter: table for table in self.tables}
        groups, seen = [], set()
        for index, group in enumerate(given):
            options, names, holds = dict(group), [], f"group {index} of `params` holds"
            members = options.pop("params")
            for member in [members] if isinstance(members, Tensor) else members:
                parameter: Any = member[1] if isinstance(member, tuple) else member
                if parameter in self.trainable:
                    names.append(name := self.trainable[parameter][0])
                    if name in seen:
                        raise mistake("bad-group", f"`{name}` is in `params` twice", "keep one")
                    seen.add(name)
                elif parameter in tables and options:
                    help = "that follows `sparse_optimizer`: leave it out"
                    raise mistake("bad-group", f"{holds} table `{tables[parameter].name}`", help)
                elif parameter not in tables and parameter not in self.untrainable:
                    message = f"{holds} a tensor that is not the model's"
                    raise mistake("bad-group", message, "register it in the model, or leave it out")
            groups.append((tuple(names), options))
        return groups
