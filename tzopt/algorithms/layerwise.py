"""LAMB and LARS, which scale each tensor's update by a ratio of norms, the trust ratio."""

from __future__ import annotations

import torch
from torch import Tensor

from tzopt.algorithms.compiled import Scalars, is_on
from tzopt.algorithms.executor import State
from tzopt.algorithms.formula_optimizer import FormulaOptimizer, ParamGroup
from tzopt.algorithms.stack import Stack, row_norms, trust_ratio


class _Layerwise(FormulaOptimizer):
    is_elementwise = False

    def _scalars(self, step: int, group: ParamGroup) -> Scalars:
        k = super()._scalars(step, group)
        # Not a bool, since a curve of the decay may change it.
        k.adapts = 1.0 if k.weight_decay or k.always_adapt else 0.0
        return k


class LAMB(_Layerwise):
    """With Adam's bias-corrected moments m and v, an update moves weights w by::

        u = m / (sqrt(v) + eps) + weight_decay * w
        w = w - lr * (norm(w) / norm(u)) * u

    The norms are of the whole tensor. Their ratio is 1 where one is 0, and in a group without decay
    unless `always_adapt`. This is timm's `Lamb` without its inner clipping.

    You et al., "Large Batch Optimization for Deep Learning", 2019, arXiv:1904.00962.
    """

    option_names = ("lr", "betas", "eps", "weight_decay", "always_adapt")
    moment_names = ("exp_avg", "exp_avg_sq")

    @staticmethod
    def formula(stack: Stack, w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        # u is computed as a multiple of itself, which saves the passes for the bias corrections.
        multiple, eps = k.correction1 / k.root_correction2, k.eps * k.root_correction2
        u, of_weights, of_updates = torch.empty_like(w), [], []
        blocks = stack.blocks(w, g, state["exp_avg"], state["exp_avg_sq"], u)
        for weights, gradient, m, v, update in blocks:
            m.lerp_(gradient, 1 - k.beta1)
            v.mul_(k.beta2).addcmul_(gradient, gradient, value=1 - k.beta2)
            torch.div(m, torch.sqrt(v, out=update).add_(eps), out=update)
            if is_on(k.weight_decay):
                update.add_(weights, alpha=k.weight_decay * multiple)
            if is_on(k.adapts):
                of_weights.append(row_norms(weights))
                of_updates.append(row_norms(update))
        if is_on(k.adapts):
            size, length = (stack.norms(stack.joined(rows)) for rows in (of_weights, of_updates))
            w.addcmul_(u, trust_ratio(size * k.adapts, length, otherwise=1 / multiple), value=-k.lr)
        else:
            w.add_(u, alpha=-k.lr / multiple)


class LARS(_Layerwise):
    """An update moves weights w with gradient g by::

        g = g + weight_decay * w
        v = momentum * v + lr * (eta * norm(w) / norm(g)) * g
        w = w - v

    The trust ratio is 1 in the same cases as LAMB's. This is SimCLR's form, with the rate inside v.

    You et al., "Large Batch Training of Convolutional Networks", 2017, arXiv:1708.03888.
    """

    option_names = ("lr", "momentum", "eta", "weight_decay", "always_adapt")
    moment_names = ("velocity",)

    @staticmethod
    def formula(stack: Stack, w: Tensor, g: Tensor, state: State, k: Scalars) -> None:
        velocity = state["velocity"].mul_(k.momentum)
        if is_on(k.weight_decay):
            g = g.add(w, alpha=k.weight_decay)
        if is_on(eta := k.eta * k.adapts):
            velocity.addcmul_(g, trust_ratio(stack.norms(w) * eta, stack.norms(g)), value=k.lr)
        else:
            velocity.add_(g, alpha=k.lr)
        w.sub_(velocity)
