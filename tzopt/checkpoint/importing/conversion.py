"""Another optimizer's state for one parameter, under our keys, or why it does not fit; and back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.optimizer import Shape
from tzopt.catalog.sparse import SPARSE, SparseSpec, is_row_state
from tzopt.checkpoint.fit import other_column_shards
from tzopt.model.copying import fits
from tzopt.model.tensors import is_dtensor
from tzopt.resolve.rule import Rule
from tzopt.snapshot import Entry, Snapshot, escaped
from tzopt.tables.state import as_one_vector
from tzopt.tables.table import Table

_COUNTS = ("step", "iter")
_BOOKKEEPING = (*_COUNTS, "RMS")  # which transformers' Adafactor computes anew at each step


class Unconvertible(Exception):
    """Its text is the reason."""


def step_of(state: Entry) -> int | None:
    counts = (value for key, value in state.items() if str(key).rpartition(".")[2] in _COUNTS)
    return next((int(count) for count in counts if not getattr(count, "shape", None)), None)


def for_dense(rule: Rule, whole: Shape, state: Entry, parameter: Tensor) -> Entry:
    shapes = rule.dense_spec.state(rule.settings, whole)
    state = {key: value for key, value in state.items() if key not in _BOOKKEEPING}
    _check_keys(rule, state, shapes, is_alike=state.keys() == shapes.keys())
    for key, shape in shapes.items():
        _check_shape(key, state[key], [shape], parameter if shape == whole else None)
    return state


def for_plugin(rule: Rule, whole: Shape, state: Entry, parameter: Tensor, sketch: Entry) -> Entry:
    """`sketch` is the form of its state, which is taken as it is."""
    needed = {key for key, value in sketch.items() if value is not None}
    _check_keys(rule, state, sketch, is_alike=state.keys() >= needed)
    for key, value in state.items():
        # A scalar may stand for a constant, as for Prodigy's first weights where those are zeros.
        if getattr(value, "shape", None) and fits(sketch.get(key), parameter):
            _check_shape(key, value, [whole], parameter)
    return {escaped(key): value for key, value in state.items()}


def for_table(rule: Rule, shape: Shape, state: Entry, column_shards: int) -> Entry:
    spec, (rows, dim) = rule.sparse_spec, shape
    # TorchRec puts the table's name before each key.
    state = {key.rpartition(".")[2]: value for key, value in state.items()}
    theirs = [key for key in state if key not in _BOOKKEEPING]
    ours = {_our_key(spec, key): state[key] for key in theirs}
    is_alike = len(ours) == len(theirs) and ours.keys() == {*spec.state}
    _check_keys(rule, theirs, spec.state, is_alike)
    for key, value in ours.items():
        by_row: list[Shape] = [(rows * column_shards,), (rows, column_shards)]
        saved_shards = value.shape[0] / rows if len(value.shape) == 1 else column_shards
        if is_row_state(key) and saved_shards != column_shards and saved_shards % 1 == 0:
            raise Unconvertible(other_column_shards(int(saved_shards), column_shards))
        _check_shape(key, value, by_row if is_row_state(key) else [(rows, dim)])
    return ours


def with_torchrecs_keys(entry: Entry, table: Table, spec: SparseSpec) -> Entry:
    """A table's entry, as hand-wired TorchRec would look for it."""
    if table.facts.placement != "sharded" and not spec.is_row_wise:  # it is in torch's optimizer
        return entry | ({"step": torch.tensor(float(entry["step"]))} if "step" in entry else {})
    entry, keys = dict(entry), ("momentum1", "exp_avg_sq") if spec.fused_on else ()
    for ours, theirs in zip(spec.state, keys, strict=False):
        # Row statistics are small, and stay in our form too: only that can gain rows.
        value = as_one_vector(table, entry[ours]) if is_row_state(ours) else entry.pop(ours)
        entry[f"{table.name}.{theirs}"] = value
    return entry


def take_back_keys(snapshot: Snapshot) -> None:
    """Undo `with_torchrecs_keys`."""
    for name, described in snapshot.values["parameters"].items():
        side, _, optimizer = described["optimizer"].partition(" ")
        if side == "sparse" and optimizer in SPARSE and name in snapshot.entries:
            entry = snapshot.entries[name]
            spec = SPARSE[optimizer]
            theirs = {_our_key(spec, k.rpartition(".")[2]): entry[k] for k in entry if "." in k}
            snapshot.entries[name] = theirs | {k: entry[k] for k in entry if "." not in k}


def _our_key(spec: SparseSpec, key: str) -> str:
    if spec.fused_on:
        key = dict(zip(("momentum1", "momentum2"), spec.state, strict=False)).get(key, key)
    by_row = f"row_{key}_by_column_shard"
    return by_row if by_row in spec.state else key


def _check_keys(rule: Rule, theirs: Collection[str], ours: Collection[str], is_alike: bool) -> None:
    if is_alike:
        return
    name = rule.custom_type or rule.optimizer
    reason = f"has the state {sorted(theirs)}, but {name} keeps {sorted(ours)}"
    if rule.side == "sparse" and not any(key.startswith("momentum") for key in theirs):
        reason += " (by hand, TorchRec leaves a data-parallel table to the dense optimizer)"
    raise Unconvertible(reason)


def _check_shape(key: str, value: Any, allowed: list[Shape], like: Tensor | None = None) -> None:
    """It must also be sharded as `like` is."""
    if (shape := tuple(getattr(value, "shape", ()))) not in allowed:
        raise Unconvertible(f"its `{key}` has the shape {list(shape)}, and not {list(allowed[-1])}")
    if like is not None and is_dtensor(value) and not fits(value, like):
        raise Unconvertible("sharded in another way: save it, and use `tzopt.import_checkpoint`")
