"""The `params` of a custom optimizer or schedule: keyword arguments that are only ever parsed."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from tzopt.diagnostics import quote

_MAX_LENGTH = 10_000


def parse_params(text: str) -> dict[str, Any]:
    """The arguments in `text`, or a ValueError that says what is wrong with them.

    >>> parse_params("betas=(0.8, 0.95), eps=1e-6")
    {'betas': (0.8, 0.95), 'eps': 1e-06}
    """
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"is longer than {_MAX_LENGTH} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call = ast.parse(f"f({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError("is not a list of `name=value`") from None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError("has a value with no `name=` before it")
    params = {}
    for keyword in call.keywords:
        if keyword.arg is None:
            raise ValueError("has a value with no `name=` before it")
        if keyword.arg in params:
            raise ValueError(f"gives {quote(keyword.arg)} twice")
        try:
            params[keyword.arg] = ast.literal_eval(keyword.value)
        except (ValueError, TypeError, RecursionError, OverflowError):
            raise ValueError(f"gives {quote(keyword.arg)} something that is no literal") from None
    return params


def write_params(params: dict[str, Any]) -> str:
    """The reverse of `parse_params`.

    >>> write_params({"betas": (0.8, 0.95), "mode": "fast", "limit": float("inf")})
    "betas=(0.8, 0.95), mode='fast', limit=1e309"
    """
    return ", ".join(f"{key}={ast.unparse(ast.Constant(value))}" for key, value in params.items())
