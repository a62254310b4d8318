"""A model's parameters and tables, under the names that its author gave them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from operator import attrgetter, is_not
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tzopt.dense.kernels import facts_of
from tzopt.diagnostics import config_error, listing
from tzopt.model.tensors import is_dtensor
from tzopt.model.twins import find_twins, share_again
from tzopt.model.wrappers import BufferSlot, Visit, is_a, reshard, stages_of, walk
from tzopt.plan.facts import ParameterFacts
from tzopt.resolve.name_index import Traits
from tzopt.tables.discover import TableFinder, is_sharded_collection
from tzopt.tables.table import Table
from tzopt.torch_internals import NORMS, direct_children, direct_parameters, ignored_by_ddp

Successors = dict[Tensor, Tensor]
"""For each parameter that lives on after a change of the model, itself or what has replaced it."""

_FORM = attrgetter("dtype", "device", "shape")


class Inventory:
    """Of a model as it is now. A parameter that has been trainable stays so, with its state."""

    def __init__(
        self, model: nn.Module, earlier: Inventory | None = None, thawed: Collection[str] = ()
    ) -> None:
        """`thawed` count as trainable, whatever their `requires_grad`."""
        self.model = model
        self.ddp_wrappers: list[DistributedDataParallel] = []
        self.fsdp_modules: list[nn.Module] = []
        self.buffers: dict[BufferSlot, str] = {}
        """Those outside tables, with their names."""
        self.renormalised: list[str] = []
        self.names: dict[Tensor, tuple[str, ...]] = {}
        """Of every parameter, in the model's order, but for sharded tables, which come last."""
        self.left_by_ddp: set[Tensor] = set()
        """Those that the model tells DDP to ignore, whether or not it is wrapped yet."""
        self._traits: dict[nn.Module, dict[str, Traits]] = {stage: {} for stage in stages_of(model)}
        self._class_names: dict[tuple[type, type], frozenset[str]] = {}
        self._holders: dict[Tensor, nn.Module] = {}
        self._registries: list[dict[str, Any]] = []
        finder = TableFinder()
        for visit in walk(Visit(model), is_sharded_collection):
            finder.visit(visit)
            if not is_sharded_collection(visit.module):
                self._note(visit)
        share_again(earlier.twins if earlier else {})
        self.twins: dict[Tensor, Tensor] = find_twins(
            p for p in self.names if p not in finder.tables
        )
        for twin, first in self.twins.items():
            self.names[first] += self.names.pop(twin)
        self._shapes = {p: tuple(p.shape) for p in self.names if not nn.parameter.is_lazy(p)}
        self.tables, self.kernels = list(finder.tables.values()), finder.kernels
        self.self_updating = finder.self_updating
        self.names |= {t.parameter: (t.facts.parameter,) for t in self.tables if t.is_in_kernel}

        self.successors: Successors = {}
        self.planned_names = self.names
        """What the rules see. A parameter that is renamed in a run, as by pruning, keeps these."""
        trained = {p for p, names in self.names.items() if p.requires_grad or names[0] in thawed}
        if earlier:
            self._go_on_from(earlier)
            trained |= {self.successors[p] for p in earlier.trainable if p in self.successors}
        for table in self.tables:
            if table.facts.parameter in thawed and not table.is_in_kernel:
                table.facts = replace(table.facts, trainable=True)
        dense = {p: names for p, names in self.planned_names.items() if p not in finder.tables}
        self.trainable: dict[Tensor, tuple[str, ...]] = {
            p: names for p, names in dense.items() if p in trained
        }
        self.untrainable = {p: names for p, names in dense.items() if p not in trained}
        self._may_thaw = [p for p in self._shapes if not p.requires_grad and p not in trained]
        self._watched = [p for p in self._shapes if p not in self.untrainable]
        self._members, self._forms = self._members_now(), self._forms_now()

    def _note(self, visit: Visit) -> None:
        module = visit.module
        if is_a(module, "FullyShardedDataParallel"):
            message = f"{visit.label} is wrapped in FSDP1, which hides parameters' names and shapes"
            raise config_error("unsupported", message, "use `torch.distributed.fsdp.fully_shard`")
        if isinstance(module, DistributedDataParallel):
            self.ddp_wrappers.append(module)
        if is_a(module, "FSDPModule"):
            self.fsdp_modules.append(module)
        if not type(module).__module__.startswith(("torchrec", "fbgemm")):
            for slot, name in visit.buffers():
                self.buffers.setdefault(slot, name)
        # FSDP2 swaps gathered copies in and out, and TorchScript has no dicts.
        swaps = self.fsdp_modules and any(is_dtensor(p) for _, p in visit.parameters())
        registries = [direct_children(module), *([] if swaps else [direct_parameters(module)])]
        self._registries += [registry for registry in registries if isinstance(registry, dict)]
        if ignored := ignored_by_ddp(module):
            self.left_by_ddp.update(p for name, p in module.named_parameters() if name in ignored)
        for name, parameter in visit.parameters():
            self._note_parameter(visit, name, parameter)

    def _note_parameter(self, visit: Visit, name: str, parameter: Tensor) -> None:
        module, (as_written, holder) = visit.module, visit.as_written(name)
        self.names[parameter] = (*self.names.get(parameter, ()), name)
        self._holders.setdefault(parameter, holder)
        if (kinds := (type(module), type(holder))) not in self._class_names:
            self._class_names[kinds] = frozenset(c.__name__ for k in kinds for c in k.__mro__)
        classes = self._class_names[kinds]
        stage = next((m for m in (*visit.parents, module) if m in self._traits), module)
        self._traits[stage][name] = Traits(
            ndim=0 if nn.parameter.is_lazy(parameter) else parameter.ndim,
            module_types=classes,
            as_written=as_written,
            convolution_groups=getattr(holder, "groups", 1) if "_ConvNd" in classes else 1,
            in_norm=isinstance(module, NORMS),
        )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            self.renormalised.append(name)

    def _go_on_from(self, earlier: Inventory) -> None:
        by_name = {names[0]: p for p, names in self.names.items() if p not in earlier.names}
        for old, names in earlier.names.items():
            new = old if old in self.names else by_name.get(names[0])
            if new is None or self._shapes.get(new) != earlier._shapes.get(old):
                continue
            # One in another module, such as a new head, has nothing to do with the old one.
            if new is old or self._holders.get(new) is earlier._holders.get(old):
                self.successors[old] = new
        for first in earlier.twins.values():
            names, new = earlier.names[first], self.successors.get(first)
            if new is not None and is_dtensor(new) and len(self.names[new]) < len(names):
                message = f"{listing(names)} were on one memory, and sharding has parted them"
                help = "tie them before you shard, as the model's `tie_weights()` does"
                raise config_error("tied-weight", message, help)
        kept = {new: earlier.planned_names[old] for old, new in self.successors.items()}
        planned = {
            p: kept[p] if len(kept.get(p, ())) == len(names) else names
            for p, names in self.names.items()
        }
        if len({*chain(*planned.values())}) == sum(map(len, planned.values())):
            self.planned_names = planned
        known = {table.parameter: table for table in earlier.tables}
        self.tables = [_continued(known.get(table.parameter), table) for table in self.tables]
        self.kernels = earlier.kernels

    def _members_now(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, self._registries))]

    def _forms_now(self) -> list[object]:
        return [
            *chain.from_iterable(self._registries),
            *[parameter.requires_grad for parameter in self._may_thaw],
            *map(_FORM, self._watched),
            *map(Tensor.stride, self._watched),
            *map(Tensor.data_ptr, self.twins),
        ]

    def is_outdated(self) -> bool:
        """Whether a parameter has been added, replaced, renamed, thawed, cast or moved since."""
        members = self._members_now()
        if any(map(is_not, members, self._members)):
            # Offloading may swap the frozen weights at every step, which is nothing to us.
            pairs = zip(members, self._members, strict=False)
            changed = ((new, old) for new, old in pairs if new is not old)
            if any(old not in self.untrainable or _may_train(new) for new, old in changed):
                return True
        return self._forms_now() != self._forms

    def traits_by_stage(self) -> list[dict[str, Traits]]:
        """Under each name that the rules see, in the model's order."""
        pairs = zip(chain(*self.names.values()), chain(*self.planned_names.values()), strict=True)
        planned = dict(pairs)
        return [{planned[name]: t for name, t in found.items()} for found in self._traits.values()]

    def facts(self, parameter: Tensor) -> ParameterFacts:
        names = self.trainable[parameter]
        if nn.parameter.is_lazy(parameter):
            help = "run one batch through it first"
            raise config_error("wrong-order", f"`{names[0]}` is lazy", help)
        return facts_of(parameter, names)

    def reshard(self) -> None:
        """FSDP2 may have kept gathered copies of the weights, which no write to them reaches."""
        for module in self.fsdp_modules:
            reshard(module)

    def floating_buffers(self) -> dict[BufferSlot, str]:
        return {slot: name for slot, name in self.buffers.items() if slot.get().is_floating_point()}


def _may_train(member: object) -> bool:
    return not isinstance(member, Tensor) or member.requires_grad


def _continued(known: Table | None, found: Table) -> Table:
    """Updaters and hooks hold on to the object, so that stays the same."""
    if known is None:
        return found
    now = found.facts
    known.facts = replace(
        known.facts,
        trainable=known.facts.trainable or now.trainable,
        itemsize=now.itemsize,
        device=now.device,
        shape=now.shape,
    )
    return known
