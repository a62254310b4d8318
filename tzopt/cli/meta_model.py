"""The user's model on the meta device: names and shapes, and no memory."""

from __future__ import annotations

import inspect
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tzopt.cli.options import import_user_module, users_code
from tzopt.diagnostics import ConfigError, listing, nearest, quote

_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu)
_FEW_VALUES = 4096
_REMEDY = (
    "It is called with no arguments and on the meta device, so it can neither load weights nor "
    "read a tensor's values"
)


def build_on_meta(target: str) -> nn.Module:
    """Call the factory that `package.module:factory` names."""
    module_name, _, name = target.partition(":")
    module = import_user_module(module_name)
    try:
        factory: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        near = nearest(name, [known for known in dir(module) if known[0] != "_"], 3, cutoff=0.4)
        advice = f"the nearest are {listing(near)}" if near else "name a function or class in it"
        raise ConfigError(f"{quote(module_name)} has no {quote(name)}: {advice}") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ConfigError(
            f"{quote(target)} is a {type(factory).__name__}: name a function or class that builds "
            "the model"
        )
    with users_code(f"{quote(target)} fails", _REMEDY), _OnMeta():
        model = factory()
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"{quote(target)} returned a {type(model).__name__}: it must return a torch.nn.Module"
        )
    return model


class _OnMeta(TorchFunctionMode):
    """As `torch.device("meta")`, but it overrules a device that the model names itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _factory_is_importing():  # TorchRec, for one, reads a tensor as it is imported
            return func(*args, **kwargs)
        if func in _MOVES:
            tensor, wishes = args[0], [*args[1:], *kwargs.values()]
            dtypes = (getattr(wish, "dtype", wish) for wish in wishes)
            return tensor.to(next((d for d in dtypes if isinstance(d, torch.dtype)), tensor.dtype))
        if func in _ALLOCATORS:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            # A few values on the CPU are there to be read.
            if on_meta.numel() > _FEW_VALUES or str(kwargs.get("device")) != "cpu":
                return on_meta
        with torch.device("meta"):
            return func(*args, **kwargs)


def _factory_is_importing() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code is not build_on_meta.__code__:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
