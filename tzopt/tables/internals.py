"""Every private name of TorchRec and FBGEMM that we rely on.

`tests/tables/test_internals.py` says which of them an upgrade has moved.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from tzopt.model.wrappers import is_a
from tzopt.tables.table import Attachment, Kernel, Table
from tzopt.torch_internals import direct_children, direct_parameters

_ATTACHMENT = "tzopt_attachment"
SHARDED_EVICT = "_evict"
KERNEL_KEY = "_batch_key"
"""An optimizer's argument that no kernel gets. Only tables with equal keys share a kernel."""
INSIDE_MANAGER = "_embedding_module."


def manages_collisions(module: nn.Module) -> bool:
    return "_managed_collision_collection" in direct_children(module)


def collisions_of(manager: nn.Module) -> nn.Module:
    return manager.get_submodule("_managed_collision_collection")


def hidden_modules(module: Any) -> Iterator[nn.Module]:
    """A sharded collection keeps its kernels out of its children."""
    for lookup in vars(module).get("_lookups", ()):
        yield from lookup.modules()


def fused_params_by_module_type(model: nn.Module) -> dict[str, Mapping[str, Any]]:
    """Those of the sharders that `DistributedModelParallel` was given."""
    return {
        kind.__name__: getattr(sharder, "_e_sharder", sharder).fused_params or {}
        for module in model.modules()
        for kind, sharder in vars(module).get("_sharder_map", {}).items()
        if hasattr(getattr(sharder, "_e_sharder", sharder), "fused_params")
    }


def steps_in_backward(parameter: nn.Parameter) -> bool:
    """Whether `apply_optimizer_in_backward` has given it an optimizer."""
    return bool(getattr(parameter, "_in_backward_optimizers", None))


def remove_tags(module: nn.Module) -> None:
    """All that `attach` has left on it."""
    for parameter in direct_parameters(module).values():
        arguments = getattr(parameter, "_optimizer_kwargs", [None])[0]
        if parameter is not None and isinstance(arguments, _KernelArguments):
            untag(parameter)
    for config in vars(module).get(_configs_name(module), ()):
        if not is_a(module, "ShardedModule"):  # a later build needs those of a sharded one
            vars(config).pop(_ATTACHMENT, None)


def table_configs(collection: nn.Module) -> list[Any]:
    """Of a collection, sharded or not."""
    configs: list[Any] = getattr(collection, _configs_name(collection))
    return configs


def _configs_name(collection: nn.Module) -> str:
    is_pooled = hasattr(collection, "_embedding_bag_configs")
    return "_embedding_bag_configs" if is_pooled else "_embedding_configs"


def leave_attachments(collection: nn.Module, attachments: dict[str, Attachment]) -> None:
    """Table configs are all that survives sharding. Copy them, as other models may share them."""
    configs = [copy.copy(config) for config in table_configs(collection)]
    for config in configs:
        setattr(config, _ATTACHMENT, attachments[config.name])
    setattr(collection, _configs_name(collection), configs)


def attachment_of(config: Any) -> Attachment | None:
    return getattr(config, _ATTACHMENT, None)


def is_tagged(weight: nn.Parameter) -> bool:
    return hasattr(weight, "_optimizer_classes")


class _KernelArguments(dict[str, Any]):
    """An `EmbeddingCollection` would put the type of the tagged class in place of ours."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "optimizer" or key not in self:
            super().__setitem__(key, value)


def tag(weight: Any, cls: type, kwargs: dict[str, Any], kernel_key: str) -> None:
    """Tell sharding which kernel to make. Only tables with equal keys will share one.

    These are the tags of `apply_optimizer_in_backward`, without its hook and its optimizer. The
    planner sizes the state by `cls`, and the kernel is the `optimizer` of `kwargs`.
    """
    weight._optimizer_classes = [cls]
    weight._optimizer_kwargs = [_KernelArguments(kwargs | {KERNEL_KEY: kernel_key})]
    weight._in_backward_optimizers = []  # hand-made plans look for it


def untag(weight: Any) -> None:
    """DDP takes the gradients away from a model that has tags."""
    del weight._optimizer_classes, weight._optimizer_kwargs, weight._in_backward_optimizers


def ranks_of(sharded: Any) -> ProcessGroup | None:
    ranks: ProcessGroup | None = sharded._env.process_group
    return ranks


def is_two_dimensional(sharded: Any) -> bool:
    return is_a(sharded._env, "ShardingEnv2D")


def device_of(sharded: Any) -> torch.device:
    return torch.device(sharded._device or "cpu")


def kernels_of(sharded: Any, tables: Mapping[str, Table]) -> Iterator[Kernel]:
    """Each FBGEMM module on this rank."""
    for lookup in sharded._lookups:
        for wrapper in getattr(lookup, "module", lookup)._emb_modules:
            shards = wrapper.config.embedding_tables
            offsets = [
                s.local_metadata.shard_offsets if s.local_metadata else (0, 0) for s in shards
            ]
            yield Kernel(
                wrapper.emb_module,
                [tables[shard.name] for shard in shards],
                [(row, column) for row, column in offsets],
                [shard.num_features() for shard in shards],
                shards[0].fused_params or {},
                getattr(wrapper, "fused_optimizer", None),
            )


def wrapped_optimizer(optimizer: Any) -> Any:
    """What a `KeyedOptimizerWrapper` or an `OptimizerWrapper` is around, or None."""
    return getattr(optimizer, "_optimizer", None)


def set_kernel_step(kernel: Any, step: int) -> None:
    kernel.set_optimizer_step(step)
    kernel.iter_cpu.fill_(step)  # the copy that kernels use, which that leaves alone


def is_weighted(sharded: Any) -> bool:
    return bool(getattr(sharded, "_is_weighted", False))  # a collection of sequences has no such
