"""A tree to a message, remembering where each value came from."""

from __future__ import annotations

from typing import Any

from tzopt.config import names, schema
from tzopt.config.diagnostics import Report, quote
from tzopt.config.source import Span
from tzopt.config.tree import Block, Entry, Scalar
from tzopt.config.values import BadValue, convert, kind_of


class Node:
    """A message beside its places in the text."""

    def __init__(self, name: str, span: Span, message: Any) -> None:
        self.name, self.span, self.message = name, span, message
        self.spans: dict[str, list[Span]] = {}
        self.children: dict[str, list[Node]] = {}
        # Fields and oneofs with a reported mistake. Checks pass them by, so it is reported once.
        self.damaged: set[str] = set()

    def __getitem__(self, field: str) -> Any:
        """The field's value or default; None if this kind of message has no such field."""
        return getattr(self.message, field, None)

    def has(self, field: str) -> bool:
        return field in self.spans and field not in self.damaged

    def lacks(self, *fields: str) -> bool:
        """Whether the text surely has none of these fields or oneofs."""
        return not any(field in self.spans or field in self.damaged for field in fields)

    def at(self, field: str, index: int = 0) -> Span:
        return self.spans.get(field, [self.span])[index]

    def child(self, field_or_oneof: str) -> Node | None:
        return self.children.get(field_or_oneof, [None])[0]


def bind(name: str, block: Block, message: Any, report: Report) -> Node:
    """Fill `message` with all that is right in `block`, and report the rest."""
    node = Node(name, block.span, message)
    first_given: dict[str, Entry] = {}
    for entry in block.entries:
        field = schema.field_named(message.DESCRIPTOR, entry.name, json=entry.json)
        if field is None:
            _report_unknown(node, entry, block, report)
            continue
        slot = field.containing_oneof.name if field.containing_oneof else field.name
        first = first_given.setdefault(slot, entry)
        if first is not entry and (entry.json or not schema.is_repeated(field)):
            _report_duplicate(first, entry, report)
            _bind_entry(Node(name, block.span, type(message)()), field, entry, report)
            continue
        _bind_entry(node, field, entry, report)
        if field.containing_oneof and field.name in node.children:
            node.spans[slot], node.children[slot] = [entry.span], node.children[field.name]
        elif field.containing_oneof:
            node.damaged.add(slot)
    for field in message.DESCRIPTOR.fields:
        if schema.limits_of(field).needed and node.lacks(field.name):
            help = f"add `{field.name}`, which has no default"
            report.add("missing", node.span, f"`{name}` needs `{field.name}`", help)
            node.damaged.add(field.name)
    return node


def _bind_entry(node: Node, field: schema.Field, entry: Entry, report: Report) -> None:
    if entry.listed and not schema.is_repeated(field):
        message = f"`{field.name}` takes one value, not a list"
        report.add("bad-value", entry.span, message, f"give it {kind_of(field)}")
        node.damaged.add(field.name)
        return
    for value in entry.values:
        if isinstance(value, Scalar) and value.kind == "broken":
            node.damaged.add(field.name)
            continue
        try:
            _bind_value(node, field, value, report)
        except BadValue as bad:
            code, message, help = bad.args
            report.add(code, value.span, message, help)
            node.damaged.add(field.name)
        else:
            node.spans.setdefault(field.name, []).append(value.span)


def _bind_value(node: Node, field: schema.Field, value: Scalar | Block, report: Report) -> None:
    if isinstance(value, Block) != bool(field.message_type):
        form = f"{field.name} {{ ... }}" if field.message_type else f"{field.name}: ..."
        raise BadValue("bad-value", f"`{field.name}` takes {kind_of(field)}", f"write `{form}`")
    held = getattr(node.message, field.name)
    if isinstance(value, Block):
        inner = held.add() if schema.is_repeated(field) else held
        inner.SetInParent()
        node.children.setdefault(field.name, []).append(bind(field.name, value, inner, report))
    elif schema.is_repeated(field):
        held.append(convert(field, value, report))
    else:
        setattr(node.message, field.name, convert(field, value, report))


def _report_duplicate(first: Entry, second: Entry, report: Report) -> None:
    earlier = f"line {first.span.line}"
    if first.name == second.name:
        message, help = f"`{second.name}` is given twice", f"keep this one or that on {earlier}"
    else:
        message = f"`{second.name}` is given beside `{first.name}` ({earlier})"
        help = "keep one of them; a rule can give some parameters another"
    report.add("duplicate", second.span, message, help)


def _report_unknown(node: Node, entry: Entry, block: Block, report: Report) -> None:
    descriptor = node.message.DESCRIPTOR
    name = names.snake_case(entry.name) if entry.json and entry.name[:1].islower() else entry.name
    # No trainer ever sees an override, so one that is not ours could only be lost.
    may_be_trainers = descriptor is schema.ROOT and not entry.span.source.is_override
    if may_be_trainers and names.belongs_to_trainer(name):
        return
    guess = names.guess(descriptor, name, (other.name for other in block.entries[:100]))
    if may_be_trainers and not guess.is_ours:
        message = f"tzopt does not read {quote(entry.name)}"
        report.add("unknown-setting", entry.span, message, guess.help)
        return
    message = f"`{node.name}` has no field {quote(entry.name)}"
    help = guess.help
    if guess.is_misplaced and entry.span.source.is_override:
        help += "; write the whole path, as `tzopt show` nests it"
    elif guess.is_misplaced:
        help += "; check the braces"
    report.add("unknown-field", entry.span, message, help)
    if guess.field:
        node.damaged.add(guess.field)
