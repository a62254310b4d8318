"""A snapshot as a state dict, and back. `docs/reference/storage.md` states the format."""

from __future__ import annotations

import base64
import io
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from tzopt.checkpoint import older_formats
from tzopt.checkpoint.fit import describe_parameters, untrained_names
from tzopt.checkpoint.storage.unpickling import load_value
from tzopt.distributed.ranks import is_first_rank, let_gloo_finish_at_exit, own_rank, rank_count
from tzopt.model.param_groups import options_of
from tzopt.model.tensors import is_dtensor, map_tensors
from tzopt.snapshot import WINDOW_KEY, CheckpointError, Entry, SavedGroup, Snapshot, plain
from tzopt.step.run import Run

VERSION = 3
NESTED = "tzopt"
"""The key of our state dict inside one that a plain optimizer can read too."""


class _ByName(dict[Any, Entry]):
    """torch's helpers look each key up in a table that turns numbers into names, and names into
    numbers. So they put each entry back under its number, which we take for its name again.
    """

    def __init__(self, entries: Mapping[str, Entry], names: Sequence[str] = ()) -> None:
        """Hosts copy a dict by calling its class."""
        super().__init__(entries)
        self._names = names

    def __setitem__(self, key: Any, entry: Entry) -> None:
        super().__setitem__(self._names[key] if isinstance(key, int) else key, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def to_state_dict(snapshot: Snapshot, run: Run) -> dict[str, Any]:
    manifest = {
        "format": VERSION,
        **snapshot.values,
        "parameters": describe_parameters(run),
        "untrained": untrained_names(run),
        "settings": plain(dict(run.recipe.settings)),
        "added_groups": [
            [[run.names[p] for p in group.parameters if p in run.names], plain(group.options)]
            for group in run.given
            if group.is_added
        ],
        "groups": [group.values for group in snapshot.groups],
    }
    window = snapshot.tensors.pop(WINDOW_KEY, None)
    if "window" in manifest:
        manifest["window"]["has_unsharded"] = bool(window)
    if snapshot.tensors:  # as text, since torch's helpers bring back only the keys that they expect
        torch.save(snapshot.tensors, stream := io.BytesIO())
        manifest["tensors"] = base64.b64encode(stream.getvalue()).decode()
    names = [name for group in snapshot.groups for name in group.parameters]
    # Given names, the helpers insist on an entry for each, and on groups of nothing but parameters.
    is_plain = snapshot.entries.keys() == set(names) and not run.inventory.tables
    numbers = iter(range(len(names)))
    groups = [
        {"params": [next(numbers) if is_plain else name for name in saved.parameters]}
        | {"name": live.options.get("name"), **saved.options, "param_names": saved.parameters}
        for saved, live in zip(snapshot.groups, run.groups, strict=True)
    ]
    # Inside a group, since the helpers keep only `state` and `param_groups`.
    groups[0] |= {"manifest": json.dumps(manifest), **({"window": window} if window else {})}
    entries = _ByName(snapshot.entries, names) if is_plain else snapshot.entries
    # A distributed checkpoint stores a tuple whole, so it loads whatever the groups are now.
    state: dict[str, Any] = OrderedDict(state=entries, param_groups=tuple(groups))
    state["format"] = torch.tensor(VERSION)
    if manifest.get("window", {}).get("is_sharded"):
        state["window"] = torch.tensor(True)
    if share := share_of(run):
        vars(state)["share"] = share  # `torch.save` keeps an attribute; a distributed one does not
        # On a rank that lacks a shard, torch's loader trips over any mapping with no tensor in it.
        if not snapshot.entries and any(table.pieces for table in run.inventory.tables):
            del state["state"]
    return state


def from_state_dict(state: Mapping[str, Any], run: Run) -> Snapshot:
    manifest, groups = _manifest_of(state), state["param_groups"]
    # torch's helpers may put numbers in place of the names, and drop `param_names`.
    members = [list(group.get("param_names", group["params"])) for group in groups]
    names = dict(zip(chain(*(group["params"] for group in groups)), chain(*members), strict=True))
    names |= {str(key): name for key, name in names.items()}  # as a folder has them
    names |= {name: name for name in chain(*members)}  # those of a `ParameterList` are digits
    entries = {names.get(key, key): entry for key, entry in state.get("state", {}).items()}
    saved_groups = [
        SavedGroup(n, options_of(group)) for n, group in zip(members, groups, strict=True)
    ]
    tensors = {}
    if text := manifest.pop("tensors", None):
        tensors = load_value(io.BytesIO(base64.b64decode(text)), "the manifest", weights_only=True)
    if "window" in groups[0]:
        tensors[WINDOW_KEY] = groups[0]["window"]
    snapshot = Snapshot(manifest, entries, saved_groups, tensors, getattr(state, "share", None))
    if window := manifest.get("window"):
        has_shards = "window" in state or any(WINDOW_KEY in entry for entry in entries.values())
        has_rest = WINDOW_KEY in tensors or not window["has_unsharded"]
        window["is_whole"] = has_rest and (has_shards or not window.get("is_sharded"))
    if manifest["format"] < VERSION:
        older_formats.migrate(snapshot, [group["name"] for group in groups], run)
    for group, values in zip(saved_groups, manifest.pop("groups"), strict=True):
        group.values = values
    return snapshot


def _manifest_of(state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(state["param_groups"][0]["manifest"])
        version = max(int(manifest["format"]), int(state.get("format", 0)))
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(
            "this is not the state of an optimizer from `tzopt.build`: it has no manifest. "
            "To go on from another optimizer, use `optimizer.import_state`, or for a folder "
            "`tzopt.import_checkpoint`"
        ) from None
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format {version}, and this tzopt reads up to {VERSION}: upgrade it"
        )
    return manifest


def is_ours(state: Mapping[str, Any]) -> bool:
    return NESTED in state or any("manifest" in group for group in state.get("param_groups", ()))


def share_of(run: Run) -> tuple[int, int] | None:
    """The rank and the number of ranks, where this rank has only a part of the state."""
    is_split = (
        run.recipe.shards_state
        or any(table.pieces for table in run.inventory.tables)
        or any(map(is_dtensor, run.dense))
        or run.layout.has_unlike_ranks
    )
    return (own_rank(), rank_count()) if is_split and rank_count() > 1 else None


def with_every_share(state: dict[str, Any]) -> dict[str, Any]:
    """On every rank, with `enable_state_sharding`. The first gets a state dict that is whole."""
    mine = map_tensors(torch.Tensor.cpu, state.get("state", {}))
    shares: list[Any] = [{}] * rank_count()
    dist.gather_object(mine, shares if is_first_rank() else None)
    let_gloo_finish_at_exit()
    entries: dict[str, Entry] = {}
    for name, entry in (pair for share in shares for pair in share.items()):
        entries.setdefault(name, {}).update(entry)
    return {**state, "state": entries} if is_first_rank() else state
