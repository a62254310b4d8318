"""`per_tensor` clipping, and holding weights within a rule's `clamp`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from tzopt.model.batches import batches, shards
from tzopt.model.shards import Spread
from tzopt.resolve.rule import Clamp
from tzopt.runtime.norms import norms_of_batch, over_ranks, values_of


def norm_of_each(gradients: Sequence[Tensor], spread: Spread, order: float) -> Tensor:
    """Of the whole tensors, which are on one device and split over `spread`."""
    own = [values_of(gradient) for gradient in gradients]
    found: dict[Tensor, Tensor] = {}
    for batch in batches((tensor for tensor in own if tensor.numel()), math.inf):
        found |= zip(batch, norms_of_batch(batch, order), strict=True)
    nothing = own[0].new_zeros((), dtype=torch.float32)
    norms = torch.stack([found.get(tensor, nothing) for tensor in own])
    return over_ranks(norms, spread, order)


def clamp(weights: Iterable[Tensor], masters: Mapping[Tensor, Tensor], bounds: Clamp) -> None:
    tensors = [tensor for w in weights for tensor in (w, masters.get(w)) if tensor is not None]
    for batch in batches(shards(tensors), math.inf):
        if bounds.min is not None:
            torch._foreach_clamp_min_(batch, bounds.min)
        if bounds.max is not None:
            torch._foreach_clamp_max_(batch, bounds.max)
