"""The tables in one module: a TorchRec collection, sharded or not, or a plain sparse embedding."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from tzopt.config.diagnostics import ConfigError
from tzopt.plan.facts import TableFacts
from tzopt.tables import internals
from tzopt.tables.table import Kernel, Piece, Table

_MANAGED = "it has managed collisions, which hand its rows to other ids"
_ITEMSIZES = {"FP32": 4, "FP16": 2, "BF16": 2}
_BY_ROW = ("row_wise", "table_row_wise")
_KNOWN_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


def is_collection(module: nn.Module) -> bool:
    return internals.is_a(module, "EmbeddingBagCollection", "EmbeddingCollection")


def is_sharded_collection(module: nn.Module) -> bool:
    return internals.is_a(module, "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")


def is_plain_table(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and isinstance(module.weight, nn.Parameter)
    )


def is_foreign_kernel(module: nn.Module) -> bool:
    """A self-updating kernel outside the collections that we know."""
    return internals.is_a(module, "SplitTableBatchedEmbeddingBagsCodegen")


def plain_table(module: Any, path: str, ranks: ProcessGroup | None) -> Table:
    name = path.removesuffix(".") or "weight"
    return _module_table(module, name, f"{path}weight", ranks, None)


def collection_tables(
    collection: nn.Module, path: str, ranks: ProcessGroup | None, managed: bool
) -> list[Table]:
    holder, tables = _holder(collection), []
    for config in internals.table_configs(collection):
        module = collection.get_submodule(holder).get_submodule(config.name)
        parameter = f"{path}{holder}.{config.name}.weight"
        table = _module_table(module, config.name, parameter, ranks, _MANAGED if managed else None)
        table.collection, table.promise = collection, internals.promise_of(config)
        tables.append(table)
    return tables


def sharded_tables(sharded: Any, path: str, managed: bool) -> tuple[list[Table], list[Kernel]]:
    tables = {
        config.name: _sharded_table(sharded, config, path, managed)
        for config in internals.table_configs(sharded)
    }
    kernels = [
        Kernel(module, [tables[name] for name in names], offsets)
        for module, names, offsets in internals.kernels_of(sharded)
    ]
    return list(tables.values()), kernels


def misdivided_tables(sharded: Any) -> list[str]:
    """Beside a row-wise MEAN table, TorchRec divides these by the bag's length too, in error."""
    plan, configs = sharded.module_sharding_plan, internals.table_configs(sharded)
    by_row = {c.name for c in configs if plan[c.name].sharding_type in _BY_ROW}
    means = {c.name for c in configs if hasattr(c, "pooling") and c.pooling.name == "MEAN"}
    return [c.name for c in configs if c.name not in by_row] if means & by_row else []


def _holder(collection: nn.Module) -> str:
    return "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"


def _module_table(
    module: Any, name: str, parameter: str, ranks: ProcessGroup | None, needs_kernel: str | None
) -> Table:
    weight = module.weight
    if internals.is_a(weight, "DTensor"):
        raise ConfigError(
            f"table `{name}` is sharded by FSDP, whose gradients do not say which rows were looked "
            "up: put it in `ignored_params`, shard it with TorchRec, or make it `sparse=False`"
        )
    facts = TableFacts(
        (name,),
        parameter,
        tuple(weight.shape),
        weight.element_size(),
        weight.device.type,
        trainable=weight.requires_grad,
        needs_kernel=needs_kernel,
    )
    return Table(facts, weight, [module], ranks=ranks)


def _sharded_table(sharded: Any, config: Any, path: str, managed: bool) -> Table:
    name, holder = config.name, _holder(sharded)
    sharding, promise = sharded.module_sharding_plan[name], internals.promise_of(config)
    pieces = []
    if sharding.sharding_type != "data_parallel":
        if sharding.compute_kernel not in _KNOWN_KERNELS:
            raise ConfigError(
                f"table `{name}` uses the compute kernel `{sharding.compute_kernel}`, which tzopt "
                'cannot train: constrain it to `compute_kernels=["fused"]`'
            )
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
        promise.trainable if promise else True,
        _MANAGED if managed else _needs_kernel(sharded, config, sharding.compute_kernel),
    )
    weight = getattr(sharded, holder)[name].weight
    return Table(facts, weight, [], sharded, promise, pieces, internals.ranks_of(sharded))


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
