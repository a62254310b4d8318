"""The form of all hooks that we put on a user's model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class Hook:
    """`tzopt.detach` knows it by its class. A copy does nothing, and holds no optimizer."""

    __torch_unserializable__ = True  # or `torch.save` would warn that it leaves the hook out

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def hook_gradient(weight: Tensor, function: Callable[..., Any]) -> list[RemovableHandle]:
    """Of a frozen weight too, since we learn of a thaw only after its first gradient."""
    if not weight.is_floating_point() or weight.is_inference():  # it can never have one
        return []
    required = weight.requires_grad
    handle = weight.requires_grad_().register_hook(Hook(function))
    weight.requires_grad_(required)
    return [handle]


class _Override(Hook):
    """A copy is the module's own method."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._module, self._name, self._around = module, name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = partial(getattr(type(self._module), self._name), self._module)
        return self._around(original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Override, (self._module, self._name, _call)


def _call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def override(module: nn.Module, method: str, function: Callable[..., Any]) -> None:
    """For a method that has no hooks. `function` gets the original, and then its arguments."""
    vars(module)[method] = _Override(module, method, function)
