"""A tree to a message, and to the section that remembers where each value came from."""

from __future__ import annotations

from google.protobuf.message import Message

from tzopt.diagnostics import Report, Section, quote, respell
from tzopt.syntax import names, schema
from tzopt.syntax.tree import Braces, Scalar, TreeEntry
from tzopt.syntax.values import BadValue, convert, kind_of


def bind(name: str, braces: Braces, message: Message, report: Report) -> Section:
    """Fill `message` with all that is right in `braces`, and report the rest."""
    descriptor: schema.Descriptor = message.DESCRIPTOR
    section = Section(name, braces.span, schema.defaults(descriptor))
    first_given: dict[str, TreeEntry] = {}
    for entry in braces.entries:
        field = entry.field_in(descriptor)
        if field is None:
            _report_unknown(section, descriptor, entry, braces, report)
            continue
        slot = field.containing_oneof.name if field.containing_oneof else field.name
        first = first_given.setdefault(slot, entry)
        if first is not entry and (entry.json or not schema.is_repeated(field)):
            _report_duplicate(first, entry, report)
            _bind_entry(Section(), type(message)(), field, entry, report)
            continue
        _bind_entry(section, message, field, entry, report)
        if field.containing_oneof and field.name in section.children:
            section.spans[slot], section.children[slot] = [entry.span], section.children[field.name]
        elif field.containing_oneof:
            section.damaged.add(slot)
    for field, value in message.ListFields():
        if not field.message_type:
            is_list = schema.is_repeated(field)
            section.values[field.name] = tuple(value) if is_list else schema.plain(field, value)
    for field in schema.needed(descriptor):
        if section.lacks(field.name):
            help = f"add `{field.name}`, which has no default"
            report.add("missing", section.span, f"`{name}` needs `{field.name}`", help)
            section.damaged.add(field.name)
    return section


def _bind_entry(
    section: Section, message: Message, field: schema.Field, entry: TreeEntry, report: Report
) -> None:
    if entry.listed and not schema.is_repeated(field):
        problem = f"`{field.name}` takes one value, not a list"
        report.add("bad-value", entry.span, problem, f"give it {kind_of(field)}")
        section.damaged.add(field.name)
        return
    for value in entry.values:
        if isinstance(value, Scalar) and value.kind == "broken":
            section.damaged.add(field.name)
            continue
        try:
            _bind_value(section, message, field, value, report)
        except BadValue as bad:
            fixes = respell(entry.span, [bad.meant_field]) if bad.meant_field else bad.fixes
            report.add(bad.code, value.span, bad.message, bad.help, fixes)
            section.damaged.add(field.name)
        else:
            section.spans.setdefault(field.name, []).append(value.span)


def _bind_value(
    section: Section, message: Message, field: schema.Field, value: Scalar | Braces, report: Report
) -> None:
    if isinstance(value, Braces) != bool(field.message_type):
        form = f"{field.name} {{ ... }}" if field.message_type else f"{field.name}: ..."
        raise BadValue("bad-value", f"`{field.name}` takes {kind_of(field)}", f"write `{form}`")
    held = getattr(message, field.name)
    if isinstance(value, Braces):
        inner = held.add() if schema.is_repeated(field) else held
        inner.SetInParent()
        section.children.setdefault(field.name, []).append(bind(field.name, value, inner, report))
    elif schema.is_repeated(field):
        held.append(convert(field, value, report))
    else:
        setattr(message, field.name, convert(field, value, report))


def _report_duplicate(first: TreeEntry, second: TreeEntry, report: Report) -> None:
    earlier = first.span.seen_from(second.span)
    if first.name == second.name:
        message, help = f"`{second.name}` is given twice", f"keep this one or that on {earlier}"
    else:
        message = f"`{second.name}` is given beside `{first.name}` ({earlier})"
        help = "keep one of them; a rule can give some parameters another"
    report.add("duplicate", second.span, message, help)


def _report_unknown(
    section: Section,
    descriptor: schema.Descriptor,
    entry: TreeEntry,
    braces: Braces,
    report: Report,
) -> None:
    name = names.snake_case(entry.name) if entry.json and entry.name[:1].islower() else entry.name
    # No trainer ever sees an override, so one that is not ours could only be lost.
    may_be_trainers = descriptor is schema.ROOT and not entry.span.source.is_override
    if may_be_trainers and names.belongs_to_trainer(name):
        return
    guess = names.guess(descriptor, name, (other.name for other in braces.entries[:100]))
    fixes = respell(entry.span, [guess.name] if guess.name else [])
    if may_be_trainers and not guess.is_ours:
        message = f"tzopt does not read {quote(entry.name)}"
        report.add("unknown-setting", entry.span, message, guess.help, fixes)
        return
    message = f"`{section.name}` has no field {quote(entry.name)}"
    help = guess.help
    if guess.is_misplaced and entry.span.source.is_override:
        help += "; write the whole path, as `tzopt show` nests it"
    elif guess.is_misplaced:
        help += "; check the braces"
    report.add("unknown-field", entry.span, message, help, fixes)
    if meant := guess.oneof or guess.name:
        section.damaged.add(meant)
