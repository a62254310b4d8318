"""A dict or an OmegaConf node to a tree. It has no lines, so a key's path is its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import count
from numbers import Integral, Real
from typing import Any

from tzopt.diagnostics import Report, Source, Span
from tzopt.literals import write_params
from tzopt.syntax.tree import MAX_DEPTH, MAX_VALUES, TOO_MANY_VALUES, Braces, Scalar, TreeEntry


def scan_mapping(mapping: Mapping[Any, Any], report: Report) -> Braces:
    return _braces(plain(mapping, report), "", Source("<mapping>").span())


def plain(mapping: Mapping[Any, Any], report: Report) -> dict[str, Any]:
    """A copy made of Python's own containers and numbers, within the limits of a file."""
    counter = count(1)

    def copy(container: Any, key: Any, path: str, depth: int) -> Any:
        try:
            value = container[key]
        except Exception as error:  # OmegaConf's, for `???` or a broken interpolation
            cause = str(error).partition("\n")[0]
            report.abandon("bad-value", _place(path, ""), cause, "give it a value")
        if next(counter) >= MAX_VALUES:
            report.abandon("too-large", _place(path, ""), *TOO_MANY_VALUES)
        if depth > MAX_DEPTH:
            message, help = f"nested more than {MAX_DEPTH} deep", "look for a dict inside itself"
            report.abandon("too-large", _place(path[:100], ""), message, help)
        if isinstance(value, Mapping):
            return {str(name): copy(value, name, f"{path}.{name}", depth + 1) for name in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = [copy(value, i, f"{path}[{i}]", depth + 1) for i in range(len(value))]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, Real) and not isinstance(value, bool):  # numpy's, too
            return int(value) if isinstance(value, Integral) else float(value)
        return value

    return {str(name): copy(mapping, name, str(name), depth=1) for name in mapping}


def entry_of(name: str, value: Any, path: str, is_override: bool) -> TreeEntry:
    """`value` is `plain`."""
    if name == "params" and isinstance(value, dict):
        value = write_params(value)
    span = _place(path, name, is_override)
    if isinstance(value, list | tuple):
        items = [_value(item, f"{path}[{index}]", span) for index, item in enumerate(value)]
        return TreeEntry(name, span, items, listed=True, json=True)
    return TreeEntry(name, span, [_value(value, path, span)], json=True)


def _braces(mapping: dict[str, Any], path: str, span: Span) -> Braces:
    entries = [
        entry_of(key, value, f"{path}.{key}".lstrip("."), span.source.is_override)
        for key, value in mapping.items()
        if value is not None  # as in JSON, it leaves a field out
    ]
    return Braces(entries, span)


def _value(value: Any, path: str, key: Span) -> Scalar | Braces:
    is_override = key.source.is_override
    if isinstance(value, dict):
        return _braces(value, path, _place(path, key.text, is_override))
    # As in JSON, a number may be a string, which is what YAML makes of `1e-4`.
    if isinstance(value, str):
        return Scalar("string", value, _place(path, value, is_override), json=True)
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return Scalar("word", text, _place(path, text, is_override), json=True)


def _place(path: str, text: str, is_override: bool = False) -> Span:
    source = Source(f"<{path}>", text, is_override=is_override)
    return source.span(0, len(source.text))
