"""Applying a formula to many parameters, in a number of calls that does not follow theirs.

A formula is a function of plain tensor operations. It gets the weights `w`, the gradient `g` and
the state, all in fp32 at least, and changes `w` and the state in place. It must leave `g` alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tzopt.algorithms.compiled import compiling
from tzopt.algorithms.stack import Stack, UncutStack
from tzopt.algorithms.tensor_list import TensorList
from tzopt.model.batches import batch_size, batches, blocks, copy_all, wide_dtype, widened
from tzopt.model.tensors import as_real, is_dtensor, local

State = dict[str, Tensor]
Scalars = TypeVar("Scalars")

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
    formula: Callable[[Tensor, Tensor, State, Scalars], None],
    members: Sequence[Operands],
    scalars: Scalars,
    is_compiled: bool = False,
) -> None:
    """For a formula in which each weight is on its own. It may use only methods, no operators.

    Large tensors are cut into blocks and small ones gathered into lists, so that what the formula
    works on fits a CPU's cache, or elsewhere a bounded scratch.
    """
    if is_compiled:
        with compiling(formula, scalars) as run:
            _apply_to_vectors(run, members)
        return
    keys = list(members[0].state)
    pieces = {piece[0]: piece for member in members for piece in blocks(member.shards(keys))}
    for batch in batches(pieces):
        weights, gradients, *state = map(list, zip(*(pieces[w] for w in batch), strict=True))
        wide = widened(weights)
        w, g, *moments = map(_as_one, (wide, widened(gradients), *state))
        formula(w, g, dict(zip(keys, moments, strict=True)), scalars)
        if wide is not weights:
            copy_all(weights, wide)


def _apply_to_vectors(run: Callable[..., None], members: Sequence[Operands]) -> None:
    """With one axis and in fp32, all parameters look alike, and so share one compiled function."""
    keys, pieces = list(members[0].state), dict[Tensor, Sequence[Tensor]]()
    in_place = []
    for tensors in (member.shards(keys) for member in members):
        if tensors[0].numel() >= _GATHERED and all(map(_needs_no_copy, tensors)):
            in_place.append([tensor.view(-1).detach() for tensor in tensors])
        else:
            pieces |= {piece[0]: piece for piece in blocks(tensors) if piece[0].numel()}
    # The compiler decides on threads by the first size that it sees.
    for w, g, *moments in sorted(in_place, key=lambda own: own[0].numel(), reverse=True):
        run(w, g, dict(zip(keys, moments, strict=True)))
    for batch in batches(sorted(pieces, key=Tensor.numel, reverse=True), _GATHERED):
        weights, gradients, *state = zip(*(pieces[w] for w in batch), strict=True)
        w, g, *moments = map(_as_vector, (weights, gradients, *state))
        run(w, g, dict(zip(keys, moments, strict=True)))
        for originals, vector in zip((weights, *state), (w, *moments), strict=True):
            if len(batch) > 1 or not _needs_no_copy(originals[0]):
                parts = vector.split([tensor.numel() for tensor in originals])
                copy_all(originals, map(Tensor.view_as, parts, originals))


def _needs_no_copy(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.dtype == wide_dtype(tensor)


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    vector = flat[0] if len(flat) == 1 else torch.cat(flat)
    # Detached, or the compiler would tell views apart by what they are views of.
    return vector.to(wide_dtype(vector)).detach()


def _as_one(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else TensorList(tensors)


def apply_to_stacks(
    formula: Callable[[Stack, Tensor, Tensor, State, Scalars], None],
    members: Sequence[Operands],
    scalars: Scalars,
    is_compiled: bool = False,
) -> None:
    """For a formula that looks at whole tensors. Its operands have a first axis of parameters."""
    if not is_compiled:
        _each_stack(members, lambda like, w, g, state: formula(Stack(like), w, g, state, scalars))
        return
    with compiling(_uncut, scalars) as run:
        _each_stack(members, partial(_run_detached, partial(run, formula)))


def _uncut(formula: Callable[..., None], w: Tensor, *others: Any) -> None:
    formula(UncutStack(w), w, *others)


def _run_detached(run: Callable[..., None], _: Tensor, w: Tensor, g: Tensor, state: State) -> None:
    run(w.detach(), g.detach(), {key: moment.detach() for key, moment in state.items()})


def _each_stack(members: Sequence[Operands], run: Callable[..., None]) -> None:
    """`run` gets one of the parameters, and then `w`, `g` and the state."""
    for batch in _of_one_shape(members):
        keys = list(batch[0].state)
        weights, gradients, *state = zip(*(member.shards(keys) for member in batch), strict=True)
        w, g, *moments = map(_stacked, (weights, gradients, *state))
        run(batch[0].parameter, w, g, dict(zip(keys, moments, strict=True)))
        for originals, stacked in zip((weights, *state), (w, *moments), strict=True):
            if len(batch) > 1 or originals[0].dtype != stacked.dtype:
                copy_all(originals, stacked.unbind())


def _of_one_shape(members: Sequence[Operands]) -> Iterator[list[Operands]]:
    """They go by the whole tensors, so every rank forms the same."""
    alike = defaultdict(list)
    for member in members:
        p = member.parameter
        spread = (p.device_mesh, p.placements) if is_dtensor(p) else None
        alike[p.shape, p.dtype, p.device, spread].append(member)
    for own in alike.values():
        count = max(1, batch_size(own[0].parameter) // own[0].parameter.numel())
        yield from (own[start : start + count] for start in range(0, len(own), count))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    stacked = tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))
    return stacked.to(wide_dtype(stacked))
