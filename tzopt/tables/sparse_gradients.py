"""Making the sparse gradients of unsharded tables safe for hosts and for DDP."""

from __future__ import annotations

from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tzopt.diagnostics import config_error, listing
from tzopt.distributed.ddp import DdpFinder, averaged_by
from tzopt.distributed.ranks import has_ranks
from tzopt.model.hooks import hook_gradient
from tzopt.tables.table import Table


def guard_sparse_gradients(tables: list[Table], ddp: DdpFinder) -> None:
    if tables:
        _register_sparse_norm()
    for table in tables:
        # Its values are the output's gradient itself, which may be another layer's as well. DDP
        # divides them in place, and so does a host that clips.
        if any(isinstance(module, nn.Embedding) for module in table.modules):
            hook_gradient(table.parameter, _with_values_of_its_own)
    plain = [table for table in tables if table.collection is None]
    _refuse_nccl(plain, ddp)
    if has_ranks() and "nccl" in dist.get_backend_config() and not ddp.wrappers:
        for table in plain:  # a host may add DDP later, and this runs just before that would fail
            hook_gradient(table.parameter, partial(_refuse_nccl, plain, ddp))


def _with_values_of_its_own(gradient: Tensor) -> Tensor:
    return gradient.clone() if gradient.is_sparse else gradient


def _refuse_nccl(tables: list[Table], ddp: DdpFinder, *_: Tensor) -> None:
    """It has no sparse all-reduce, and its own error names no table and no remedy."""
    tables = [table for table in tables if table.parameter.requires_grad]
    for wrapper in ddp.wrappers:
        on_nccl = [table for table in tables if _is_nccl(wrapper, table.parameter.device.type)]
        averaged = set(averaged_by(wrapper)) if on_nccl else set()
        if names := [table.name for table in on_nccl if table.parameter in averaged]:
            raise config_error(
                "unsupported",
                f"NCCL cannot reduce the sparse gradients of {listing(names)} under DDP",
                "put these tables in a TorchRec collection, sharded or not; or give DDP "
                '`process_group=torch.distributed.new_group(backend="gloo")`; or make them '
                "`sparse=False`, which leaves them to `dense_optimizer`",
            )


def _is_nccl(wrapper: DistributedDataParallel, device: str) -> bool:
    return f"{device}:nccl" in dist.get_backend_config(wrapper.process_group).split(",")


@cache
def _register_sparse_norm() -> torch.library.Library:
    """Trainer and Lightning take the norm of every gradient, and torch has none for a sparse one.

    This only turns that error into the right answer. The cache keeps the library alive.
    """
    library = torch.library.Library("aten", "IMPL")
    for key in ("SparseCPU", "SparseCUDA"):
        with suppress(RuntimeError):  # something else has registered one
            library.impl("linalg_vector_norm", _sparse_norm, key)
    return library


def _sparse_norm(
    sparse: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or keepdim or order < 0:
        raise NotImplementedError("a sparse tensor has only a norm over all its values")
    values = sparse.coalesce()._values().flatten()
    norm: Tensor = torch.linalg.vector_norm(
        values if len(values) else values.new_zeros(1), order, dtype=dtype
    )
    return norm
