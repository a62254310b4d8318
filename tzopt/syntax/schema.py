"""Questions about the schema, answered alike on every protobuf from 4.25 on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from tzopt.protos import constraints_pb2, train_pb2

# Each of protobuf's backends has descriptor classes of its own, with no common type.
Descriptor = Any
Field = Any

ROOT: Descriptor = train_pb2.TrainConfig.DESCRIPTOR
BLOCKS = ("sparse_optimizer", "dense_optimizer")


def is_repeated(field: Field) -> bool:
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


@cache
def limits_of(field: Field) -> constraints_pb2.Limits:
    limits: constraints_pb2.Limits = field.GetOptions().Extensions[constraints_pb2.limits]
    return limits


@cache
def needed(descriptor: Descriptor) -> list[Field]:
    """The fields that must be given."""
    return [field for field in descriptor.fields if limits_of(field).needed]


def field_named(descriptor: Descriptor, name: str, *, json: bool = False) -> Field | None:
    if json:
        return _fields_in_json(descriptor).get(name)
    return descriptor.fields_by_name.get(name) if name.isascii() else None


@cache
def _fields_in_json(descriptor: Descriptor) -> dict[str, Field]:
    return {name: field for field in descriptor.fields for name in (field.name, field.json_name)}


def rivals(field: Field) -> list[Field]:
    """The fields of which a message may have only one, `field` among them."""
    return list(field.containing_oneof.fields) if field.containing_oneof else [field]


def members(descriptor: Descriptor, oneof: str) -> list[str]:
    """The names of a oneof's fields; none where the message has no such oneof."""
    found = descriptor.oneofs_by_name.get(oneof)
    return [field.name for field in found.fields] if found else []


def messages(root: Descriptor = ROOT) -> Iterator[tuple[str, Descriptor]]:
    """Each message under `root` once, nearest first, with the dotted path that leads to it."""
    queue, seen = [("", root)], {root.name}
    for path, descriptor in queue:
        yield path, descriptor
        for field in descriptor.fields:
            if field.message_type and field.message_type.name not in seen:
                seen.add(field.message_type.name)
                queue.append((f"{path}.{field.name}".lstrip("."), field.message_type))


@cache
def defaults(descriptor: Descriptor) -> dict[str, Any]:
    """The default of each field that takes values; None where it has none."""
    return {field.name: _default(field) for field in descriptor.fields if not field.message_type}


def _default(field: Field) -> Any:
    if is_repeated(field):
        return ()
    return plain(field, field.default_value) if field.has_default_value else None


def plain(field: Field, value: Any) -> Any:
    """A value as a `Section` holds it: an enum by its name."""
    return field.enum_type.values_by_number[value].name if field.enum_type else value
