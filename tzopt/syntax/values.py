"""One written value to one field value, within the field's limits."""

from __future__ import annotations

import math
import re
from operator import ge, gt, le, lt
from typing import Any

from google.protobuf import text_format

from tzopt.diagnostics import Report, listing, nearest, quote
from tzopt.syntax.schema import Field, limits_of
from tzopt.syntax.tree import Scalar

_MAX_COUNT = 2**32 - 1
_BOUNDS = {
    "gte": (ge, "at least"),
    "gt": (gt, "above"),
    "lte": (le, "at most"),
    "lt": (lt, "below"),
}


class BadValue(Exception):
    """Carries the code, the message and the help."""


def convert(field: Field, scalar: Scalar, report: Report) -> Any:
    """The value for `field`, or `BadValue`. What is only unlikely goes to `report`."""
    if field.type == field.TYPE_STRING:
        return _string(field, scalar, report)
    try:
        value = _parse(field, scalar)
    except ValueError:
        message = f"`{field.name}` takes {kind_of(field)}, not {quote(scalar.span.text)}"
        raise BadValue("bad-value", message, _remedy(field, scalar)) from None
    if field.type in (field.TYPE_DOUBLE, field.TYPE_UINT32):
        _hold_to_limits(field, value, scalar, report)
    if field.type == field.TYPE_UINT32 and re.fullmatch(r"0\d+", scalar.text):
        message = f"`{field.name}` is {value}: a leading zero makes {quote(scalar.text)} octal"
        report.add("octal", scalar.span, message, f"write {quote(scalar.text.lstrip('0') or 0)}")
    return value


def kind_of(field: Field) -> str:
    if field.message_type:
        return "a block"
    if field.enum_type:
        return "one of " + listing(value.name for value in field.enum_type.values)
    return {
        field.TYPE_DOUBLE: "a number",
        field.TYPE_UINT32: "a whole number",
        field.TYPE_BOOL: "`true` or `false`",
        field.TYPE_STRING: "a quoted string",
    }[field.type]


def range_of(field: Field) -> str:
    """A field's legal values in words, such as "at least 0 and below 1"; empty if any is."""
    limits = limits_of(field)
    if limits.choices:
        return "one of " + ", ".join(f'"{choice}"' for choice in limits.choices)
    bounds = [
        f"{_BOUNDS[bound.name][1]} {value:g}"
        for bound, value in limits.ListFields()
        if bound.name in _BOUNDS
    ]
    return " and ".join(bounds) or ("at least 0" if field.type == field.TYPE_UINT32 else "")


def is_in_range(field: Field, value: float) -> bool:
    bounds = ((bound.name, limit) for bound, limit in limits_of(field).ListFields())
    return all(_BOUNDS[name][0](value, limit) for name, limit in bounds if name in _BOUNDS)


def _parse(field: Field, scalar: Scalar) -> Any:
    text = scalar.text
    # JSON may quote its numbers and must quote its enums.
    if not text.isascii() or not (scalar.kind == "word" or (scalar.json and text)):
        raise ValueError(text)
    if field.enum_type:
        return text_format.ParseEnum(field, text[:100])
    if field.type == field.TYPE_BOOL:
        return text_format.ParseBool(text)
    if field.type == field.TYPE_DOUBLE:
        return text_format.ParseFloat(text)
    if scalar.json and float(text).is_integer():
        return int(float(text))
    return text_format.ParseInteger(text, is_signed=True, is_long=True)


def _remedy(field: Field, scalar: Scalar) -> str:
    text = scalar.text
    if text.lower() in ("none", "null", "nil") and not field.enum_type:
        return f"there is no {quote(text)}: leave `{field.name}` out to get its default"
    if scalar.kind == "string" and not scalar.json:
        return "remove the quotes"
    if field.enum_type or field.type == field.TYPE_BOOL:
        names = [v.name for v in field.enum_type.values] if field.enum_type else ["true", "false"]
        near = nearest(text, names)
        if near and near[0].lower() == text.lower():
            return f"letter case matters: write `{near[0]}`"
        return f"did you mean `{near[0]}`?" if near else f"write {kind_of(field)}"
    if re.fullmatch(r"[\d.]+,[\d,.]+", text):
        return "use a decimal point (`0.001`) and no thousands separator (`1000`)"
    try:
        number = float(text)
    except ValueError:
        return "write a plain number, such as `100` or `3e-4`; nothing in a config is evaluated"
    if field.type == field.TYPE_DOUBLE:
        return f"write `{number}`"
    if field.name == "warmup_size" and 0 < number < 1:
        return f"for a share of the run, write `warmup_ratio: {number}`"
    if number.is_integer() and 0 <= number <= _MAX_COUNT:
        return f"a count is written in plain digits: `{int(number)}`"
    return f"write a whole number from 0 to {_MAX_COUNT}"


def _hold_to_limits(field: Field, value: float, scalar: Scalar, report: Report) -> None:
    limits, subject = limits_of(field), f"`{field.name}` is {quote(scalar.text)}"
    is_count = field.type == field.TYPE_UINT32
    if is_count and value > _MAX_COUNT:
        raise BadValue("out-of-range", subject, f"it must be at most {_MAX_COUNT}")
    if not (math.isfinite(value) or (limits.infinite and value == math.inf)):
        raise BadValue("out-of-range", subject, f"it must be a finite number, {range_of(field)}")
    if (is_count and value < 0) or not is_in_range(field, value):
        raise BadValue("out-of-range", subject, f"it must be {range_of(field)}")
    if limits.HasField("usual_max") and value > limits.usual_max:
        help = f"it is rarely above {limits.usual_max:g}"
        if exponent := re.fullmatch(r"([\d.]+)[eE]\+?(\d+)f?", scalar.text):
            help = f"did you mean {quote(f'{exponent[1]}e-{exponent[2]}')}?"
        message = f"`{field.name}` is {value:g}, which is unusually large"
        report.add("unlikely-value", scalar.span, message, help)


def _string(field: Field, scalar: Scalar, report: Report) -> str:
    if scalar.kind == "word":
        message = f"`{field.name}` takes a quoted string, not {quote(scalar.text)}"
        raise BadValue("bad-value", message, f'write `{field.name}: "..."`')
    if scalar.kind == "undecodable" or re.search("[\ud800-\udfff]", scalar.text):
        message = f"`{field.name}` has a broken escape or is not UTF-8"
        raise BadValue("bad-value", message, "double each backslash, and save the file as UTF-8")
    choices = limits_of(field).choices
    if choices and scalar.text.lower() not in choices:
        message = f"`{field.name}` is {quote(scalar.text)}"
        raise BadValue("out-of-range", message, f"it must be {range_of(field)}")
    if field.name in ("regex_pattern", "also") and (control := re.search("[\0-\x08]", scalar.text)):
        written = "b" if control[0] == "\b" else ord(control[0])
        message = f"in `{field.name}`, `\\{written}` is read as a control character"
        report.add("backspace", scalar.span, message, f"double the backslash: `\\\\{written}`")
    return scalar.text
