"""The places in a snapshot that hold parameters' names: renaming them, and joining two stages'."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tzopt.snapshot import Snapshot

_LISTS = ("untrained", "ema_unstarted")


def rename(snapshot: Snapshot, names: Mapping[str, str]) -> None:
    def renamed(old: list[str]) -> list[str]:
        return [names.get(name, name) for name in old]

    def rekeyed(old: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(renamed(list(old)), old.values(), strict=True))

    values = snapshot.values
    values |= {key: renamed(values[key]) for key in _LISTS if key in values}
    values["parameters"] = rekeyed(values["parameters"])
    values["added_groups"] = [[renamed(old), options] for old, options in values["added_groups"]]
    snapshot.entries = rekeyed(snapshot.entries)
    snapshot.tensors = {kind: rekeyed(by_name) for kind, by_name in snapshot.tensors.items()}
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
