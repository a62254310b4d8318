"""The schema's words on a field or a value, as Markdown or as plain text."""

from __future__ import annotations

import re

from lsprotocol import types

from tzopt.lsp.outline import Place
from tzopt.resolve.reference import comment, describe
from tzopt.syntax import schema

# Code spans are matched so as to be kept whole.
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`)|([\\*_<>\[\]&~|$])")


def hover_text(place: Place, kind: types.MarkupKind) -> types.MarkupContent | None:
    """Only the schema's own words are shown, so a config's text cannot become markup."""
    if place.field is None or not place.span.text:
        return None
    paragraphs = _about_field(place.field)
    enum, value = place.field.enum_type, place.span.text.strip('"')
    if place.role == "value" and enum and value.isascii() and value in enum.values_by_name:
        paragraphs.insert(0, f"`{value}`: {_value_comment(place.field, value)}")
    return _markup(paragraphs, kind)


def field_text(field: schema.Field, kind: types.MarkupKind) -> types.MarkupContent:
    return _markup(_about_field(field), kind)


def value_text(field: schema.Field, value: str, kind: types.MarkupKind) -> types.MarkupContent:
    return _markup([_value_comment(field, value)], kind)


def _value_comment(field: schema.Field, value: str) -> str:
    return comment(f"{field.enum_type.full_name}.{value}")


def summary(field: schema.Field) -> str:
    """Its type and range, in one line of plain text."""
    return describe(field).takes.replace("`", "")


def _about_field(field: schema.Field) -> list[str]:
    facts = describe(field)
    paragraphs = [f"`{facts.name}`: {facts.takes}", facts.meaning]
    if schema.limits_of(field).needed:
        paragraphs.append("Required.")
    elif field.has_default_value:
        paragraphs.append(f"Default: `{facts.default}`")
    elif not field.message_type:
        paragraphs.append("Default: unset")
    if field.containing_oneof:  # the comment on an optimizer's or schedule's message says more
        paragraphs.append(comment(field.message_type.full_name))
    return list(dict.fromkeys(paragraphs))


def _markup(paragraphs: list[str], kind: types.MarkupKind) -> types.MarkupContent:
    text = "\n\n".join(paragraphs)
    if kind == types.MarkupKind.Markdown:
        text = _CODE_OR_MARKUP.sub(lambda match: match[1] or f"\\{match[2]}", text)
    return types.MarkupContent(kind, text)
