"""The fields and values that are legal at a place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from lsprotocol import types

from tzopt.catalog import registry
from tzopt.diagnostics import Span
from tzopt.diagnostics.codes import WARNINGS
from tzopt.lsp import fields
from tzopt.lsp.document import Document
from tzopt.lsp.outline import Place
from tzopt.syntax import schema
from tzopt.syntax.values import words_of

_PLUGIN_KINDS: dict[str, registry.Kind] = {"CustomOptimizer": "optimizer", "CustomLR": "schedule"}


class Style(NamedTuple):
    """What the client can show."""

    markup: types.MarkupKind
    snippets: bool


def complete(document: Document, place: Place, style: Style) -> list[types.CompletionItem]:
    if place.role == "name":
        items = [_field_item(document, place, field, style) for field in _legal_fields(place)]
    elif place.role == "value" and place.field:
        items = [_value_item(document, place, value, style) for value in _values(place.field)]
    else:
        items = []
    for index, item in enumerate(items):
        item.sort_text = f"{index:03}"  # the schema's order, in which `lr` comes first
    return items


def _legal_fields(place: Place) -> Iterator[schema.Field]:
    block = place.block
    named = (block.field_named(name.unquoted) for name in block.names if name != place.span)
    given = {field.name: field for field in named if field}
    chosen = {field.containing_oneof.name for field in given.values() if field.containing_oneof}
    for field in block.message.fields:
        if field.containing_oneof and field.containing_oneof.name in chosen:
            continue
        # The text format lets a list's name come again, and JSON does not.
        if field.name not in given or (schema.is_repeated(field) and not block.is_json):
            yield field


def _values(field: schema.Field) -> list[str]:
    if field.name == "allow":
        return list(WARNINGS)
    if field.name == "type" and field.containing_type.name in _PLUGIN_KINDS:
        return registry.names(_PLUGIN_KINDS[field.containing_type.name])
    return words_of(field)


def _field_item(
    document: Document, place: Place, field: schema.Field, style: Style
) -> types.CompletionItem:
    text = f'"{field.name}"' if place.block.is_json else field.name
    if place.span not in place.block.names:  # else its colon or brace is there already
        text += _after_name(field, place.block.is_json, style.snippets)
    return types.CompletionItem(
        label=field.name,
        kind=types.CompletionItemKind.Struct
        if field.message_type
        else types.CompletionItemKind.Field,
        detail=fields.summary(field),
        documentation=fields.field_text(field, style.markup),
        filter_text=_as_typed(field.name, place),
        insert_text_format=types.InsertTextFormat.Snippet if style.snippets else None,
        text_edit=document.edit(_replaced(place), text),
    )


def _after_name(field: schema.Field, is_json: bool, snippets: bool) -> str:
    """What leads to the value. Without snippets the cursor ends up last, so nothing is closed."""
    value = ""
    if field.message_type:
        value = "{\n\t$0\n}"
    elif field.type == field.TYPE_STRING:
        value = '"$0"'
    if is_json and schema.is_repeated(field):
        value = f"[{value or '$0'}]"
    separator = " " if field.message_type and not is_json else ": "
    return separator + value if snippets else separator


def _value_item(document: Document, place: Place, value: str, style: Style) -> types.CompletionItem:
    field: schema.Field = place.field
    is_quoted = field.type == field.TYPE_STRING or (place.block.is_json and field.enum_type)
    return types.CompletionItem(
        label=value,
        kind=types.CompletionItemKind.EnumMember,
        documentation=fields.value_text(field, value, style.markup) if field.enum_type else None,
        filter_text=_as_typed(value, place),
        text_edit=document.edit(_replaced(place), f'"{value}"' if is_quoted else value),
    )


def _as_typed(label: str, place: Place) -> str:
    """Clients match an item against the text that it replaces, which may start with a quote."""
    first = place.span.text[:1]
    return first + label if first in ('"', "'") else label


def _replaced(place: Place) -> Span:
    """A string that is not closed runs to the end of its line, over braces that must stay."""
    span = place.span
    if span.text[:1] in ('"', "'") and not span.is_quoted:
        typed = re.split(r"[^\w.-]", span.text[1:], maxsplit=1)[0]
        return span._replace(end=span.start + 1 + len(typed))
    return span
