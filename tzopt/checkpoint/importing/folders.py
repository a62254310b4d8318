"""What a folder from another trainer holds: optimizers, and TorchEasyRec's averages and counts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tzopt.checkpoint.renaming import with_new_names
from tzopt.checkpoint.storage import index, reader
from tzopt.checkpoint.storage.location import Location
from tzopt.model.copying import materialised

AVERAGES_COUNT = "__n_averaged__"


def optimizers_in(tree: reader.Tree) -> list[reader.Tree]:
    states = reader.with_small_values(list(_optimizers_in(tree)))
    # A plugin may keep tensors in its groups.
    states = [s | {"param_groups": materialised(s.get("param_groups", []))} for s in states]
    return states or [{"state": {}}]  # plain SGD's leaves no trace


def _optimizers_in(tree: Any) -> Iterator[reader.Tree]:
    """Whatever has the form of an optimizer's state dict."""
    if isinstance(tree, dict):
        state = tree.get("state")
        has_entries = isinstance(state, dict) and all(
            isinstance(entry, dict) and not {"state", "param_groups"} & entry.keys()
            for entry in state.values()
        )
        if has_entries or "param_groups" in tree:
            yield tree
            return
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _optimizers_in(branch)


def averages_in(tree: reader.Tree, names: Mapping[str, str]) -> dict[str, Any]:
    averages = reader.with_small_values(tree.get("dense_ema", {}))
    return with_new_names(averages, names) if averages.get(AVERAGES_COUNT, 1) else {}


def steps_in(path: str | os.PathLike[str]) -> int | None:
    """The calls to `step()` so far. TorchEasyRec names a folder by its last, counted from 0."""
    folder = Location.of(path)
    last = re.fullmatch(r"model\.ckpt-(\d+)", folder.name)
    return int(last[1]) + 1 if last and (folder / "model" / index.NAME).is_file() else None


def epoch_in(path: str | os.PathLike[str]) -> int:
    file = Location.of(path) / "dataloader_state.json"
    return int(json.loads(file.read()).get("__epochs_completed__", 0)) if file.is_file() else 0
