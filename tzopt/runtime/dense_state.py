"""A dense optimizer's state in a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from tzopt.model.shards import fits, laid_out
from tzopt.runtime.dense import DenseInstance
from tzopt.stateful import RESERVED_KEYS, CheckpointError, Entry, Snapshot, Stateful


class DenseState(Stateful):
    def __init__(self, instance: DenseInstance, names: Mapping[Tensor, str]) -> None:
        self._instance, self._names = instance, names

    def save(self, snapshot: Snapshot) -> None:
        instance = self._instance
        for parameter in instance.owned():
            entry = {_escaped(key): value for key, value in instance.local.state[parameter].items()}
            if instance.starts_lazily:
                entry["keys"] = _keys_of(entry)
                entry["started"] = torch.tensor(parameter not in instance.unstarted)
            if entry:
                snapshot.entries.setdefault(self._names[parameter], {}).update(entry)

    def check(self, snapshot: Snapshot) -> list[str]:
        misfits = []
        for parameter, name, entry in self._saved(snapshot):
            if entry is None:
                continue
            if (keys := snapshot.entries.get(name, {}).get("keys")) is None:
                live = self._instance.local.state[parameter]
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
        for parameter, _, entry in self._saved(snapshot):
            if entry is None:
                self._instance.reset(parameter)
            else:
                self._adopt(parameter, {_unescaped(key): value for key, value in entry.items()})

    def reset(self, names: Collection[str]) -> None:
        for parameter in self._instance.owned():
            if self._names[parameter] in names:
                self._instance.reset(parameter)

    def _saved(self, snapshot: Snapshot) -> Iterator[tuple[nn.Parameter, str, Entry | None]]:
        """The optimizer's own part of each entry; None where it had not yet made any."""
        for parameter in self._instance.owned():
            if (name := self._names[parameter]) not in snapshot.fresh:
                entry = snapshot.entries.get(name, {})
                own = {key: value for key, value in entry.items() if key not in RESERVED_KEYS}
                yield parameter, name, own if entry.get("started", True) else None

    def _adopt(self, parameter: nn.Parameter, entry: Entry) -> None:
        instance = self._instance
        live = instance.local.state[parameter]
        for key, value in entry.items():
            if not fits(value, like := live.get(key, parameter)):
                entry[key] = copy.deepcopy(value)  # a plugin's, which may have any form
            elif value is not like:
                entry[key] = laid_out(value, like).clone()
        instance.local.state[parameter] = entry
        instance.unstarted.discard(parameter)
        instance.conform(parameter)


def _escaped(key: str) -> str:
    """A plugin's key that is also one of ours gets an underscore, and so does one that has some."""
    return f"{key}_" if str(key).rstrip("_") in RESERVED_KEYS else key


def _unescaped(key: str) -> str:
    return key[:-1] if str(key).rstrip("_") in RESERVED_KEYS else key


def _keys_of(entry: Entry) -> str:
    """Saved beside state that may grow, since a distributed load asks only for what exists."""
    return " ".join(sorted(map(str, entry)))
