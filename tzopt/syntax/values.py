"""One written value to one field value, within the field's limits."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache, partial
from operator import ge, gt, le, lt
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from tzopt.diagnostics import Fix, Report, listing, nearest, quote, respell
from tzopt.syntax import fixes
from tzopt.syntax.schema import Field, limits_of
from tzopt.syntax.tree import NO_COMMAS, Scalar

_LARGEST_COUNTS = {FieldDescriptor.TYPE_UINT32: 2**32 - 1, FieldDescriptor.TYPE_UINT64: 2**64 - 1}
_BOUNDS = {
    "gte": (ge, "at least"),
    "gt": (gt, "above"),
    "lte": (le, "at most"),
    "lt": (lt, "below"),
}


class BadValue(Exception):
    """`meant` is the field that such a value belongs in, if it is another."""

    def __init__(
        self, code: str, message: str, help: str, fixes: Sequence[Fix] = (), meant: str = ""
    ) -> None:
        self.code, self.message, self.help = code, message, help
        self.fixes, self.meant_field = fixes, meant


def convert(field: Field, scalar: Scalar, report: Report) -> Any:
    """The value for `field`, or `BadValue`. What is only unlikely goes to `report`."""
    if field.type == field.TYPE_STRING:
        return _string(field, scalar, report)
    try:
        value = _parse(field, scalar)
    except ValueError:
        raise _wrong_kind(field, scalar) from None
    if field.type in (field.TYPE_DOUBLE, *_LARGEST_COUNTS):
        _hold_to_limits(field, value, scalar, report)
    if field.type in _LARGEST_COUNTS and re.fullmatch(r"0\d+", scalar.text):
        message = f"`{field.name}` is {value}: a leading zero makes {quote(scalar.text)} octal"
        decimal = scalar.text.lstrip("0") or "0"
        help = f"write {quote(decimal)}"
        report.add("octal", scalar.span, message, help, respell(scalar.span, [decimal]))
    return value


def kind_of(field: Field) -> str:
    if field.message_type:
        return "a block"
    if field.enum_type:
        return "one of " + listing(words_of(field))
    return {
        field.TYPE_DOUBLE: "a number",
        **dict.fromkeys(_LARGEST_COUNTS, "a whole number"),
        field.TYPE_BOOL: "`true` or `false`",
        field.TYPE_STRING: "a quoted string",
    }[field.type]


def words_of(field: Field) -> list[str]:
    """All its legal values, if it has only a few."""
    if field.enum_type:
        return [value.name for value in field.enum_type.values]
    return ["true", "false"] if field.type == field.TYPE_BOOL else list(limits_of(field).choices)


def range_of(field: Field) -> str:
    """A field's legal values in words, such as "at least 0 and below 1"; empty if any is."""
    limits = limits_of(field)
    if limits.choices:
        return "one of " + ", ".join(f'"{choice}"' for choice in limits.choices)
    bounds = [f"{_BOUNDS[name][1]} {limit:g}" for name, limit in _bounds(field)]
    return " and ".join(bounds) or ("at least 0" if field.type in _LARGEST_COUNTS else "")


def is_in_range(field: Field, value: float) -> bool:
    return all(_BOUNDS[name][0](value, limit) for name, limit in _bounds(field))


@cache
def _bounds(field: Field) -> list[tuple[str, float]]:
    given = limits_of(field).ListFields()
    return [(bound.name, limit) for bound, limit in given if bound.name in _BOUNDS]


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
        return int(text if text.isdigit() else float(text))  # a float has only 53 bits
    return text_format.ParseInteger(text, is_signed=text.startswith("-"), is_long=True)


def _wrong_kind(field: Field, scalar: Scalar) -> BadValue:
    text, span = scalar.text, scalar.span
    message = f"`{field.name}` takes {kind_of(field)}, not {quote(span.text)}"
    bad = partial(BadValue, "bad-value", message)
    if text.lower() in ("none", "null", "nil") and not field.enum_type:
        return bad(f"there is no {quote(text)}: leave `{field.name}` out to get its default")
    if scalar.kind == "string" and not scalar.json:
        return bad("remove the quotes", [Fix.of(span, span.unquoted, "Remove the quotes")])
    if field.enum_type or field.type == field.TYPE_BOOL:
        near = nearest(text, words_of(field))
        help = f"did you mean `{near[0]}`?" if near else f"write {kind_of(field)}"
        if near and near[0].lower() == text.lower():
            help = f"letter case matters: write `{near[0]}`"
        return bad(help, respell(span, near))
    if re.fullmatch(r"[\d.]+,[\d,.]+", text):
        return bad(NO_COMMAS, fixes.replace_commas(span))
    try:
        number = float(text)
    except ValueError:
        help = "write a plain number, such as `100` or `3e-4`; nothing in a config is evaluated"
        return bad(help)
    if field.type == field.TYPE_DOUBLE:
        return bad(f"write `{number}`", respell(span, [str(number)]))
    if field.name == "warmup_size" and 0 < number < 1:
        help = f"for a share of the run, write `warmup_ratio: {number}`"
        return bad(help, meant="warmup_ratio")
    if number.is_integer() and 0 <= number <= _LARGEST_COUNTS[field.type]:
        digits = str(int(number))
        return bad(f"a count is written in plain digits: `{digits}`", respell(span, [digits]))
    return bad(f"write a whole number from 0 to {_LARGEST_COUNTS[field.type]}")


def _hold_to_limits(field: Field, value: float, scalar: Scalar, report: Report) -> None:
    limits, subject = limits_of(field), f"`{field.name}` is {quote(scalar.text)}"
    is_count = field.type in _LARGEST_COUNTS
    if is_count and value > _LARGEST_COUNTS[field.type]:
        raise BadValue("out-of-range", subject, f"it must be at most {_LARGEST_COUNTS[field.type]}")
    if not (math.isfinite(value) or (limits.infinite and value == math.inf)):
        raise BadValue("out-of-range", subject, f"it must be a finite number, {range_of(field)}")
    if (is_count and value < 0) or not is_in_range(field, value):
        raise BadValue("out-of-range", subject, f"it must be {range_of(field)}")
    if limits.HasField("usual_max") and value > limits.usual_max:
        help, meant = f"it is rarely above {limits.usual_max:g}", []
        if exponent := re.fullmatch(r"([\d.]+)[eE]\+?(\d+)f?", scalar.text):
            meant = [f"{exponent[1]}e-{exponent[2]}"]
            help = f"did you mean {quote(meant[0])}?"
        message = f"`{field.name}` is {value:g}, which is unusually large"
        report.add("unlikely-value", scalar.span, message, help, respell(scalar.span, meant))


def _string(field: Field, scalar: Scalar, report: Report) -> str:
    if scalar.kind == "word":
        message = f"`{field.name}` takes a quoted string, not {quote(scalar.text)}"
        help = f'write `{field.name}: "..."`'
        raise BadValue("bad-value", message, help, fixes.add_quotes(scalar.span))
    if scalar.kind == "undecodable" or re.search("[\ud800-\udfff]", scalar.text):
        message = f"`{field.name}` has a broken escape or is not UTF-8"
        raise BadValue("bad-value", message, "double each backslash, and save the file as UTF-8")
    choices = limits_of(field).choices
    if choices and scalar.text.lower() not in choices:
        message = f"`{field.name}` is {quote(scalar.text)}"
        near = respell(scalar.span, nearest(scalar.text, choices, most=3, cutoff=0.6))
        raise BadValue("out-of-range", message, f"it must be {range_of(field)}", near)
    if field.name in ("regex_pattern", "also") and (control := re.search("[\0-\x08]", scalar.text)):
        written = "b" if control[0] == "\b" else ord(control[0])
        message = f"in `{field.name}`, `\\{written}` is read as a control character"
        help = f"double the backslash: `\\\\{written}`"
        report.add("backspace", scalar.span, message, help, fixes.double_backslashes(scalar.span))
    return scalar.text
