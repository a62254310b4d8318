"""Applying a formula to many parameters, in a number of calls that does not follow theirs.

A formula is a function of plain tensor operations. It gets the weights `w`, the gradient `g` and
the state, all in fp32 at least, and its settings `k`. It changes `w` and the state in place, and
must leave `g` alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tzopt.algorithms.compiled import Formula, Scalars, bound
from tzopt.algorithms.stack import Stack
from tzopt.model.batches import batch_size, batches, blocks, copy_all, wide_dtype, widened
from tzopt.model.tensors import as_real, is_dtensor, local

State = dict[str, Tensor]
_Joined = tuple[Any, Iterable[Tensor]]
"""Several tensors as one operand, and where each of them lies in it."""

# Tensors of fewer values together share a compiled call, which costs more than copying them.
_GATHERED = 2**16


class Operands(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    state: State

    def shards(self, keys: Sequence[str]) -> list[Tensor]:
        """The weights, the gradient and that state, each real and with at least one axis."""
        tensors = map(local, (self.parameter, self.gradient, *(self.state[key] for key in keys)))
        return [tensor if tensor.ndim else tensor.view(1) for tensor in map(as_real, tensors)]


def apply_elementwise(
    formula: Formula, members: Sequence[Operands], k: Scalars, is_compiled: bool
) -> None:
    """For a formula in which each weight is on its own. On tensors it may use only methods.

    Large tensors are cut into blocks and small ones gathered, so that what the formula works on
    fits a CPU's cache, or elsewhere a bounded scratch.
    """
    keys, pieces = list(members[0].state), dict[Tensor, Sequence[Tensor]]()
    for tensors in (member.shards(keys) for member in members):
        is_one_pass = is_compiled and all(map(_is_wide_vector, tensors))
        for piece in [tensors] if is_one_pass else blocks(tensors):
            if piece[0].numel():
                pieces[piece[0]] = piece
    if is_compiled:  # the compiler decides on threads by the first size that it sees
        together = batches(sorted(pieces, key=Tensor.numel, reverse=True), _GATHERED)
    else:
        together = batches(pieces)
    with bound(formula, k, is_compiled) as run:
        for batch in together:
            _apply(run, keys, [pieces[w] for w in batch], _as_vector if is_compiled else _as_list)


def apply_to_stacks(
    formula: Formula, members: Sequence[Operands], k: Scalars, is_compiled: bool
) -> None:
    """For one that looks at whole tensors. It gets a `Stack` first, and operands to match."""
    with bound(_with_stack, k, is_compiled) as run:
        for batch in _of_one_shape(members):
            keys = list(batch[0].state)
            # The compiler would make new code for each shape of a parameter.
            like = None if is_compiled else batch[0].parameter
            _apply(partial(run, formula, like), keys, [m.shards(keys) for m in batch], _as_stack)


def _with_stack(
    formula: Formula, like: Tensor | None, w: Tensor, g: Tensor, state: State, k: Scalars
) -> None:
    formula(Stack(w[0] if like is None else like), w, g, state, k)


def _of_one_shape(members: Sequence[Operands]) -> Iterator[list[Operands]]:
    """They go by the whole tensors, so every rank forms the same."""
    alike = defaultdict(list)
    for member in members:
        p = member.parameter
        spread = (p.device_mesh, p.placements) if is_dtensor(p) else None
        alike[p.shape, p.dtype, p.device, spread].append(member)
    for same in alike.values():
        count = max(1, batch_size(same[0].parameter) // same[0].parameter.numel())
        yield from (same[start : start + count] for start in range(0, len(same), count))


def _apply(
    run: Formula,
    keys: list[str],
    batch: Sequence[Sequence[Tensor]],
    join: Callable[[list[Tensor]], _Joined],
) -> None:
    """Join the batch's tensors of each kind, run the formula, and write back what was copied."""
    weights, gradients, *state = map(list, zip(*batch, strict=True))
    changed = [join(tensors) for tensors in (weights, *state)]
    w, *moments = (operand for operand, _ in changed)
    run(w, join(gradients)[0], dict(zip(keys, moments, strict=True)))
    for originals, (_, parts) in zip((weights, *state), changed, strict=True):
        if parts is not originals:
            copy_all(originals, parts)


def _as_list(tensors: list[Tensor]) -> _Joined:
    wide = widened(tensors)
    return wide[0] if len(wide) == 1 else _TensorList(wide), wide


def _as_vector(tensors: list[Tensor]) -> _Joined:
    """With one axis and in fp32, all parameters look alike, and so share one compiled function."""
    if len(tensors) == 1 and _is_wide_vector(tensors[0]):
        # Detached, or the compiler would tell views apart by what they are views of.
        return tensors[0].view(-1).detach(), tensors
    vector = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(wide_dtype(tensors[0]))
    return vector, map(Tensor.view_as, vector.split([t.numel() for t in tensors]), tensors)


def _is_wide_vector(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.dtype == wide_dtype(tensor)


def _as_stack(tensors: list[Tensor]) -> _Joined:
    stacked = tensors[0].unsqueeze(0).detach() if len(tensors) == 1 else torch.stack(tensors)
    wide = stacked.to(wide_dtype(stacked))
    return wide, tensors if len(tensors) == 1 and wide is stacked else wide.unbind()


class _TensorList:
    """Each method of a tensor becomes one `torch._foreach_*` call on all of these."""

    def __init__(self, members: list[Tensor]) -> None:
        self.members = members

    def __getattr__(self, method: str) -> Callable[..., _TensorList]:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> _TensorList:
        lists = (arg.members if isinstance(arg, _TensorList) else arg for arg in args)
        result = getattr(torch, f"_foreach_{method}")(self.members, *lists, **kwargs)
        return self if method.endswith("_") else _TensorList(list(result))
