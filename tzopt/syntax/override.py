"""`path.to.field=value`, applied to the tree, so that it is checked like the file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tzopt.diagnostics import Report, Source, Span, quote
from tzopt.literals import parse_params, write_params
from tzopt.syntax import schema
from tzopt.syntax.scan_mapping import entry_of, plain
from tzopt.syntax.scan_text import scan_value
from tzopt.syntax.tree import MAX_DEPTH, Braces, Scalar, TreeEntry

_STEP = r"(\w+)(?:\[(\d{1,9})\])?"
_FORM = "write `path.to.field=value`, such as `dense_optimizer.part_optimizers[0].lr=1e-4`"


class _FromMapping(NamedTuple):
    path: str
    value: Any


def apply_overrides(
    root: Braces, overrides: Iterable[str] | Mapping[str, Any], report: Report
) -> None:
    if isinstance(overrides, Mapping):
        for leaf in _leaves(plain(overrides, "", report), ""):
            text = f"{leaf.path}={'null' if leaf.value is None else repr(leaf.value)}"
            _apply(root, Source(f"<override {leaf.path}>", text, is_override=True), leaf, report)
        return
    for number, text in enumerate([overrides] if isinstance(overrides, str) else overrides, 1):
        _apply(root, Source(f"<override {number}>", text, is_override=True), None, report)


def _leaves(mapping: dict[str, Any], prefix: str) -> Iterator[_FromMapping]:
    """A nested mapping changes only what it names."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value and not prefix.endswith("params."):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield _FromMapping(prefix + key, value)


def _apply(root: Braces, source: Source, leaf: _FromMapping | None, report: Report) -> None:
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
            braces.entries.append(
                TreeEntry(name, span, [])
            )  # for binding to report, with its advice
            return
        is_last, is_list = step is steps[-1], schema.is_repeated(field)
        values = _values(braces, descriptor, field)
        index, text = int(step[2] or 0), source.text[match.end() :].strip()
        if name == "params" and steps[-2:-1] == [step] and not (step[2] or steps[-1][2]):
            whole = source.span(step.start(), len(source.text))
            params = _with_param(values, steps[-1][1], text, leaf, whole, report)
            _replace(braces, descriptor, field, TreeEntry(name, span, params))
            return
        if problem := _problem(field, step[2], len(values), is_last):
            report.add("bad-override", source.span(*step.span()), *problem)
            return
        listed, removes = False, text == "null"
        if removes and index == len(values):
            return  # it is not there, and the blocks on its way are not to be made
        if is_last and removes:
            del values[slice(None) if step[2] is None else index]
        elif is_last and leaf and leaf.value == {} and index < len(values):
            return  # an empty mapping asks for the block, and changes nothing in it
        elif is_last:
            if leaf:
                given = entry_of(name, leaf.value, f"override {leaf.path}", is_override=True)
            else:
                given = _given(source, match.end(), field, report)
            if step[2] is None:
                values, listed = given.values, given.listed
            else:
                values[index : index + 1] = given.values
        elif index == len(values) or not isinstance(values[index], Braces):
            values[index : index + 1] = [Braces([], span)]
        elif len(values) > 1 and not is_list:
            return  # the file gives it twice, which binding reports
        _replace(braces, descriptor, field, TreeEntry(name, span, values, listed))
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


def _given(source: Source, start: int, field: schema.Field, report: Report) -> TreeEntry:
    text = source.text[start:].strip()
    quoted = ('"', "'", "[") if schema.is_repeated(field) else ('"', "'")
    if field.type == field.TYPE_STRING and not text.startswith(quoted):
        # A shell has usually eaten the quotes.
        span = source.span(start, len(source.text))
        return TreeEntry(field.name, span, [Scalar("string", text, span)])
    return scan_value(source, start, field.name, report)


def _with_param(
    old: list[Scalar | Braces],
    key: str,
    text: str,
    leaf: _FromMapping | None,
    span: Span,
    report: Report,
) -> list[Scalar | Braces]:
    """A plugin's `params`, with one key set or removed."""
    try:
        match old:
            case []:
                params = {}
            case [Scalar("string", written)]:
                params = parse_params(written)
            case _:
                return old
    except ValueError:
        return old  # a mistake, which the checks report where it is written
    if text == "null":
        params.pop(key, None)
    elif leaf:
        params[key] = leaf.value
    else:
        try:
            params[key] = parse_params(f"value={_as_python(text)}")["value"]
        except ValueError:
            message, help = f"{quote(text)} is not a literal", "write it as Python would: `(1, 2)`"
            report.add("bad-params", span, message, help)
    return [Scalar("string", write_params(params), span)]


def _as_python(text: str) -> str:
    """A shell has usually eaten a string's quotes."""
    if text.capitalize() in ("True", "False", "None"):
        return text.capitalize()
    return repr(text) if text.isidentifier() and text not in ("inf", "nan") else text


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
    braces: Braces, descriptor: schema.Descriptor, field: schema.Field, new: TreeEntry
) -> None:
    rivals = list(field.containing_oneof.fields) if field.containing_oneof else [field]
    braces.entries[:] = [
        entry
        for entry in braces.entries
        if schema.field_named(descriptor, entry.name, json=entry.json) not in rivals
    ]
    if new.values:
        braces.entries.append(new)
