"""A dense optimizer's state in a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tzopt.model.shards import fits, laid_out
from tzopt.plugins.state import is_packed, map_tensors, repack, unpack
from tzopt.runtime.dense import DenseInstance
from tzopt.stateful import RESERVED_KEYS, CheckpointError, Entry, Snapshot, Stateful


class DenseState(Stateful):
    def __init__(self, instance: DenseInstance, names: Mapping[Tensor, str]) -> None:
        self._instance, self._moments, self._names = instance, instance.moments, names
        self._key = instance.planned.groups[0].parameters[0]

    def save(self, snapshot: Snapshot) -> None:
        moments = self._moments
        if counters := self._instance.changed_attributes():
            snapshot.manifest.setdefault("plugin_attributes", {})[self._key] = counters
        for parameter in self._instance.owned:
            entry = {
                _escaped(key): unpack(value) if is_packed(value) else value
                for key, value in moments[parameter].items()
            }
            if moments.starts_lazily:
                entry["keys"] = _keys_of(entry)
                entry["started"] = torch.tensor(parameter not in moments.placeholders)
            if entry:
                snapshot.entries.setdefault(self._names[parameter], {}).update(entry)

    def check(self, snapshot: Snapshot) -> list[str]:
        misfits = []
        for parameter, name, entry in self._saved(snapshot):
            if entry is None:
                continue
            if (keys := snapshot.entries.get(name, {}).get("keys")) is None:
                live = self._moments[parameter]
                misfits += [f"{name}.{key}" for key in live if not fits(entry.get(key), live[key])]
                if self._instance.spec.is_plugin and not entry:
                    misfits.append(name)
            elif keys != _keys_of(entry):
                raise CheckpointError(
                    f"`{name}` was saved with the state `{keys}`, but only `{_keys_of(entry)}` was "
                    "read: use `tzopt.load_checkpoint`, which reads state that has grown"
                )
        return misfits

    def load(self, snapshot: Snapshot) -> None:
        saved_attributes = snapshot.manifest.get("plugin_attributes", {}).get(self._key, {})
        self._instance.set_attributes({} if self._key in snapshot.fresh else saved_attributes)
        for parameter, _, entry in self._saved(snapshot):
            if entry is None:
                self._moments.reset(parameter)
            else:
                self.adopt(parameter, {_unescaped(key): value for key, value in entry.items()})

    def adopt(self, parameter: Tensor, saved: Entry) -> None:
        live = self._moments[parameter]
        self._moments[parameter] = {
            key: _adopted(value, live.get(key), parameter) for key, value in saved.items()
        }
        if "step" in live and not self._instance.spec.is_plugin:  # `eps_style` changes its dtype
            entry = self._moments[parameter]
            entry["step"] = entry["step"].to(live["step"].dtype)

    def reset(self, names: Collection[str]) -> None:
        for parameter in self._instance.owned:
            if self._names[parameter] in names:
                self._moments.reset(parameter)

    def _saved(self, snapshot: Snapshot) -> Iterator[tuple[Tensor, str, Entry | None]]:
        """The optimizer's own part of each entry; None where it had not yet made any."""
        for parameter in self._instance.owned:
            if (name := self._names[parameter]) not in snapshot.fresh:
                entry = snapshot.entries.get(name, {})
                own = {key: value for key, value in entry.items() if key not in RESERVED_KEYS}
                yield parameter, name, own if entry.get("started", True) else None


def _adopted(saved: Any, live: Any, parameter: Tensor) -> Any:
    """The saved value as our own. It is in the live tensor where it fits, to need no memory."""
    if is_packed(live) or is_packed(saved):
        return map_tensors(Tensor.clone, repack(saved, live) if isinstance(saved, dict) else saved)
    if fits(saved, live) and (saved.dtype == live.dtype or saved.shape == parameter.shape):
        return live.copy_(laid_out(saved, live))
    if isinstance(saved, dict) and isinstance(live, dict):  # a folder has made its keys strings
        keys = {str(key): key for key in live}
        saved = {keys.get(key, key): value for key, value in saved.items()}
    if fits(saved, parameter):
        return laid_out(saved, parameter).clone()
    return copy.deepcopy(saved)  # a plugin's, which may have any form


def _escaped(key: str) -> str:
    """A plugin's key that is also one of ours gets an underscore, and so does one that has some."""
    return f"{key}_" if str(key).rstrip("_") in RESERVED_KEYS else key


def _unescaped(key: str) -> str:
    return key[:-1] if str(key).rstrip("_") in RESERVED_KEYS else key


def _keys_of(entry: Entry) -> str:
    """Saved beside state that may grow, since a distributed load asks only for what exists."""
    return " ".join(sorted(map(str, entry)))
