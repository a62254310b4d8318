"""A model's tables: those of TorchRec collections, sharded or not, and plain sparse embeddings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from tzopt.diagnostics import config_error
from tzopt.model.tensors import is_dtensor
from tzopt.model.wrappers import Visit, is_a
from tzopt.plan.facts import SelfUpdating, TableFacts
from tzopt.tables import internals
from tzopt.tables.table import Kernel, Piece, Table

_REPLICATED = "under DDP each rank would hand its rows to other ids: shard it"
_ITEMSIZES = {"FP32": 4, "FP16": 2, "BF16": 2}
_KNOWN_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


class TableFinder:
    """Collects the tables of the modules that it is shown."""

    def __init__(self) -> None:
        self.tables: dict[nn.Parameter, Table] = {}
        self.kernels: list[Kernel] = []
        self.self_updating: list[SelfUpdating] = []

    def visit(self, visit: Visit) -> None:
        module, path, ranks, parents = visit
        manager = parents[-1] if parents and internals.manages_collisions(parents[-1]) else None
        self._note_self_updating(visit)
        if is_sharded_collection(module):
            self._add_sharded(module, path, manager)
        elif is_a(module, "EmbeddingBagCollection", "EmbeddingCollection"):
            self._add_collection(visit, manager)
        elif _is_plain_table(module):
            name = path.removesuffix(".") or "weight"
            self._add(_module_table(module, name, f"{path}weight", ranks))
        elif is_a(module, "SplitTableBatchedEmbeddingBagsCodegen"):
            raise config_error(
                "unsupported",
                f"{visit.label} is a fused kernel with an optimizer of its own, which the config "
                "would not reach",
                "use an `EmbeddingBagCollection` or `EmbeddingCollection`",
            )

    def _note_self_updating(self, visit: Visit) -> None:
        module = visit.module
        if _has_own_optimizer(module) and not any(map(_has_own_optimizer, visit.parents)):
            names = tuple(visit.path + name for name, _ in module.named_parameters())
            tables = tuple(name.split(".")[-2] for name in names if name.count(".") > 1)
            self.self_updating.append(SelfUpdating(visit.label, names, tables))
        elif not self._is_table(module):
            for name, parameter in visit.parameters():
                is_new = not any(name in known.parameters for known in self.self_updating)
                if internals.steps_in_backward(parameter) and is_new:
                    self.self_updating.append(SelfUpdating(f"`{name}`", (name,)))

    def _is_table(self, module: nn.Module) -> bool:
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        return is_embedding and bool(module.sparse or module.weight in self.tables)

    def _add_collection(self, visit: Visit, manager: nn.Module | None) -> None:
        collection, path, ranks, _ = visit
        holder = _holder(collection)
        for config in internals.table_configs(collection):
            module = collection.get_submodule(f"{holder}.{config.name}")
            table = _module_table(
                module, config.name, f"{path}{holder}.{config.name}.weight", ranks
            )
            table.collection, table.manager = collection, manager
            table.attachment = internals.attachment_of(config)
            table.facts = replace(
                table.facts,
                trainable=table.facts.trainable and _is_trainable(config),
                needs_kernel=_REPLICATED if manager is not None and table.world_size > 1 else None,
                paths=_paths(path, holder, config.name),
            )
            self._add(table)

    def _add_sharded(self, sharded: nn.Module, path: str, manager: nn.Module | None) -> None:
        configs = internals.table_configs(sharded)
        tables = {config.name: _sharded_table(sharded, config, path, manager) for config in configs}
        if not any(table.parameter in self.tables for table in tables.values()):
            self.kernels += internals.kernels_of(sharded, tables)
        for table in tables.values():
            self._add(table)

    def _add(self, table: Table) -> None:
        known = self.tables.setdefault(table.parameter, table)
        if known is table or (known.collection is not None and table.collection is None):
            return
        names = tuple(dict.fromkeys(known.facts.names + table.facts.names))
        known.facts = replace(known.facts, names=names, paths=known.facts.paths + table.facts.paths)
        known.modules += [module for module in table.modules if module not in known.modules]


def is_sharded_collection(module: nn.Module) -> bool:
    return is_a(module, "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")


def is_in_key_value_store(sharded: Any) -> bool:
    """Whether it has a table on an SSD or the like, which only its own kernel can reach."""
    kernels = {sharding.compute_kernel for sharding in sharded.module_sharding_plan.values()}
    return not kernels <= {*_KNOWN_KERNELS, "dense"}


def _has_own_optimizer(module: nn.Module) -> bool:
    """As `FusedEmbeddingBagCollection` has. Those of sharded collections are ours."""
    if not hasattr(type(module), "fused_optimizer") or is_a(module, "DistributedModelParallel"):
        return False
    return not any(map(is_sharded_collection, module.modules()))


def _is_trainable(config: Any) -> bool:
    """TorchEasyRec leaves a feature's `trainable` on its table's config."""
    return bool(getattr(config, "trainable", True))


def _paths(collection: str, holder: str, name: str) -> tuple[str, ...]:
    short = collection.removesuffix(internals.INSIDE_MANAGER)
    return f"{collection}{name}", f"{short}{name}", f"{collection}{holder}.{name}"


def _is_plain_table(module: nn.Module) -> bool:
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    return is_sparse and isinstance(module.weight, nn.Parameter)


def _holder(collection: nn.Module) -> str:
    return "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"


def _module_table(module: Any, name: str, parameter: str, ranks: ProcessGroup | None) -> Table:
    weight = module.weight
    if is_dtensor(weight):
        raise config_error(
            "unsupported",
            f"table `{name}` is sharded by FSDP, whose gradients do not name the looked-up rows",
            "put it in `ignored_params`, shard it with TorchRec, or make it `sparse=False`",
        )
    form = tuple(weight.shape), weight.element_size(), weight.device.type
    facts = TableFacts((name,), parameter, *form, trainable=weight.requires_grad)
    return Table(facts, weight, [module], ranks=ranks)


def _sharded_table(sharded: Any, config: Any, path: str, manager: nn.Module | None) -> Table:
    name, holder = config.name, _holder(sharded)
    sharding, attachment = sharded.module_sharding_plan[name], internals.attachment_of(config)
    pieces = []
    if sharding.sharding_type != "data_parallel":
        if sharding.compute_kernel not in _KNOWN_KERNELS:
            message = f"table `{name}` uses the compute kernel `{sharding.compute_kernel}`"
            help = 'tzopt cannot train that: constrain it to `compute_kernels=["fused"]`'
            raise config_error("unsupported", message, help)
        pieces = [
            Piece(tuple(shard.shard_offsets), tuple(shard.shard_sizes), shard.placement.rank())
            for shard in sharding.sharding_spec.shards
        ]
    facts = TableFacts(
        (name,),
        f"{path}{holder}.{name}.weight",
        (config.num_embeddings, config.embedding_dim),
        _ITEMSIZES.get(config.data_type.name, 1),
        internals.device_of(sharded).type,
        "sharded" if pieces else "data_parallel",
        len({piece.offset[1] for piece in pieces}) or 1,
        (attachment.requires_grad if attachment else True) and _is_trainable(config),
        _needs_kernel(sharded, config, sharding.compute_kernel),
        is_off_device=sharding.compute_kernel.startswith("fused_uvm"),
        paths=_paths(path, holder, name),
    )
    weight = getattr(sharded, holder)[name].weight
    return Table(
        facts, weight, [], sharded, attachment, pieces, internals.ranks_of(sharded), manager
    )


def _needs_kernel(sharded: Any, config: Any, compute_kernel: str) -> str | None:
    if compute_kernel == "fused_uvm_caching":
        return "it is cached, so its newest rows may be only in the cache"
    if compute_kernel == "fused_uvm":
        return "it is in host memory"
    if config.data_type.name not in _ITEMSIZES:
        return f"it is quantized to {config.data_type.name}"
    if internals.is_two_dimensional(sharded):
        return "it is replicated by 2D parallelism, which synchronises only the kernel's state"
    return None
