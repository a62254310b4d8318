"""Every private name of torch that we rely on.

`tests/test_torch_internals.py` says which of them an upgrade has moved.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

WRAPPED_ATTRIBUTES = {
    "DistributedModelParallel": "_dmp_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
"""For each class of wrapper, the attribute that holds the user's module."""

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)

NAMES_IN_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed._shard.sharded_tensor.metadata": {"TensorProperties", "MEM_FORMAT_ENCODING"},
    "torch.serialization": {"_get_layout"},
}
"""By module, those of torch's that the pickle in a checkpoint's `.metadata` may call."""


def cpu_multiplies_bf16() -> bool:
    """Whether it has fast kernels for the products of bf16 matrices."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # type: ignore[no-any-return]


# Modules. The public iterators leave out repeats, and are too slow for each step.


def direct_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def direct_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def persistent_buffer_names(module: nn.Module) -> Iterator[str]:
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            yield name


def remove_hooks(module: nn.Module, kind: type) -> None:
    """Those of this class, from the module and from the parameters that it holds directly."""
    with_options = (module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs)
    on_tensors = (p._backward_hooks for p in module._parameters.values() if p is not None)
    own = (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks)
    for hooks in filter(None, (*own, *on_tensors)):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            for holder in (hooks, *with_options):
                holder.pop(key, None)


def version_of(tensor: Tensor) -> int:
    """It rises with each write to the tensor or to a view of it, but for one through `.data`."""
    return tensor._version


def state_dict_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    """`when` is `state_dict_pre`, `state_dict_post`, or one of those after `load_`."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


def backward_pass_id() -> int:
    """Inside a backward pass, a number that no other one has."""
    return torch._C._current_graph_task_id()


def after_backward(function: Callable[[], None]) -> None:
    """Inside a backward pass: call it at the very end, after DDP has written its averages."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(function))


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    return vars(module).get("_ddp_params_and_buffers_to_ignore", ())  # type: ignore[no-any-return]


def active_ddp() -> DistributedDataParallel | None:
    """Inside a forward pass, the wrapper that runs it."""
    active: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return active


def may_run_out(wrapper: DistributedDataParallel) -> bool:
    """Whether it has been under `join()`, where a rank with no batch left makes no `step()`."""
    return bool(wrapper._join_config.enable and not wrapper._join_config.throw_on_early_termination)


# FSDP2. Under `set_requires_gradient_sync(False)`, it keeps gradients that are in no `.grad`.


def fsdp_holds_gradients(modules: Sequence[Any]) -> bool:
    return any(
        group._partial_reduce_output is not None or any(map(_holds_gradient, group.fsdp_params))
        for group in _fsdp_groups(modules)
    )


def fsdp_awaits_all_reduce(modules: Sequence[Any]) -> bool:
    return any(group._partial_reduce_output is not None for group in _fsdp_groups(modules))


def reduce_fsdp_gradients(modules: Sequence[Any]) -> None:
    """Do what the end of a synchronised backward pass would, which leaves them in `.grad`."""
    groups = _fsdp_groups(modules)
    flags = [(group.reduce_grads, group.all_reduce_grads) for group in groups]
    states = {id(s._state_ctx): s for s in (module._get_fsdp_state() for module in modules)}
    for group in groups:
        group.reduce_grads = group.all_reduce_grads = True
    for state in states.values():
        was_last, state._state_ctx.is_last_backward = state._state_ctx.is_last_backward, True
        state._root_post_backward_final_callback()
        state._state_ctx.is_last_backward = was_last
    for group, earlier in zip(groups, flags, strict=True):
        group.reduce_grads, group.all_reduce_grads = earlier


def drop_fsdp_gradients(modules: Sequence[Any]) -> None:
    for group in _fsdp_groups(modules):
        group._partial_reduce_output = None
        for parameter in filter(_holds_gradient, group.fsdp_params):
            parameter.unsharded_accumulated_grad = parameter._unsharded_param.grad = None


def fsdp_rank_count(modules: Sequence[Any]) -> int:
    """Over how many ranks it averages gradients."""
    return max((group.mesh_info.mesh.size() for group in _fsdp_groups(modules)), default=1)


def _holds_gradient(parameter: Any) -> bool:
    unsharded = getattr(parameter, "_unsharded_param", None)
    has_plain = unsharded is not None and unsharded.grad is not None
    return has_plain or parameter.unsharded_accumulated_grad is not None


def _fsdp_groups(modules: Sequence[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (module._get_fsdp_state() for module in modules):
        several = getattr(state, "_fsdp_param_groups", None)  # an older torch has one at most
        groups += [state._fsdp_param_group] if several is None else several
    return list(filter(None, groups))


# Sharded tensors and their checkpoints.


def sharded_tensor(
    local: Mapping[Any, Tensor], pieces: Sequence[tuple[Any, Any, int]], ranks: ProcessGroup | None
) -> Tensor:
    """This rank's pieces, by offset, as one tensor that torch.distributed.checkpoint can reshard.

    `pieces` has the offset, size and rank of every rank's.
    """
    from torch.distributed._shard import sharded_tensor as api

    sample = next(iter(local.values()))
    places = {
        offset: api.ShardMetadata(list(offset), list(size), f"rank:{rank}/{sample.device}")
        for offset, size, rank in pieces
    }
    size = [max(at[dim] + size[dim] for at, size, _ in pieces) for dim in range(sample.dim())]
    metadata = api.ShardedTensorMetadata(
        list(places.values()), torch.Size(size), api.TensorProperties(dtype=sample.dtype)
    )
    shards = [api.Shard(tensor, places[offset]) for offset, tensor in local.items()]
    return api.ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=ranks
    )


def is_sharded_tensor(value: object) -> bool:
    api = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return api is not None and isinstance(value, api.ShardedTensor)


def dtensor(shard: Tensor, mesh: Any, placements: Sequence[Any], like: Tensor) -> Tensor:
    """With the shape of `like`. `from_local` would move an offloaded shard to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def dtensor_offset(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard lies in the whole, as a checkpoint takes it."""
    return tuple(dtensor.__create_chunk_list__()[0].offsets)


def storage_info(file: str, offset: int, length: int) -> Any:
    """The place of an item on the disk. torch's format pickles this very class."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def put_at(tree: dict[str, Any], path: tuple[str | int, ...], value: Any) -> None:
    """Undo a checkpoint's flattening of one value. A number in the path is a place in a list."""
    from torch.distributed.checkpoint._traverse import set_element

    set_element(tree, path, value)
