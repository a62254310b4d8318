"""Several tensors that a formula can treat as one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class TensorList:
    """Each method of a tensor becomes one `torch._foreach_*` call on them all.

    >>> tensors = TensorList([torch.ones(1), torch.ones(2)])
    >>> tensors.add(tensors, alpha=3).sqrt_().members
    [tensor([2.]), tensor([2., 2.])]
    """

    def __init__(self, members: list[Tensor]) -> None:
        self.members = members

    def __getattr__(self, method: str) -> Callable[..., TensorList]:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> TensorList:
        lists = (arg.members if isinstance(arg, TensorList) else arg for arg in args)
        result = getattr(torch, f"_foreach_{method}")(self.members, *lists, **kwargs)
        return self if method.endswith("_") else TensorList(list(result))
