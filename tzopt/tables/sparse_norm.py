"""Trainer and Lightning take the norm of every gradient, and torch has none for a sparse one."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def teach_torch_sparse_norms() -> torch.library.Library:
    """This only turns an error into the right answer. The cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("SparseCPU", "SparseCUDA"):
        with suppress(RuntimeError):  # something else has taught it
            library.impl("linalg_vector_norm", _norm, key)
    return library


def _norm(
    sparse: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or keepdim or order < 0:
        raise NotImplementedError("a sparse tensor has only a norm over all its values")
    # Clipping then scales it in place, and its values may be another layer's gradient as well.
    sparse.copy_(sparse.coalesce().clone())
    values = sparse._values().flatten()
    norm: Tensor = torch.linalg.vector_norm(
        values if len(values) else values.new_zeros(1), order, dtype=dtype
    )
    return norm
