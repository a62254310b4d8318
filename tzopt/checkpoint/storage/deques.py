"""Reading a pickled deque as a list, since `torch.load` with `weights_only` can fill no deque."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

_MARK = "tzopt_deque"


def flat_deque(items: Iterable[Any] = (), maxlen: int | None = None) -> list[Any]:
    """It takes the arguments of `deque`, and so can stand for that in a pickle."""
    return [_MARK, maxlen, *items]


def with_deques(value: Any) -> Any:
    """The reverse, at any depth. Dicts are changed in place."""
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = with_deques(item)
    elif type(value) in (list, tuple):
        items = [with_deques(item) for item in value]
        is_deque = items and isinstance(items[0], str) and items[0] == _MARK
        return deque(items[2:], items[1]) if is_deque else type(value)(items)
    return value
