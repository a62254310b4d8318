"""The schema's words on a field or a value. A config's own text is never among them."""

from __future__ import annotations

import re

from lsprotocol import types

from tzopt.resolve.reference import comment, describe
from tzopt.syntax import schema

# Code spans are matched so as to be kept whole.
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`)|([\\*_<>\[\]&~|$])")


def about_field(field: schema.Field) -> str:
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
    return "\n\n".join(dict.fromkeys(paragraphs))


def about_value(field: schema.Field, value: str) -> str | None:
    """Only an enum's values have comments."""
    if field.enum_type and value.isascii() and value in field.enum_type.values_by_name:
        return comment(f"{field.enum_type.full_name}.{value}")
    return None


def marked_up(text: str, kind: types.MarkupKind) -> types.MarkupContent:
    if kind == types.MarkupKind.Markdown:
        text = _CODE_OR_MARKUP.sub(lambda match: match[1] or f"\\{match[2]}", text)
    return types.MarkupContent(kind, text)
