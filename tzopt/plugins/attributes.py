"""What a plugin keeps outside its parameters' state and its groups, as in its attributes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tzopt.model.tensors import map_tensors
from tzopt.plugins.objects import Classes, Flattened, contents_of, restored
from tzopt.plugins.overrides import takes_overrides

_NO_STATE = ("param_groups", "defaults", "params")


class Changes(NamedTuple):
    """Flattened, and by a path such as `count`, `state.total` or `inner.count`."""

    whole: dict[str, Any]
    by_parameter: dict[Tensor, dict[str, tuple[bool, Any]]]
    """The items of dicts whose keys are parameters or, if the flag is set, their `id`."""
    lost: list[str]


class Attributes:
    """Only what has changed since the constructor is state. The rest is for the config to say."""

    def __init__(self, optimizer: Optimizer, twin: Optimizer | None, classes: Classes) -> None:
        """What it has in common with `twin`, another instance, belongs to the process."""
        self._optimizer, self._classes = optimizer, classes
        theirs = {path: holder[key] for path, holder, key in places(twin)} if twin else {}
        # bitsandbytes sets the flag anew in each process, and each step replaces the manager.
        self._left_alone = {
            prefix + name
            for prefix, inner in optimizers_in(optimizer).items()
            for name in ("initialized", "mng")
            if takes_overrides(inner)
        }
        self.gone: set[int] = set()
        """The ids of parameters that have left the model, whose items are not saved."""
        self._first: dict[str, Any] = {}
        """Flattened, where that gives plain data."""
        self._first_data: dict[str, list[Any]] = {}
        """The numbers and texts in each value, which tell whether one that is not saved changes."""
        for path, holder, key in places(optimizer):
            self._first_data[path], _ = self._contents(holder[key])
            flat = Flattened(value := holder[key], classes, learns=True)
            if value is theirs.get(path) and not _is_constant(value):
                self._left_alone.add(path)
            elif not (flat.obstacles or flat.tensors):
                self._first[path] = flat.value

    def changes(self, stand_ins: Mapping[Tensor, Tensor]) -> Changes:
        parameters = [*stand_ins, *stand_ins.values()]
        changes, by_id = Changes({}, {}, []), {id(p): p for p in parameters}
        state = [entry for key, entry in self._optimizer.state.items() if isinstance(key, Tensor)]
        of_state = {_memory(tensor) for tensor in Flattened(state, self._classes).tensors}
        of_model = {_memory(t) for p in parameters for t in (p, p.grad) if t is not None}
        known, gone = of_state | of_model, self.gone - by_id.keys()

        def is_obstacle(tensor: Tensor) -> bool:
            return _memory(tensor) in of_model or hasattr(tensor, "__tensor_flatten__")

        def has_its_own(tensors: list[Tensor]) -> bool:
            return any(_memory(tensor) not in known for tensor in tensors)

        for path, holder, key in places(self._optimizer):
            if path in self._left_alone:
                continue
            value = holder[key]
            if isinstance(value, dict) and not gone.isdisjoint(map(_id_in, value)):
                value = {k: item for k, item in value.items() if _id_in(k) not in gone}
            owners = _owners(value, by_id)
            items = list(value.values()) if owners else value
            flat = Flattened(items, self._classes, is_obstacle=is_obstacle)
            if flat.obstacles or (flat.tensors and not has_its_own(flat.tensors)):
                # Nothing is lost with a function, say, or another way to the weights or the state.
                data, tensors = self._contents(value)
                if has_its_own([*flat.tensors, *tensors]) or data != self._first_data.get(path, []):
                    changes.lost.append(path)
            elif owners:
                for owner, its_key, item in zip(owners, value, flat.value, strict=True):
                    changes.by_parameter.setdefault(owner, {})[path] = its_key is not owner, item
            elif flat.tensors or path not in self._first or self._first[path] != flat.value:
                changes.whole[path] = flat.value
        return changes

    def restore(self, saved: Changes, stand_ins: Mapping[Tensor, Tensor]) -> None:
        now = self.changes(stand_ins)
        for path, holder, key in list(places(self._optimizer)):
            if path in now.whole and path not in self._first_data:
                del holder[key]
        values = {path: self._first[path] for path in now.whole if path in self._first}
        for items in (*now.by_parameter.values(), *saved.by_parameter.values()):
            values |= {path: {} for path in items}
        values |= saved.whole
        holders = dict(_holders(self._optimizer))
        for path, value in values.items():
            prefix = max((prefix for prefix in holders if path.startswith(prefix)), key=len)
            holder, key = holders[prefix], path.removeprefix(prefix)
            live = holder.get(key)
            like = live if isinstance(live, Tensor) else next(iter(stand_ins), None)
            value = self._made_again(value, like)
            for owner, items in saved.by_parameter.items():
                if path in items:
                    is_id, item = items[path]
                    value[id(owner) if is_id else owner] = self._made_again(item, owner)
            if isinstance(live, dict) and isinstance(value, dict):  # it may be a defaultdict
                live.clear()
                live.update(value)
            else:
                holder[key] = value

    def _contents(self, value: Any) -> tuple[list[Any], list[Tensor]]:
        """Without the groups and the parameters' state, which are saved anyway."""
        state = self._optimizer.state
        entries = (entry for key, entry in state.items() if isinstance(key, Tensor))
        return contents_of(value, {*map(id, (state, *entries, *self._optimizer.param_groups))})

    def _made_again(self, flat: Any, like: Tensor | None) -> Any:
        device = "cpu" if like is None else like.device
        return restored(map_tensors(lambda t: t.to(device, copy=True), flat), self._classes)


def places(optimizer: Optimizer) -> Iterator[tuple[str, dict[Any, Any], str]]:
    """Each value's path, the dict that holds it, and its key there."""
    for prefix, holder in _holders(optimizer):
        for key, value in holder.items():
            is_apart = value is optimizer.state or isinstance(value, Optimizer)
            if isinstance(key, str) and key not in _NO_STATE and not is_apart:
                yield prefix + key, holder, key


def replace_in_attributes(optimizer: Optimizer, moves: Mapping[int, Tensor]) -> None:
    """In its lists and the keys of its dicts. `moves` has each new tensor by the old one's `id`."""

    def moved(item: Any) -> Any:
        if (new := moves.get(_id_in(item))) is None:
            return item
        return id(new) if isinstance(item, int) else new

    for value in (value for _, holder in _holders(optimizer) for value in holder.values()):
        if isinstance(value, list):
            value[:] = map(moved, value)
        elif isinstance(value, dict) and value is not optimizer.state:
            for key in [key for key in value if moved(key) is not key]:
                value[moved(key)] = value.pop(key)


def _holders(optimizer: Optimizer) -> Iterator[tuple[str, dict[Any, Any]]]:
    yield "state.", optimizer.state
    seen = {id(group) for group in optimizer.param_groups}
    for prefix, inner in optimizers_in(optimizer).items():
        yield prefix, vars(inner)
        groups = enumerate(inner.param_groups)
        yield from ((f"{prefix}{i}.", group) for i, group in groups if id(group) not in seen)
        seen.update(map(id, inner.param_groups))


def optimizers_in(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Itself and those inside it, by the prefix of their attributes' paths."""
    found = [("", optimizer)]
    for prefix, inner in found:
        for name, value in vars(inner).items():
            if isinstance(value, Optimizer) and all(value is not other for _, other in found):
                found.append((f"{prefix}{name}.", value))
    return dict(found)


def _owners(value: Any, by_id: Mapping[int, Tensor]) -> list[Tensor]:
    """The parameters that the keys of a dict stand for, if all do."""
    ids = list(map(_id_in, value)) if isinstance(value, dict) else []
    return [by_id[each] for each in ids] if all(each in by_id for each in ids) else []


def _id_in(key: Any) -> int:
    return key if isinstance(key, int) else id(key)


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float | str | tuple | frozenset | Enum | None)


def _memory(tensor: Tensor) -> int:
    has_storage = not hasattr(tensor, "__tensor_flatten__") and not tensor.is_sparse
    return (has_storage and tensor.untyped_storage().data_ptr()) or id(tensor)
