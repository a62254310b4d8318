"""Tables' optimizer state, in a form that does not depend on how they are sharded."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from tzopt.catalog.sparse import is_row_state
from tzopt.diagnostics import listing
from tzopt.model.copying import Copy, fill, fits, pieces_of
from tzopt.snapshot import WINDOW_KEY, Entry, Snapshot, is_reserved
from tzopt.tables.table import Piece, Shard, Table
from tzopt.tables.updater import Updater
from tzopt.torch_internals import sharded_tensor


def entries_of(updaters: Sequence[Updater]) -> dict[Table, Entry]:
    """Views of the state of each table that has a shard on this rank."""
    entries: dict[Table, Entry] = {
        table: {key: _assemble(table, key, shards) for key in shards[0].state}
        for table, shards in _shards_by_table(updaters).items()
    }
    for updater in updaters:
        if updater.spec.counts_steps:
            for table, step in updater.steps.items():
                entries[table]["step"] = step
    return entries


def find_missing(updaters: Sequence[Updater], snapshot: Snapshot) -> list[str]:
    missing = []
    for table, entry in entries_of(updaters).items():
        if (name := table.facts.parameter) in snapshot.fresh:
            continue
        saved = snapshot.entries.get(name, {})
        for key, live in entry.items():
            # An import has checked row statistics that are in TorchRec's form, one vector.
            is_checked = key in saved and (key == "step" or len(saved[key].shape) == 1)
            if not (is_checked or fits(saved.get(key), live, name in snapshot.grown)):
                missing.append(f"{name}.{key}")
    return missing


def load(updaters: Sequence[Updater], tables: Sequence[Table], snapshot: Snapshot) -> None:
    """`tables` are all that train, in the same order on every rank: some copies are collective."""
    entries = {table: snapshot.entries.get(table.facts.parameter, {}) for table in tables}
    saved = {t: {k: v for k, v in entries[t].items() if not is_reserved(k)} for t in tables}
    for updater in updaters:
        taken = [table for table in updater.tables if saved.get(table)]
        whole = [table for table in taken if table.facts.parameter not in snapshot.grown]
        updater.reset([table for table in updater.tables if table not in whole])
        if taken and updater.spec.counts_steps:
            steps = {table: int(saved[table]["step"]) for table in taken}
            updater.set_steps(steps)
            if len(set(steps.values())) > len(set(updater.steps.values())):
                names = listing(table.name for table in taken)
                snapshot.notes.append(f"with one step count for {names}, which share a kernel")

    copies: list[Copy] = []
    shards = _shards_by_table(updaters)
    for table, entry in saved.items():
        for key in sorted(entry.keys() - {"step"}):
            live = _assemble(table, key, shards[table]) if shards[table] else None
            if live is not None and len(entry[key].shape) == 1:
                live = as_one_vector(table, live)
            copies.append((entry[key], live))
    fill(copies)


def save_window(updaters: Sequence[Updater], snapshot: Snapshot) -> None:
    waiting = (pair for u in updaters for matrix in u.matrices for pair in matrix.waiting())
    for (table, offset, *_), rows in waiting:
        if table.is_split:
            snapshot.entries.setdefault(table.facts.parameter, {})[f"{WINDOW_KEY} {offset}"] = rows
        else:
            unsharded = snapshot.tensors.setdefault(WINDOW_KEY, {})
            unsharded.setdefault(table.facts.parameter, []).append(rows)


def load_window(updaters: Sequence[Updater], snapshot: Snapshot, factor: float) -> None:
    for updater in updaters:
        for table in (t for t in updater.tables if t.facts.parameter not in snapshot.misfits):
            entry = snapshot.entries.get(table.facts.parameter, {})
            saved = [rows for key, rows in entry.items() if key.startswith(WINDOW_KEY)]
            saved += snapshot.tensors.get(WINDOW_KEY, {}).get(table.facts.parameter, [])
            for matrix, rows in itertools.product(updater.matrices, saved):
                matrix.add_waiting(table, rows, factor)


def _shards_by_table(updaters: Sequence[Updater]) -> defaultdict[Table, list[Shard]]:
    found = defaultdict(list)
    for updater in updaters:
        for shard in updater.shards():
            found[shard.table].append(shard)
    return found


def _column_shard(table: Table, column: int) -> int:
    """The number of the column shard that starts at this column."""
    return sorted({piece.offset[1] for piece in table.pieces}).index(column)


def _assemble(table: Table, key: str, shards: list[Shard]) -> Tensor:
    """One state of the whole table. Row statistics have a column for each column shard."""
    if len(table.pieces) <= 1:
        return shards[0].state[key]
    pieces, local = table.pieces, {shard.offset: shard.state[key] for shard in shards}
    if is_row_state(key):
        place = {at: (at[0], _column_shard(table, at[1])) for at, _, _ in pieces}
        pieces = [Piece(place[at], (rows, 1), rank) for at, (rows, _), rank in pieces]
        local = {place[at]: tensor for at, tensor in local.items()}
    return sharded_tensor(local, pieces, table.ranks)


def as_one_vector(table: Table, statistics: Tensor) -> Tensor:
    """A view of row statistics in TorchRec's form: those of one column shard after another's."""
    if len(table.pieces) <= 1:
        return statistics[:, 0]
    rows = table.facts.shape[0]
    pieces = [
        ((_column_shard(table, column) * rows + row,), size[:1], rank)
        for (row, column), size, rank in table.pieces
    ]
    local = {(shard * rows + row,): t[:, 0] for (row, shard), t in pieces_of(statistics).items()}
    return sharded_tensor(local, pieces, table.ranks)
