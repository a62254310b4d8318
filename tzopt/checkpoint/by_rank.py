"""Values that have one name on several ranks, but differ: experts, renumbered stages, `extra`.

A distributed checkpoint keeps one rank's of each. So they are found by checksum, whatever the model
declares, and stored under `by_rank`, in a branch for each set of ranks that holds one together.
"""

from __future__ import annotations

import pickle
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tzopt.checkpoint.storage.reader import Tree, verify, with_small_values
from tzopt.distributed.ranks import from_every_rank, is_first_rank, own_rank, rank_count
from tzopt.model.checksums import checksums
from tzopt.model.tensors import is_dtensor, is_packed, unpack
from tzopt.resolve.recipe import is_running_statistic
from tzopt.snapshot import Misfit
from tzopt.torch_internals import dtensor_offset, is_sharded_tensor

Path = tuple[str, ...]

_BRANCH = "by_rank"
_EXTRA, _GROUPS = ("extra",), ("optimizer", "param_groups")


class ForThisRank(NamedTuple):
    tree: Tree
    misfits: dict[str, Misfit]
    """The weights and state that were saved for each of another number of ranks."""
    other_groups: list[Any]
    """The `param_groups` of other ranks, which may have had other layers."""
    has_first_ranks_extra: bool = False


def set_apart(state: dict[str, Any], of_first_rank: Collection[str]) -> None:
    """On every rank. `of_first_rank` are the model's buffers that DDP sends from there anyway."""
    if rank_count() == 1:
        return
    for name in () if is_first_rank() else of_first_rank:
        state["model"].pop(name, None)
    mine = {(path, part): sum for path in _paths(state) for part, sum in _sums(_at(state, path))}
    seen: defaultdict[tuple[Path, object], set[int]] = defaultdict(set)
    for sums in from_every_rank(mine):
        for key, checksum in sums.items():
            seen[key].add(checksum)
    differing = {path for (path, _), sums in seen.items() if len(sums) > 1}
    for path in [path for path in _paths(state) if path in differing]:
        value = _at(state, path)
        for leaf_path, leaf in _leaves(value, path):
            members = _holders(leaf)
            branch = state.setdefault(_BRANCH, {}).setdefault(f"{members[0]}-{_sum(members)}", {})
            branch["ranks"] = members, rank_count()
            _at(branch, leaf_path[:-1], create=True)[leaf_path[-1]] = leaf
        if not (is_first_rank() and _may_be_shared(path)):
            del _at(state, path[:-1])[path[-1]]


def for_this_rank(tree: Tree) -> ForThisRank:
    """On every rank."""
    branches = list(tree.get(_BRANCH, {}).values())
    tree = {key: value for key, value in tree.items() if key != _BRANCH}
    if not branches:
        return ForThisRank(tree, {}, [])
    verify(holders := [branch["ranks"] for branch in branches])
    holders = with_small_values(holders)
    count, misfits = holders[0][1], {}
    for branch, (members, _) in zip(branches, holders, strict=True):
        for path in _paths(branch):
            if count == rank_count() and own_rank() in members:
                for leaf_path, leaf in _leaves(_at(branch, path), path):
                    _at(tree, leaf_path[:-1], create=True)[leaf_path[-1]] = leaf
            elif count != rank_count() and not _may_be_shared(path):
                reason = f"each of {count} ranks saved its own, and there are now {rank_count()}"
                misfits[path[-1]] = Misfit(reason)
    groups = [_at(branch, _GROUPS) for branch in branches if _GROUPS in _paths(branch)]
    has_extras = any(_EXTRA in _paths(branch) for branch in branches)
    return ForThisRank(tree, misfits, groups, has_extras and count != rank_count())


def _may_be_shared(path: Path) -> bool:
    """Whether the first rank's will do on another number of ranks."""
    return path in (_EXTRA, _GROUPS) or (path[0] == "model" and is_running_statistic(path[-1]))


def _paths(state: Mapping[str, Any]) -> Iterator[Path]:
    """Of all that is kept apart or shared as a whole."""
    optimizer = state.get("optimizer", {})
    yield from (("model", name) for name in state.get("model", ()))
    yield from (("optimizer", "state", name) for name in optimizer.get("state", ()))
    yield from [_GROUPS] if "param_groups" in optimizer else []
    yield from [_EXTRA] if "extra" in state else []


def _at(tree: Any, path: Path, create: bool = False) -> Any:
    for key in path:
        tree = tree.setdefault(key, {}) if create else tree[key]
    return tree


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, key))


def _holders(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor) and is_dtensor(leaf):
        return tuple(sorted(leaf.device_mesh.mesh.flatten().tolist()))
    return (own_rank(),)


def _sums(value: Any) -> Iterator[tuple[object, int]]:
    """Each with what it is of. Ranks may well have different keys, and different shards."""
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
