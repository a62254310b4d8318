"""Values that have one name on several ranks, but differ: experts, renumbered stages, `extra`.

A distributed checkpoint keeps one rank's of each. So they are found by checksum, whatever the model
declares, and stored under `by_rank`, in a branch for each set of ranks that holds one together.
"""

from __future__ import annotations

import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from tzopt.checkpoint.storage.reader import Stored, Tree, verify, with_small_values
from tzopt.distributed.ranks import from_every_rank, is_first_rank, own_rank, rank_count
from tzopt.model.checksums import checksums
from tzopt.model.tensors import is_dtensor, is_packed, unpack
from tzopt.resolve.recipe import is_running_statistic
from tzopt.snapshot import Misfit
from tzopt.step.run import Run
from tzopt.torch_internals import dtensor_offset, is_sharded_tensor, put_at

Path = tuple[str, ...]

_BRANCH = "by_rank"
_EXTRA, _GROUPS = ("extra",), ("optimizer", "param_groups")


class Apart(NamedTuple):
    """What a load must know of the values that were stored for each rank."""

    misfits: dict[str, Misfit]
    """The weights and state that were saved for each of another number of ranks."""
    groups: list[Stored]
    """The `param_groups` of each rank, which may have had other layers."""
    lost_extras: bool


def set_apart(state: dict[str, Any], run: Run) -> None:
    """On every rank."""
    if rank_count() == 1:
        return
    for name in () if is_first_rank() else _broadcast_buffers(run):
        state["model"].pop(name, None)
    parents = _parents(state)
    values = {path: parent[path[-1]] for path, parent in parents.items()}
    mine = {(path, part): sum for path, value in values.items() for part, sum in _sums(value)}
    seen: defaultdict[tuple[Path, object], set[int]] = defaultdict(set)
    for sums in from_every_rank(mine):
        for key, checksum in sums.items():
            seen[key].add(checksum)
    differing = {path for (path, _), sums in seen.items() if len(sums) > 1}
    for path in (path for path in values if path in differing):
        for leaf_path, leaf in _leaves(values[path], path):
            members = _holders(leaf)
            branch = _BRANCH, f"{members[0]}-{_sum(members)}"
            put_at(state, (*branch, "ranks"), (members, rank_count()))
            put_at(state, branch + leaf_path, leaf)
        if not (is_first_rank() and _may_be_shared(path)):
            del parents[path][path[-1]]


def take_own(tree: Tree) -> Apart:
    """On every rank: put what was stored for this one in its usual place."""
    branches = list(tree.pop(_BRANCH, {}).values())
    verify(holders := [branch.pop("ranks") for branch in branches])
    misfits: dict[str, Misfit] = {}
    lost_extras = False
    for branch, (members, count) in zip(branches, with_small_values(holders), strict=True):
        if count != rank_count():
            paths = _parents(branch)
            misfit = Misfit(
                f"each of {count} ranks saved its own, and there are now {rank_count()}"
            )
            misfits |= {path[-1]: misfit for path in paths if not _may_be_shared(path)}
            lost_extras |= _EXTRA in paths
        elif own_rank() in members:
            for path, leaf in _leaves(branch, ()):
                put_at(tree, path, leaf)
    groups = (branch.get("optimizer", {}).get("param_groups") for branch in branches)
    return Apart(misfits, list(filter(None, groups)), lost_extras)


def _broadcast_buffers(run: Run) -> list[str]:
    """Those that a DDP over all ranks overwrites with rank 0's before each forward pass."""
    sent = set()
    for wrapper in run.layout.wrappers:
        if wrapper.process_group.size() == rank_count() and wrapper.broadcast_buffers:
            named = wrapper.module.named_buffers()
            sent |= {buffer for name, buffer in named if name not in wrapper.parameters_to_ignore}
    return [name for slot, name in run.inventory.buffers.items() if slot.get() in sent]


def _may_be_shared(path: Path) -> bool:
    """Whether the first rank's will do on another number of ranks."""
    return path in (_EXTRA, _GROUPS) or (path[0] == "model" and is_running_statistic(path[-1]))


def _parents(state: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """For the path of each value that is kept apart or shared as a whole, the dict that has it."""
    model, optimizer = state.get("model", {}), state.get("optimizer", {})
    entries = optimizer.get("state", {})
    found: dict[Path, dict[str, Any]] = {("model", name): model for name in model}
    found |= {("optimizer", "state", name): entries for name in entries}
    found |= {_GROUPS: optimizer, _EXTRA: state}
    return {path: parent for path, parent in found.items() if path[-1] in parent}


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, str(key)))


def _holders(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor) and is_dtensor(leaf):
        return tuple(sorted(leaf.device_mesh.mesh.flatten().tolist()))
    return (own_rank(),)


def _sums(value: Any) -> Iterator[tuple[object, int]]:
    """A checksum for each part, since ranks may well have different keys and different shards."""
    for path, leaf in _leaves(value, ()):
        if isinstance(leaf, Tensor) and is_dtensor(leaf):
            yield (path, "shape"), _sum(tuple(leaf.shape))
            yield (path, dtensor_offset(leaf), leaf.to_local().shape), _sum(leaf)
        elif not is_sharded_tensor(leaf):
            yield path, _sum(leaf)


def _sum(value: Any) -> int:
    return zlib.crc32(repr(_summary(value)).encode(errors="replace"))


def _summary(value: Any) -> Any:
    if is_packed(value):
        return _summary(unpack(value))
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype, checksums([value])
    if isinstance(value, dict):
        return [(key, _summary(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    return value if isinstance(value, str | int | float | None) else pickle.dumps(value)
