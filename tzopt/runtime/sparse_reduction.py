"""What goes wrong when DDP reduces the sparse gradient of a plain table."""

from __future__ import annotations

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tzopt.diagnostics import listing, mistake
from tzopt.model.shards import has_ranks
from tzopt.model.wrappers import averaged_by, every_ddp
from tzopt.runtime.inventory import Inventory
from tzopt.tables.hooks import Hook
from tzopt.tables.table import Table


def guard_sparse_gradients(inventory: Inventory) -> None:
    plain = [t for t in inventory.tables if t.collection is None and t.parameter.requires_grad]
    if not (plain and has_ranks()):
        return
    if dist.get_world_size() > 1:
        # DDP divides it in place, and its values may be another layer's gradient as well.
        for table in plain:
            table.parameter.register_hook(Hook(Tensor.clone))
    if inventory.ddp_wrappers:
        _refuse_nccl(plain, inventory.ddp_wrappers)
    elif "nccl" in dist.get_backend_config():

        def once(_: Tensor) -> None:
            """A host may add DDP later. This runs just before that would fail."""
            for hook in hooks:
                hook.remove()
            _refuse_nccl(plain, every_ddp())

        hooks = [table.parameter.register_hook(Hook(once)) for table in plain]


def _refuse_nccl(tables: list[Table], wrappers: Iterable[DistributedDataParallel]) -> None:
    """It has no sparse all-reduce, and its own error names no table and no remedy."""
    for wrapper in wrappers:
        averaged = set(averaged_by(wrapper))
        names = [
            table.name
            for table in tables
            if table.parameter in averaged and _is_nccl(wrapper, table.parameter.device.type)
        ]
        if names:
            raise mistake(
                "unsupported",
                f"NCCL cannot reduce the sparse gradients of {listing(names)} under DDP",
                "put these tables in a TorchRec collection, sharded or not; or give DDP "
                '`process_group=torch.distributed.new_group(backend="gloo")`; or make them '
                "`sparse=False`, which leaves them to `dense_optimizer`",
            )


def _is_nccl(wrapper: DistributedDataParallel, device: str) -> bool:
    return f"{device}:nccl" in dist.get_backend_config(wrapper.process_group).split(",")
