"""The schema in words: what `tzopt list` prints and the config reference is made from."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import NamedTuple

from google.protobuf import descriptor_pb2

from tzopt.catalog import registry
from tzopt.catalog.curves import SCHEDULES
from tzopt.diagnostics import spell
from tzopt.resolve.show import to_text, with_defaults
from tzopt.syntax import schema
from tzopt.syntax.values import kind_of, range_of

_EXAMPLE_STEPS = 1000
_EXAMPLE_TYPES = {"optimizer": "Adamax", "schedule": "MyLR"}


class FieldFacts(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str


class Choice(NamedTuple):
    """An optimizer or a schedule: a member of one of a block's oneofs."""

    block: str
    field: schema.Field
    plugin: str | None = None
    """The `type` of a custom one."""

    @property
    def kind(self) -> registry.Kind:
        return "optimizer" if self.field.containing_oneof.name == "optimizer" else "schedule"

    @property
    def name(self) -> str:
        """Such as `adam`, or a plugin's."""
        return self.plugin or self.field.name.removesuffix(f"_{self.field.containing_oneof.name}")

    def example(self) -> str:
        """A whole config that uses it, with its defaults written out."""
        name = self.field.name
        if self.kind == "optimizer":
            config = with_defaults(f"{self.block} {{ {name} {{ lr: 1e-3 }} }}")
        else:
            fields = SCHEDULES[name.removesuffix("_learning_rate")].example
            body = f"adamw_optimizer {{ lr: 1e-3 }} {name} {{ {fields} }}"
            config = with_defaults(f"{self.block} {{ {body} }} num_steps: {_EXAMPLE_STEPS}")
        block = getattr(config, self.block)
        if name.startswith("custom_"):
            getattr(block, name).type = self.plugin or _EXAMPLE_TYPES[self.kind]
        # Keep the eye on the one that was asked for.
        for field, value in block.ListFields():
            if not field.message_type:
                block.ClearField(field.name)
            elif field.name != name:
                value.CopyFrom(type(value)(lr=value.lr))
        for field, _ in config.ListFields():
            if field.has_default_value:
                config.ClearField(field.name)
        return to_text(config)


def choices() -> dict[str, list[Choice]]:
    """The built-in optimizers and schedules, under their headings."""
    return {
        "Dense optimizers": _members("dense_optimizer", "optimizer"),
        "Sparse optimizers": _members("sparse_optimizer", "optimizer"),
        "Schedules": _members("dense_optimizer", "learning_rate"),
    }


def plugins() -> list[Choice]:
    """What a custom block's `type` may name, as far as can be seen without importing."""
    built_in = [choice for group in choices().values() for choice in group]
    messages = {choice.field.message_type.name for choice in built_in}
    return [
        custom._replace(plugin=name)
        for custom in built_in
        if custom.name == "custom"
        for name in registry.names(custom.kind)
        if name not in messages  # the built-in schedules are `BaseLR` subclasses too
    ]


def describe(field: schema.Field) -> FieldFacts:
    return FieldFacts(field.name, _takes(field), _default(field), comment(field.full_name))


def comment(full_name: str) -> str:
    """The schema's comment on a message, field, oneof, enum or `Enum.VALUE`, as one line."""
    return _comments()[full_name]


def _members(block: str, oneof: str) -> list[Choice]:
    message = schema.ROOT.fields_by_name[block].message_type
    return [Choice(block, field) for field in message.oneofs_by_name[oneof].fields]


def _takes(field: schema.Field) -> str:
    limits = schema.limits_of(field)
    if limits.choices:
        return range_of(field)
    words = ", ".join(filter(None, (kind_of(field), range_of(field))))
    words += ", or `inf`" if limits.infinite else ""
    return f"a list; each {words}" if schema.is_repeated(field) else words


def _default(field: schema.Field) -> str:
    if schema.limits_of(field).needed:
        return "required"
    if not field.has_default_value:
        return "unset"
    if field.enum_type:
        return str(field.enum_type.values_by_number[field.default_value].name)
    is_string = field.type == field.TYPE_STRING
    return f'"{field.default_value}"' if is_string else spell(field.default_value)


@cache
def _comments() -> dict[str, str]:
    data = (resources.files("tzopt.protos") / "comments.binpb").read_bytes()
    return {
        _name_at(file, list(location.path)): " ".join(location.leading_comments.split())
        for file in descriptor_pb2.FileDescriptorSet.FromString(data).file
        for location in file.source_code_info.location
        if location.leading_comments and len(location.path) in (2, 4, 6)
    }


def _name_at(file: descriptor_pb2.FileDescriptorProto, path: list[int]) -> str:
    """A path alternates between a field's number and an index into that field."""
    part: schema.Descriptor = file
    names = [file.package]
    for number, index in zip(path[::2], path[1::2], strict=True):
        part = getattr(part, part.DESCRIPTOR.fields_by_number[number].name)[index]
        names.append(part.name)
    return ".".join(names)
