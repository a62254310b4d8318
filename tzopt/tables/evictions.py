"""Managed collisions: when a row goes to another id, nothing of the old one's may stay with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.diagnostics import config_error
from tzopt.model.hooks import override
from tzopt.tables import internals
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater

_Evictions = Mapping[str, Tensor | None]
"""By the table's name, rows of this rank's shard."""


def follow_evictions(updaters: Sequence[Updater], kernels: Sequence[Kernel]) -> None:
    managed: dict[nn.Module, dict[Table, Updater]] = {}
    for updater in updaters:
        for table in updater.tables:
            if table.manager is not None:
                managed.setdefault(table.manager, {})[table] = updater
    for manager, tables in managed.items():
        if all(table.is_in_kernel for table in tables):
            override(manager, internals.SHARDED_EVICT, partial(_evict_sharded, tables))
        else:
            override(internals.collisions_of(manager), "evict", partial(_evict_unsharded, tables))
    for kernel in kernels:
        # It has no CPU version. On a GPU it also sees to a cache, which only IN_BACKWARD has.
        if kernel.tables[0].manager is not None and not kernel.tables[0].facts.is_off_device:
            override(kernel.module, "reset_embedding_weight_momentum", lambda *_, **__: None)


def _evict_sharded(tables: Mapping[Table, Updater], original: Any, evictions: _Evictions) -> None:
    original(evictions)  # which draws new weights for the rows
    _evict(tables, evictions)


def _evict_unsharded(tables: Mapping[Table, Updater], original: Any) -> _Evictions:
    evictions: _Evictions = original()
    _evict(tables, evictions)
    return evictions


@torch.no_grad()
def _evict(tables: Mapping[Table, Updater], evictions: _Evictions) -> None:
    for table, updater in tables.items():
        if (rows := evictions.get(table.name)) is None:
            continue
        if not table.is_in_kernel and table.world_size > 1:
            message = f"under DDP, each rank would evict other rows of table `{table.name}`"
            raise config_error("unsupported", message, "shard it with TorchRec")
        updater.evict(table, rows.long())
