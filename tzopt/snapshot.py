"""An optimizer's state, in the one form that every save starts from and every load ends in."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

Entry = dict[str, Any]
"""One parameter's state."""

WINDOW_KEY = "tzopt_window"
"""In an entry, the keys of sharded gradients that wait for an update begin with this."""


class CheckpointError(ValueError):
    """A save or a load has failed. Nothing has been changed, unless the message says so."""


class Misfit(NamedTuple):
    """Why the saved weight or state of a parameter cannot be taken as it is."""

    reason: str
    has_grown: bool = False
    """Whether all that differs is that an embedding has more rows."""


@dataclass
class SavedGroup:
    parameters: list[str]
    options: dict[str, Any]
    """As they were in `param_groups`."""
    values: dict[str, Any] = field(default_factory=dict)
    """Plain values that stages keep for these parameters together."""


@dataclass
class Snapshot:
    """A stage adds to it in `save`. In `load`, anything may be absent, and then starts afresh.

    Its tensors are the live ones in a save. In a load they may be `RemoteTensor`s, and so are read
    with `model.copying.fill`.
    """

    values: dict[str, Any] = field(default_factory=dict)
    """Plain values, the same on every rank. They are stored as JSON."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """This rank's tensors, by the parameter's name. A stage's keys begin with `tzopt_`."""
    groups: list[SavedGroup] = field(default_factory=list)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By kind and then by name, small ones that no entry has room for. They are on the CPU."""
    share: tuple[int, int] | None = None
    """The rank and the number of ranks, if it has only that rank's part of the state."""

    # The rest is for a load.
    misfits: dict[str, Misfit] = field(default_factory=dict)
    fresh: set[str] = field(default_factory=set)
    """The parameters whose state starts afresh: the misfits, and those that had not trained."""
    grown: Collection[str] = ()
    """The embeddings whose saved tensors have fewer rows than the live ones."""
    restarts_schedules: bool = False
    notes: list[str] = field(default_factory=list)
    """What the load changes or leaves out, for the log."""

    def group_of(self, names: Iterable[str]) -> SavedGroup | None:
        """That of the first of these parameters that has one."""
        return next(filter(None, map(self._groups_by_parameter.get, names)), None)

    @cached_property
    def _groups_by_parameter(self) -> dict[str, SavedGroup]:
        return {name: group for group in self.groups for name in group.parameters}


def is_reserved(key: object) -> bool:
    """Whether this key of an entry is a stage's, and not the optimizer's own."""
    return key in ("ema", "keys", "started") or str(key).startswith("tzopt_")


def escaped(key: str) -> str:
    """An optimizer's key that is also a stage's gets an underscore, and so does one with some."""
    return f"{key}_" if _clashes(key) else key


def unescaped(key: str) -> str:
    return key[:-1] if _clashes(key) else key


def _clashes(key: object) -> bool:
    return str(key).rstrip("_") in ("ema", "keys", "started")


def plain(value: Any) -> Any:
    """A setting as JSON would give it back. One of another type is compared by its text."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if getattr(value, "shape", None) == ():  # a scalar of torch or numpy
        return value.item()
    return value if isinstance(value, str | int | float | None) else repr(value)
