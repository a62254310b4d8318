"""Muon: momentum, made nearly orthogonal for each matrix."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup, zeros_like
from tzopt.algorithms.orthogonal import matrix_norms, orthogonalized, with_equal_rows
from tzopt.algorithms.stack import Stack, zeros_along
from tzopt.catalog.dense import MUON_EXTRAS
from tzopt.catalog.matrices import KINDS, TensorKind, block_rows, neurons_shape
from tzopt.model.batches import wide_dtype

_NEEDED = ("lr", "momentum", "nesterov", "ns_steps", "adjust_lr", "weight_decay")
_OPTIONAL = dict.fromkeys((*MUON_EXTRAS, *TensorKind._fields))


class Muon(FormulaOptimizer):
    """`torch.optim.Muon`, also for stacks, convolutions and shards, and with nanochat's additions.

    An update moves a matrix w with gradient g by::

        m = momentum * m + (1 - momentum) * g
        u = orthogonalized(momentum * m + (1 - momentum) * g if nesterov else m)
        w = (1 - lr * weight_decay) * w - lr * adjustment * u

    `adjust_lr` is "ORIGINAL", for `sqrt(max(1, rows / columns))`, or "MATCH_RMS_ADAMW", for
    `0.2 * sqrt(max(rows, columns))`. The schema describes the options that may be left out.

    A tensor's shape does not tell a stack from a convolution, so a group that has more than
    matrices needs a `tensor_kind`: "stack", "convolution" or "transposed convolution", the last
    with its `convolution_groups`.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    option_names = (*_NEEDED, *_OPTIONAL)
    is_elementwise = takes_complex = False

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, **_OPTIONAL | options)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for shape in (tuple(param.shape) for param in group["params"]):
            if len(shape) < 2:
                raise ValueError(
                    f"Muon finds no matrix in a parameter of shape {shape}: "
                    "give that another optimizer"
                )
            if len(shape) > 2 and group["tensor_kind"] not in KINDS:
                raise ValueError(
                    f"Muon cannot tell what a parameter of shape {shape} is: give tzopt the "
                    f"model, or give its group a `tensor_kind`, one of {KINDS}"
                )
            rows, proportions = TensorKind.of(group).matrices(shape)[-2], group["row_blocks"]
            if sum(block_rows(rows, proportions)) != rows:
                raise ValueError(f"`row_blocks` cannot split {rows} rows as {list(proportions)}")

    def _moments(self, param: Tensor, group: ParamGroup) -> State:
        moments = {"momentum_buffer": zeros_like(param)}
        if group.get("neuron_beta2") is not None:
            *outer, neurons = neurons_shape(param.shape, group)
            moments["neuron_avg_sq"] = zeros_along(param, range(len(outer)), neurons)
        return moments

    def _scalars(self, step: int, group: ParamGroup) -> Scalars:
        k = super()._scalars(step, group)
        k.kind = TensorKind.of(group)
        return k

    @staticmethod
    def formula(stack: Stack, w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        matrices = _Matrices(stack, k.kind, k.row_blocks)
        for weights, gradients, *moments in matrices.few_at_a_time(w, g, *state.values()):
            _move(matrices, weights, gradients, dict(zip(state, moments, strict=True)), k)


def _move(matrices: _Matrices, w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
    m = state["momentum_buffer"].lerp_(g, 1 - k.momentum)
    direction = g.lerp(m, k.momentum) if k.nesterov else m
    blocks = matrices.cut(direction if k.full_precision else direction.bfloat16())
    blocks = [_update_of(block, k).to(w.dtype) for block in blocks]
    if k.neuron_beta2 is not None:
        neurons = [max(rows, columns) for rows, columns in matrices.shapes]
        averages = state["neuron_avg_sq"].split(neurons, -1)
        blocks = [_by_neuron(*pair, k.neuron_beta2) for pair in zip(blocks, averages, strict=True)]
    update = matrices.joined(blocks)
    adjustment = matrices.spread([_adjustment(*shape, k) for shape in matrices.shapes], blocks)
    if is_on(decay := k.lr * k.weight_decay):
        share = decay * adjustment if k.adjust_decay else decay
        if k.cautious_decay:
            share = share * (update * w >= 0).to(w.dtype)
        w.mul_(1 - share)
    if isinstance(adjustment, Tensor):
        w.addcmul_(update, adjustment, value=-k.lr)
    else:
        w.add_(update, alpha=-k.lr * adjustment)


def _adjustment(rows: int, columns: int, k: Scalars) -> float:
    if k.adjust_lr == "MATCH_RMS_ADAMW":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _update_of(matrices: Tensor, k: Scalars) -> Tensor:
    if k.equalize_rows:
        matrices = with_equal_rows(matrices)
    update = orthogonalized(matrices, k.ns_steps, bool(k.polar_express))
    if not k.renormalize:
        return update
    update = update.to(wide_dtype(update))
    exact_norm = math.sqrt(min(update.shape[-2], update.shape[-1]))
    return update * (exact_norm / matrix_norms(update).clamp_(min=1e-6))


def _by_neuron(update: Tensor, average: Tensor, beta2: float) -> Tensor:
    """NorMuon: each neuron's part over its running root mean square, at the matrix's own norm."""
    axis = -1 if update.shape[-2] >= update.shape[-1] else -2
    average.lerp_(update.square().mean(axis), 1 - beta2)
    scaled = update * average.clamp(min=1e-10).rsqrt_().unsqueeze(axis)
    return scaled.mul_(matrix_norms(update) / matrix_norms(scaled).clamp_(min=1e-10))


class _Matrices:
    """From this rank's shards to whole matrices and back. The axes of a stack stay sharded."""

    def __init__(self, stack: Stack, kind: TensorKind, row_blocks: Sequence[int] | None) -> None:
        *outer, rows, columns = kind.matrices(stack.shape)
        self.shapes = [(own, columns) for own in block_rows(rows, row_blocks)]
        """Of each block."""
        self._stack, self._outer = stack, len(outer)
        self._is_transposed = kind.tensor_kind == "transposed convolution" and len(stack.shape) > 2
        self._groups = kind.convolution_groups or 1

    def few_at_a_time(self, *operands: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """A stack in parts that fit the cache. Ranks that share matrices might cut it unalike."""
        if not self._outer or self._stack.is_sharded_from(self._outer):
            return [operands]
        return self._stack.blocks(*operands)

    def cut(self, operand: Tensor) -> list[Tensor]:
        whole = self._stack.whole(operand, self._outer)
        if self._is_transposed:
            whole = self._with_channels_swapped(whole)
        return list(whole.flatten(self._outer + 2).split([rows for rows, _ in self.shapes], -2))

    def joined(self, blocks: list[Tensor]) -> Tensor:
        """The reverse of `cut`."""
        whole = blocks[0] if len(blocks) == 1 else torch.cat(blocks, -2)
        if self._is_transposed:
            whole = self._with_channels_swapped(whole.unflatten(-1, (-1, *self._stack.shape[2:])))
        else:
            whole = whole.unflatten(-1, self._stack.shape[self._outer + 1 :])
        return self._stack.own_part(whole, self._outer)

    def spread(self, values: list[float], blocks: list[Tensor]) -> float | Tensor:
        """For each weight, the value of its block."""
        if len(values) == 1:
            return values[0]
        return self.joined([torch.ones_like(b) * v for b, v in zip(blocks, values, strict=True)])

    def _with_channels_swapped(self, weights: Tensor) -> Tensor:
        """Between a transposed convolution's layout and a plain one's, either way."""
        return torch.unflatten(weights, 1, (self._groups, -1)).transpose(2, 3).flatten(1, 2)
