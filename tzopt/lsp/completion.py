"""The fields and values that are legal at a place."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lsprotocol.types import CompletionItem, CompletionItemKind, InsertTextFormat, MarkupKind

from tzopt.catalog import registry
from tzopt.diagnostics.codes import WARNINGS
from tzopt.lsp.document import Document
from tzopt.lsp.fields import about_field, about_value, marked_up
from tzopt.lsp.outline import Place
from tzopt.resolve.reference import describe
from tzopt.syntax import schema
from tzopt.syntax.values import words_of

_PLUGIN_KINDS: dict[str, registry.Kind] = {"CustomOptimizer": "optimizer", "CustomLR": "schedule"}

_Offers = Iterator[tuple[CompletionItem, str]]
"""Each item, with the text that it writes."""


def complete(
    document: Document, place: Place, markup: MarkupKind, snippets: bool
) -> Iterator[CompletionItem]:
    replaced = place.span
    quote = replaced.text[0] if replaced.text.startswith(('"', "'")) else ""
    if quote and not replaced.is_quoted:
        # A string that is not closed runs to the end of its line, over braces that must stay.
        typed = re.split(r"[^\w.-]", replaced.text[1:], maxsplit=1)[0]
        replaced = replaced._replace(end=replaced.start + 1 + len(typed))
    offers = _fields(place, markup, snippets) if place.role == "name" else _values(place, markup)
    for index, (item, text) in enumerate(offers):
        item.sort_text = f"{index:03}"  # the schema's order, in which `lr` comes first
        item.filter_text = quote + item.label  # clients match it against the text that it replaces
        item.text_edit = document.edit(replaced, text)
        yield item


def _fields(place: Place, markup: MarkupKind, snippets: bool) -> _Offers:
    block = place.block
    given = {block.field_named(name.unquoted) for name in block.names if name != place.span}
    for field in block.message.fields:
        # The text format lets a list's name come again, and JSON does not.
        may_repeat = schema.is_repeated(field) and not block.is_json
        if given.intersection(schema.rivals(field)) and not may_repeat:
            continue
        text = f'"{field.name}"' if block.is_json else field.name
        if place.span not in block.names:  # else its colon or brace is there already
            text += _after_name(field, block.is_json, snippets)
        item = CompletionItem(
            label=field.name,
            kind=CompletionItemKind.Struct if field.message_type else CompletionItemKind.Field,
            detail=describe(field).takes.replace("`", ""),
            documentation=marked_up(about_field(field), markup),
            insert_text_format=InsertTextFormat.Snippet if snippets else None,
        )
        yield item, text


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


def _values(place: Place, markup: MarkupKind) -> _Offers:
    if (field := place.field) is None:
        return
    values = words_of(field)
    if field.name == "allow":
        values = list(WARNINGS)
    elif field.name == "type" and field.containing_type.name in _PLUGIN_KINDS:
        values = registry.names(_PLUGIN_KINDS[field.containing_type.name])
    is_quoted = field.type == field.TYPE_STRING or (place.block.is_json and field.enum_type)
    for value in values:
        item = CompletionItem(label=value, kind=CompletionItemKind.EnumMember)
        if meaning := about_value(field, value):
            item.documentation = marked_up(meaning, markup)
        yield item, f'"{value}"' if is_quoted else value
