"""Tables' optimizer state, in a form that does not depend on how they are sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tzopt.plan import catalog
from tzopt.tables import internals
from tzopt.tables.table import Offset, Piece, Shard, Table
from tzopt.tables.updater import Updater


def export_state(updaters: Sequence[Updater]) -> dict[Table, dict[str, Any]]:
    """Views of the state of each table that has a shard here."""
    entries: dict[Table, dict[str, Any]] = {}
    for table, shards in _shards_by_table(updaters).items():
        entries[table] = {name: _assemble(table, name, shards) for name in shards[0].state}
    for updater in updaters:
        for table, step in updater.steps().items() if updater.entry.counts_steps else ():
            entries[table]["step"] = step
    return entries


def prepare_load(
    updaters: Sequence[Updater], saved: Mapping[Table, Mapping[str, Any]]
) -> tuple[list[tuple[Tensor, Tensor]], list[str]]:
    """The (target, source) copies that would load `saved`, and the tensors that do not fit."""
    copies, misfits = [], []
    for table, shards in _shards_by_table(updaters).items():
        for shard in shards if table in saved else ():
            for name, target in shard.state.items():
                source = _cut(saved[table].get(name), _place(table, name, shard.offset), target)
                if source is None:
                    misfits.append(f"{table.facts.parameter}.{name}")
                else:
                    copies.append((target, source))
    return copies, misfits


def _shards_by_table(updaters: Sequence[Updater]) -> dict[Table, list[Shard]]:
    found = defaultdict(list)
    for updater in updaters:
        for shard in updater.shards():
            found[shard.table].append(shard)
    return found


def _place(table: Table, name: str, offset: Offset) -> Offset:
    """Where a shard's state lies in the whole. Row statistics have a column for each shard."""
    if not catalog.is_row_state(name) or not table.pieces:
        return offset
    return offset[0], sorted({piece.offset[1] for piece in table.pieces}).index(offset[1])


def _assemble(table: Table, name: str, shards: list[Shard]) -> Tensor:
    if len(table.pieces) <= 1:
        return shards[0].state[name]
    is_row = catalog.is_row_state(name)
    pieces = [
        Piece(_place(table, name, offset), (rows, 1 if is_row else dim), rank)
        for offset, (rows, dim), rank in table.pieces
    ]
    local = {_place(table, name, shard.offset): shard.state[name] for shard in shards}
    return internals.sharded_tensor(local, pieces, table.ranks)


def _cut(saved: Any, offset: Offset, target: Tensor) -> Tensor | None:
    """The part of a saved tensor that belongs in `target`, if it is all there."""
    if (pieces := internals.local_pieces(saved)) is not None:
        part = pieces.get(offset)
    elif isinstance(saved, torch.Tensor) and saved.dim() == 2:
        part = saved[offset[0] :, offset[1] :][: target.shape[0], : target.shape[1]]
    else:
        return None
    return part if part is not None and part.shape == target.shape else None
