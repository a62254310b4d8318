"""TorchRec drops the gradient of per-sample weights when it reorders features or sends them on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tzopt.diagnostics import listing
from tzopt.model.hooks import Hook, override
from tzopt.resolve.recipe import Recipe
from tzopt.tables import internals
from tzopt.tables.table import Kernel
from tzopt.torch_internals import remove_hooks


class _CheckHook(Hook):
    pass


class _Watch:
    """Whether a collection's weights still need their gradient when they reach its kernels."""

    def __init__(self, tables: list[str], recipe: Recipe) -> None:
        self._tables, self._recipe = tables, recipe
        self._are_learnt = False

    def around_input(self, original: Callable[..., Any], context: Any, features: Any) -> Any:
        weights = features.weights_or_none() if hasattr(features, "weights_or_none") else None
        self._are_learnt = weights is not None and weights.requires_grad
        return original(context, features)

    def before_lookup(self, _: Any, __: Any, lookup: dict[str, Any]) -> None:
        weights = lookup.get("per_sample_weights")
        is_cut_off = weights is not None and not weights.requires_grad
        if self._are_learnt and is_cut_off and torch.is_grad_enabled():
            self._recipe.warn(
                "upstream-fault",
                f"the per-sample weights of {listing(self._tables)} need a gradient, which "
                "TorchRec drops as it reorders the features or sends them to other ranks",
                "compute them in a `FeatureProcessedEmbeddingBagCollection`, or detach them",
            )


def guard_per_sample_weights(kernels: Sequence[Kernel], recipe: Recipe) -> None:
    for collection in dict.fromkeys(kernel.tables[0].collection for kernel in kernels):
        if collection is None or not internals.is_weighted(collection):
            continue
        inside = [kernel for kernel in kernels if kernel.tables[0].collection is collection]
        watch = _Watch([*dict.fromkeys(t.name for k in inside for t in k.tables)], recipe)
        override(collection, "input_dist", watch.around_input)
        for module in (kernel.module for kernel in inside):
            remove_hooks(module, _CheckHook)  # an earlier build's
            module.register_forward_pre_hook(_CheckHook(watch.before_lookup), with_kwargs=True)
