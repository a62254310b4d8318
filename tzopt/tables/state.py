"""Tables' optimizer state, in a form that does not depend on how they are sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.sparse import is_row_state
from tzopt.stateful import Entry, Snapshot, Stateful
from tzopt.tables import internals
from tzopt.tables.table import Offset, Piece, Shard, Table
from tzopt.tables.updater import Updater


class TableState(Stateful):
    def __init__(self, updaters: Sequence[Updater]) -> None:
        self._updaters = updaters

    def entries(self, flat_rows: bool = False) -> dict[Table, Entry]:
        """Views of the state of each table that has a shard here.

        With `flat_rows`, row statistics are as TorchRec has them: one column after the other.
        """
        entries: dict[Table, Entry] = {}
        for table, shards in _shards_by_table(self._updaters).items():
            entries[table] = {
                name: (_flat if flat_rows and is_row_state(name) else _assemble)(
                    table, name, shards
                )
                for name in shards[0].state
            }
        for updater in self._counting():
            for table, step in updater.steps().items():
                entries[table]["step"] = step
        return entries

    def save(self, snapshot: Snapshot) -> None:
        for updater in self._updaters:
            updater.settle()
        snapshot.entries |= {t.facts.parameter: e for t, e in self.entries().items() if e}

    def check(self, snapshot: Snapshot) -> list[str]:
        misfits = [name for name, _, source in self._copies(snapshot) if source is None]
        for updater in self._counting():
            steps = _saved_steps(updater, snapshot)
            misfits += [f"{t.facts.parameter}.step" for t, step in steps.items() if step is None]
        return misfits

    def load(self, snapshot: Snapshot) -> None:
        for _, target, source in self._copies(snapshot):
            if source is not None:
                target.copy_(source)
        for updater in self._counting():
            updater.set_steps(_saved_steps(updater, snapshot))
        for updater in self._updaters:
            updater.has_stale_state = False

    def reset(self, names: Collection[str]) -> None:
        for updater in self._updaters:
            if tables := [table for table in updater.tables if table.facts.parameter in names]:
                updater.reset(tables)

    def _counting(self) -> list[Updater]:
        return [updater for updater in self._updaters if updater.spec.counts_steps]

    def _copies(self, snapshot: Snapshot) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """The name of each live tensor, the tensor, and its part of what was saved."""
        for table, offset, state in (s for updater in self._updaters for s in updater.shards()):
            if (parameter := table.facts.parameter) not in snapshot.fresh:
                saved = snapshot.entries.get(parameter, {})
                for name, target in state.items():
                    source = _cut(saved.get(name), _place(table, name, offset), target)
                    yield f"{parameter}.{name}", target, source


def _saved_steps(updater: Updater, snapshot: Snapshot) -> dict[Table, Any]:
    kept = (table for table in updater.tables if table.facts.parameter not in snapshot.fresh)
    return {table: snapshot.entries.get(table.facts.parameter, {}).get("step") for table in kept}


def _shards_by_table(updaters: Sequence[Updater]) -> dict[Table, list[Shard]]:
    found = defaultdict(list)
    for updater in updaters:
        for shard in updater.shards():
            found[shard.table].append(shard)
    return found


def _place(table: Table, name: str, offset: Offset) -> Offset:
    """Where a shard's state lies in the whole. Row statistics have a column for each shard."""
    if not is_row_state(name) or not table.pieces:
        return offset
    return offset[0], sorted({piece.offset[1] for piece in table.pieces}).index(offset[1])


def _assemble(table: Table, name: str, shards: list[Shard]) -> Tensor:
    if len(table.pieces) <= 1:
        return shards[0].state[name]
    is_row = is_row_state(name)
    pieces = [
        Piece(_place(table, name, offset), (rows, 1 if is_row else dim), rank)
        for offset, (rows, dim), rank in table.pieces
    ]
    local = {_place(table, name, shard.offset): shard.state[name] for shard in shards}
    return internals.sharded_tensor(local, pieces, table.ranks)


def _flat(table: Table, name: str, shards: list[Shard]) -> Tensor:
    if len(table.pieces) <= 1:
        return shards[0].state[name][:, 0]

    def start(offset: Offset) -> tuple[int]:
        row, column = _place(table, name, offset)
        return (column * table.facts.shape[0] + row,)

    pieces = [(start(offset), size[:1], rank) for offset, size, rank in table.pieces]
    local = {start(shard.offset): shard.state[name][:, 0] for shard in shards}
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
