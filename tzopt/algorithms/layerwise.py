"""LAMB and LARS, which scale each tensor's update by a ratio of norms, the trust ratio."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tzopt.algorithms.compiled import is_on
from tzopt.algorithms.executor import Operands, State, apply_to_stacks
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup
from tzopt.algorithms.stack import Stack, row_norms, trust_ratio


class LAMB(FormulaOptimizer):
    """With Adam's bias-corrected moments m and v, an update moves weights w by::

        u = m / (sqrt(v) + eps) + weight_decay * w
        w = w - lr * (norm(w) / norm(u)) * u

    The norms are of the whole tensor. Their ratio is 1 where one is 0, and in a group without decay
    unless `always_adapt`. This is timm's `Lamb` without its inner clipping.

    You et al., "Large Batch Optimization for Deep Learning", 2019, arXiv:1904.00962.
    """

    option_names = ("lr", "betas", "eps", "weight_decay", "always_adapt")
    moment_names = ("exp_avg", "exp_avg_sq")

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        (beta1, beta2), root_correction = group["betas"], math.sqrt(1 - group["betas"][1] ** step)
        # u is computed as a multiple of itself, which saves the passes for the bias corrections.
        multiple = (1 - beta1**step) / root_correction
        scalars = _LambScalars(
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"] * root_correction,
            decay=group["weight_decay"] * multiple,
            multiple=multiple,
            rate=float(group["lr"]),
            adapts=1.0 if group["weight_decay"] or group["always_adapt"] else 0.0,
        )
        apply_to_stacks(_lamb, members, scalars, self.is_compiled)


class _LambScalars(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    decay: float
    multiple: float
    rate: float
    adapts: float
    """1 or 0. Not a bool, since a curve of the decay may change it."""


def _lamb(stack: Stack, w: Tensor, g: Tensor, state: State, k: _LambScalars) -> None:
    u, of_weights, of_updates = torch.empty_like(w), [], []
    blocks = stack.blocks(w, g, state["exp_avg"], state["exp_avg_sq"], u)
    for weights, gradient, m, v, update in blocks:
        m.lerp_(gradient, 1 - k.beta1)
        v.mul_(k.beta2).addcmul_(gradient, gradient, value=1 - k.beta2)
        torch.div(m, torch.sqrt(v, out=update).add_(k.eps), out=update)
        if is_on(k.decay):
            update.add_(weights, alpha=k.decay)
        if is_on(k.adapts):
            of_weights.append(row_norms(weights))
            of_updates.append(row_norms(update))
    if is_on(k.adapts):
        size, length = (stack.norms(stack.joined(rows)) for rows in (of_weights, of_updates))
        w.addcmul_(u, trust_ratio(size * k.adapts, length, otherwise=1 / k.multiple), value=-k.rate)
    else:
        w.add_(u, alpha=-k.rate / k.multiple)


class LARS(FormulaOptimizer):
    """An update moves weights w with gradient g by::

        g = g + weight_decay * w
        v = momentum * v + lr * (eta * norm(w) / norm(g)) * g
        w = w - v

    The trust ratio is 1 in the same cases as LAMB's. This is SimCLR's form, with the rate inside v.

    You et al., "Large Batch Training of Convolutional Networks", 2017, arXiv:1708.03888.
    """

    option_names = ("lr", "momentum", "eta", "weight_decay", "always_adapt")
    moment_names = ("velocity",)

    def _update(self, members: Sequence[Operands], step: int, group: ParamGroup) -> None:
        adapts = group["weight_decay"] or group["always_adapt"]
        scalars = _LarsScalars(
            momentum=group["momentum"],
            decay=group["weight_decay"],
            eta=group["eta"] if adapts else 0.0,
            rate=float(group["lr"]),
        )
        apply_to_stacks(_lars, members, scalars, self.is_compiled)


class _LarsScalars(NamedTuple):
    momentum: float
    decay: float
    eta: float
    rate: float


def _lars(stack: Stack, w: Tensor, g: Tensor, state: State, k: _LarsScalars) -> None:
    velocity = state["velocity"].mul_(k.momentum)
    if is_on(k.decay):
        g = g.add(w, alpha=k.decay)
    if is_on(k.eta):
        trust = trust_ratio(stack.norms(w) * k.eta, stack.norms(g))
        velocity.addcmul_(g, trust, value=k.rate)
    else:
        velocity.add_(g, alpha=k.rate)
    w.sub_(velocity)
