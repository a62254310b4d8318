"""The places in a snapshot that hold parameters' names: renaming them, and joining two stages'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tzopt.diagnostics import listing
from tzopt.snapshot import CheckpointError, Snapshot

_LISTS = ("untrained", "ema_unstarted")


def with_new_names(saved: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """What was saved under a name that another now takes is left out."""
    if twice := [new for new, count in Counter(names.values()).items() if count > 1]:
        raise CheckpointError(f"`names` gives {listing(twice)} to several saved weights: keep one")
    displaced = set(names.values()) - names.keys()
    return {names.get(name, name): value for name, value in saved.items() if name not in displaced}


def rename(snapshot: Snapshot, names: Mapping[str, str]) -> None:
    def renamed(old: list[str]) -> list[str]:
        return list(with_new_names(dict.fromkeys(old), names))

    values = snapshot.values
    values |= {key: renamed(values[key]) for key in _LISTS if key in values}
    values["parameters"] = with_new_names(values["parameters"], names)
    values["added_groups"] = [[renamed(old), options] for old, options in values["added_groups"]]
    snapshot.entries = with_new_names(snapshot.entries, names)
    snapshot.tensors = {
        kind: with_new_names(by_name, names) for kind, by_name in snapshot.tensors.items()
    }
    for group in snapshot.groups:
        group.parameters = renamed(group.parameters)


def join(snapshot: Snapshot, other: Snapshot) -> None:
    """Add what another rank of the same run knew of the parameters that this one did not have."""
    values = snapshot.values
    for key in (*_LISTS, "added_groups"):
        if key in values:
            values[key] += other.values[key]
    values["parameters"] = other.values["parameters"] | values["parameters"]
    values["weight_unit"] = values.get("weight_unit") or other.values.get("weight_unit")
    for kind, by_name in other.tensors.items():
        snapshot.tensors[kind] = by_name | snapshot.tensors.get(kind, {})
    snapshot.groups = other.groups + snapshot.groups  # of two with one name, the later counts
