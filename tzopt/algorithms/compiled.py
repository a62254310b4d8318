"""`compile: true`: a formula through `torch.compile`, once for all values of its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Formula = Callable[..., None]
Scalars = SimpleNamespace
"""A formula's settings. In compiled code its floats are tensors, which cannot choose a branch."""

# A formula that takes norms is compiled for each pattern of axes, and torch's own limit is 8.
_MOST_GRAPHS = 256


class CompileError(RuntimeError):
    """`torch.compile` cannot work here."""


def is_on(scalar: float | Tensor) -> bool:
    """Whether a formula needs a term. Compiled code serves every value, so it keeps them all."""
    return isinstance(scalar, Tensor) or scalar != 0


@contextmanager
def bound(formula: Formula, k: Scalars, is_compiled: bool) -> Iterator[Formula]:
    """Yields `formula`, compiled or not, with `k` as its last argument."""
    if not is_compiled:
        yield partial(formula, k=k)
        return
    # Each new float would compile it anew. Other values do too, and so must not follow a curve.
    as_tensor = partial(torch.scalar_tensor, dtype=torch.float64, device="cpu")
    floats = {name: as_tensor(value) for name, value in vars(k).items() if isinstance(value, float)}
    with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS):  # type: ignore[attr-defined]
        yield partial(_call, formula, Scalars(**vars(k) | floats))


@cache
def try_compiler(device: torch.device) -> None:
    """Raises `CompileError` if it could not compile a formula for this device."""
    with torch.no_grad():
        _call(_scale, Scalars(factor=torch.ones(())), torch.ones(2, device=device))


def _scale(w: Tensor, k: Scalars) -> None:
    w.mul_(k.factor)


def _call(formula: Formula, k: Scalars, *operands: Any) -> None:
    try:
        was_compiled = _compiled()(formula, *operands, k)
    except torch.OutOfMemoryError:  # hosts catch it by its class
        raise
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(f"`compile` is set, but `torch.compile` fails: {reason}") from error
    if not was_compiled:
        raise CompileError(
            "`compile` is set, but `torch.compile` is turned off, as by TORCHDYNAMO_DISABLE or "
            "`torch.compiler.set_stance`"
        )


@cache
def _compiled() -> Callable[..., bool]:
    return torch.compile(_run, fullgraph=True, dynamic=True)


def _run(formula: Formula, *arguments: Any) -> bool:
    if not torch.compiler.is_compiling():
        return False
    formula(*arguments)
    return True
