"""An instance's state in a snapshot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tzopt.dense.instance import DenseInstance
from tzopt.model.copying import Copy, fill, fits, make_room
from tzopt.model.tensors import is_packed, unpack
from tzopt.snapshot import CheckpointError, Entry, Snapshot, escaped, is_reserved, unescaped


def save(instance: DenseInstance, snapshot: Snapshot) -> None:
    for parameter in instance.owned:
        entry = {
            escaped(key): unpack(value) if is_packed(value) else instance.flattened(value)
            for key, value in instance.state_of(parameter).items()
        }
        if instance.starts_lazily:
            entry["keys"] = _keys_of(entry)
            entry["started"] = torch.tensor(parameter not in instance.placeholders)
        if entry:
            snapshot.entries.setdefault(instance.names[parameter], {}).update(entry)


def find_missing(instance: DenseInstance, snapshot: Snapshot) -> Iterator[str]:
    for parameter, entry in _started(instance, snapshot).items():
        name = instance.names[parameter]
        if (keys := snapshot.entries.get(name, {}).get("keys")) is not None:
            if keys != _keys_of(entry):
                raise CheckpointError(
                    f"`{name}` was saved with the state `{keys}`, but only `{_keys_of(entry)}` was "
                    "read: use `tzopt.load_checkpoint`, which reads state that has grown"
                )
        elif instance.spec.is_plugin:
            yield from [] if entry else [name]
        else:
            for key, live in instance.state_of(parameter).items():
                if not fits(entry.get(key), live, name in snapshot.grown):
                    yield f"{name}.{key}"


def load(instance: DenseInstance, snapshot: Snapshot) -> None:
    started = _started(instance, snapshot)
    grown = {p for p in started if instance.names[p] in snapshot.grown}
    for parameter in instance.owned:
        if parameter in grown or parameter not in started:
            instance.reset(parameter)
    entries = {p: {unescaped(k): v for k, v in entry.items()} for p, entry in started.items()}
    adopt(instance, entries, may_grow=bool(grown))


def adopt(instance: DenseInstance, entries: Mapping[Tensor, Entry], may_grow: bool = False) -> None:
    """Copy them in, and into the live tensors where those fit, so as to need no memory."""
    copies: list[Copy] = []
    adopted = {}
    for parameter, entry in entries.items():
        live = instance.state_of(parameter)
        adopted[parameter] = make_room(entry, live, copies, parameter, may_grow)
        if "step" in live and not instance.spec.is_plugin:  # `eps_style` changes its dtype
            adopted[parameter]["step"] = entry["step"].to(live["step"].dtype, copy=True)
    fill(copies)
    for parameter, entry in adopted.items():
        instance.set_state(parameter, entry)


def _started(instance: DenseInstance, snapshot: Snapshot) -> dict[Tensor, Entry]:
    """The optimizer's own part of each entry, where it had made any."""
    names = {p: instance.names[p] for p in instance.owned}
    saved = {p: snapshot.entries.get(n, {}) for p, n in names.items() if n not in snapshot.fresh}
    return {
        parameter: {key: value for key, value in entry.items() if not is_reserved(key)}
        for parameter, entry in saved.items()
        if entry.get("started", True)
    }


def _keys_of(entry: Entry) -> str:
    """Saved beside state that may grow, since a distributed load asks only for what exists."""
    return " ".join(sorted(map(str, entry)))
