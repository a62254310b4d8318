"""Managed collisions: when a row goes to another id, nothing of the old one's may stay with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.diagnostics import config_error
from tzopt.model.hooks import override
from tzopt.tables import internals
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater

Evictions = Mapping[str, Tensor | None]
"""By the table's name, rows of this rank's shard."""


def follow_evictions(updaters: Sequence[Updater], kernels: Sequence[Kernel]) -> None:
    managed: dict[nn.Module, dict[str, tuple[Table, Updater]]] = {}
    for updater in updaters:
        for table in updater.tables:
            if table.manager is not None:
                managed.setdefault(table.manager, {})[table.name] = table, updater
    for manager, tables in managed.items():
        evict = partial(_evict, tables)
        if all(table.is_in_kernel for table, _ in tables.values()):
            override(manager, internals.SHARDED_EVICT, partial(_after_sharded, evict))
        else:
            override(internals.collisions_of(manager), "evict", partial(_after_unsharded, evict))
    for kernel in (kernel for kernel in kernels if kernel.tables[0].manager is not None):
        # It has no CPU version. On a GPU it also sees to a cache, which only IN_BACKWARD has.
        if not kernel.tables[0].facts.is_off_device:
            override(kernel.module, "reset_embedding_weight_momentum", _do_nothing)


def _after_sharded(
    evict: Callable[[Evictions], None], original: Callable[..., None], evictions: Evictions
) -> None:
    original(evictions)  # which draws new weights for the rows
    evict(evictions)


def _after_unsharded(evict: Callable[[Evictions], None], original: Callable[[], Any]) -> Any:
    evict(evictions := original())
    return evictions


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


@torch.no_grad()
def _evict(tables: Mapping[str, tuple[Table, Updater]], evictions: Evictions) -> None:
    for name, (table, updater) in tables.items():
        if (rows := evictions.get(name)) is None:
            continue
        if not table.is_in_kernel and table.world_size > 1:
            message = f"under DDP, each rank would evict other rows of table `{name}`"
            raise config_error("unsupported", message, "shard it with TorchRec")
        updater.evict(table, rows.long())
