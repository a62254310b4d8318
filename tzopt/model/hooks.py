"""The form of all hooks that we put on a user's model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Hook:
    """`tzopt.detach` knows it by its class. A copy does nothing, and holds no optimizer."""

    __torch_unserializable__ = True  # or `torch.save` would warn that it leaves the hook out

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
