"""`path.to.field=value`, applied to the tree, so that it is checked like the file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tzopt.diagnostics import Report, Source, Span, quote
from tzopt.literals import parse_params, write_params
from tzopt.syntax import schema
from tzopt.syntax.scan_mapping import entry_of, plain
from tzopt.syntax.scan_text import scan_value
from tzopt.syntax.tree import MAX_DEPTH, Braces, Scalar, TreeEntry

_STEP = r"(\w+)(?:\[(\d{1,9})\])?"
_FORM = "write `path.to.field=value`, such as `dense_optimizer.part_optimizers[0].lr=1e-4`"


def apply_overrides(
    root: Braces, overrides: Iterable[str] | Mapping[str, Any], report: Report
) -> None:
    if isinstance(overrides, Mapping):
        for path, value in _leaves(plain(overrides, report), ""):
            text = f"{path}={'null' if value is None else repr(value)}"
            _apply(root, Source(f"<override {path}>", text, is_override=True), value, report)
    else:
        for number, text in enumerate([overrides] if isinstance(overrides, str) else overrides, 1):
            _apply(root, Source(f"<override {number}>", text, is_override=True), None, report)


def _leaves(mapping: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """A nested mapping changes only what it names."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value and not prefix.endswith("params."):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _apply(root: Braces, source: Source, value: Any, report: Report) -> None:
    """`value` is a mapping's. If it is None, the text after the `=` is read instead."""
    match = re.match(rf"\s*(?:train_config\.)?({_STEP}(?:\.{_STEP})*)\s*=(?=\s*\S)", source.text)
    if not match or match[1].count(".") > MAX_DEPTH:
        span = source.span(0, len(source.text))
        report.add("bad-override", span, f"{quote(source.text)} is not an override", _FORM)
        return
    steps = list(re.compile(_STEP).finditer(source.text, *match.span(1)))
    text = source.text[match.end() :].strip()
    braces, descriptor = root, schema.ROOT
    for step in steps:
        name, span, is_last = step[1], source.span(*step.span(1)), step is steps[-1]
        field = schema.field_named(descriptor, name)
        if field is None:  # binding reports it, with advice
            braces.entries.append(TreeEntry(name, span, []))
            return
        values = [v for e in braces.entries if e.field_in(descriptor) is field for v in e.values]
        if name == "params" and steps[-2:-1] == [step] and not (step[2] or steps[-1][2]):
            whole = source.span(step.start(), len(source.text))
            params = _with_param(values, steps[-1][1], text, value, whole, report)
            _replace(braces, field, TreeEntry(name, span, params))
            return
        if problem := _problem(field, step[2], len(values), is_last):
            report.add("bad-override", source.span(*step.span()), *problem)
            return
        index = int(step[2] or 0)
        is_new = index == len(values)
        selected = slice(index, index + 1) if step[2] else slice(None)
        if text == "null" and is_new:
            return  # it is not there, and the blocks on its way are not to be made
        if not is_last:
            if is_new or not isinstance(inner := values[index], Braces):
                inner = Braces([], span)
            elif len(values) > 1 and not schema.is_repeated(field):
                return  # the file gives it twice, which binding reports
            values[index : index + 1] = [inner]
            _replace(braces, field, TreeEntry(name, span, values))
            braces, descriptor = inner, field.message_type
        elif text == "null":
            del values[selected]
            _replace(braces, field, TreeEntry(name, span, values))
        elif value == {} and not is_new and (field.message_type or name == "params"):
            return  # an empty mapping asks for the block, and changes nothing in it
        else:
            given = _given(field, source, match.end(), value, report)
            values[selected] = given.values
            _replace(braces, field, TreeEntry(name, span, values, given.listed))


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


def _given(
    field: schema.Field, source: Source, start: int, value: Any, report: Report
) -> TreeEntry:
    if value is not None:
        return entry_of(field.name, value, source.path.strip("<>"), is_override=True)
    text = source.text[start:].strip()
    quoted = ('"', "'", "[") if schema.is_repeated(field) else ('"', "'")
    if field.type == field.TYPE_STRING and not text.startswith(quoted):
        # A shell has usually eaten the quotes.
        span = source.span(start, len(source.text))
        return TreeEntry(field.name, span, [Scalar("string", text, span)])
    return scan_value(source, start, field.name, report)


def _with_param(
    old: list[Scalar | Braces], key: str, text: str, value: Any, span: Span, report: Report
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
    elif value is not None:
        params[key] = value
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


def _replace(braces: Braces, field: schema.Field, new: TreeEntry) -> None:
    rivals, descriptor = schema.rivals(field), field.containing_type
    braces.entries[:] = [e for e in braces.entries if e.field_in(descriptor) not in rivals]
    if new.values or new.listed:
        braces.entries.append(new)
