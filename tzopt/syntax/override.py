"""`path.to.field=value`, applied to the tree, so that it is checked like the file."""

from __future__ import annotations

import re

from tzopt.diagnostics import Report, Source, quote
from tzopt.syntax import schema
from tzopt.syntax.scan_text import scan_value
from tzopt.syntax.tree import MAX_DEPTH, Braces, Entry, Scalar

_STEP = r"(\w+)(?:\[(\d{1,9})\])?"
_FORM = "write `path.to.field=value`, such as `dense_optimizer.part_optimizers[0].lr=1e-4`"


def apply_override(root: Braces, source: Source, report: Report) -> None:
    """Change `root` as the override in `source` says."""
    match = re.match(rf"\s*(?:train_config\.)?({_STEP}(?:\.{_STEP})*)\s*=(?=\s*\S)", source.text)
    if not match or match[1].count(".") > MAX_DEPTH:
        span = source.span(0, len(source.text))
        report.add("bad-override", span, f"{quote(source.text)} is not an override", _FORM)
        return
    steps = list(re.compile(_STEP).finditer(source.text, *match.span(1)))
    braces, descriptor = root, schema.ROOT
    for step in steps:
        name, span = step[1], source.span(*step.span(1))
        field = schema.field_named(descriptor, name)
        if field is None:
            braces.entries.append(Entry(name, span, []))  # for binding to report, with its advice
            return
        is_last, is_list = step is steps[-1], schema.is_repeated(field)
        values = _values(braces, descriptor, field)
        index = int(step[2] or 0)
        if problem := _problem(field, step[2], len(values), is_last):
            report.add("bad-override", source.span(*step.span()), *problem)
            return
        listed, removes = False, source.text[match.end() :].strip() == "null"
        if removes and index == len(values):
            return  # it is not there, and the blocks on its way are not to be made
        if is_last and removes:
            del values[slice(None) if step[2] is None else index]
        elif is_last:
            given = _given(source, match.end(), field, report)
            if step[2] is None:
                values, listed = given.values, given.listed
            else:
                values[index : index + 1] = given.values
        elif index == len(values) or not isinstance(values[index], Braces):
            values[index : index + 1] = [Braces([], span)]
        elif len(values) > 1 and not is_list:
            return  # the file gives it twice, which binding reports
        _replace(braces, descriptor, field, Entry(name, span, values, listed))
        if not is_last:
            inner = values[index]
            assert isinstance(inner, Braces)
            braces, descriptor = inner, field.message_type


def _problem(
    field: schema.Field, index: str | None, count: int, is_last: bool
) -> tuple[str, str] | None:
    name, is_list = field.name, schema.is_repeated(field)
    if not is_last and not field.message_type:
        return f"`{name}` has no fields", f"end the path here: `...{name}=value`"
    if index is not None and not is_list:
        return f"`{name}` is not a list", "remove the index"
    if index is None and is_list and not is_last:
        return f"`{name}` is a list", f"say which one: `{name}[0]`"
    if int(index or 0) > count:
        return f"`{name}` has {count} items", f"they count from 0, and `[{count}]` adds one"
    return None


def _given(source: Source, start: int, field: schema.Field, report: Report) -> Entry:
    text = source.text[start:].strip()
    quoted = ('"', "'", "[") if schema.is_repeated(field) else ('"', "'")
    if field.type == field.TYPE_STRING and not text.startswith(quoted):
        # A shell has usually eaten the quotes.
        span = source.span(start, len(source.text))
        return Entry(field.name, span, [Scalar("string", text, span)])
    return scan_value(source, start, field.name, report)


def _values(
    braces: Braces, descriptor: schema.Descriptor, field: schema.Field
) -> list[Scalar | Braces]:
    return [
        value
        for entry in braces.entries
        if schema.field_named(descriptor, entry.name, json=entry.json) is field
        for value in entry.values
    ]


def _replace(
    braces: Braces, descriptor: schema.Descriptor, field: schema.Field, new: Entry
) -> None:
    rivals = list(field.containing_oneof.fields) if field.containing_oneof else [field]
    braces.entries[:] = [
        entry
        for entry in braces.entries
        if schema.field_named(descriptor, entry.name, json=entry.json) not in rivals
    ]
    if new.values:
        braces.entries.append(new)
