"""Adagrad on 200 small tables, where the cost of each table counts for more than its rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor, nn

import tzopt
from benchmarks.agreement import require_same_change, unguarded
from benchmarks.figures import Figure
from benchmarks.tables import ADAGRAD, skewed_ids, training
from benchmarks.timing import Work, race

_TABLES, _ROWS, _IDS, _BATCHES = 200, 10_000, 512, 8


def sharded_tables() -> Iterator[Figure]:
    from benchmarks import sharded

    config, widths = unguarded(ADAGRAD), [(8, 16, 32)[n % 3] for n in range(_TABLES)]
    batches = [sharded.jagged(ids) for ids in _batches()]
    model = sharded.by_tzopt(sharded.Pooling(_ROWS, widths), config)
    twin = sharded.by_hand(sharded.Pooling(_ROWS, widths), lr=0.01)
    start, shape = sharded.give_same_weights(model, twin), (_IDS, sum(widths))
    ours = training(model, tzopt.build(config, model), batches, shape)
    theirs = training(twin, twin.fused_optimizer, batches, shape)
    race(ours, theirs, rounds=3, warmup=0)
    require_same_change(start, sharded.weights(model), sharded.weights(twin))
    work, peer = "200 sharded tables, AT_STEP: forward, backward, step", "FBGEMM's fused Adagrad"
    yield Figure(work, peer, "cost", 1.0, "s", *race(ours, theirs, rounds=63))


def plain_tables() -> Iterator[Figure]:
    start, model, twin = (_tables() for _ in range(3))
    gradients = [_gradients(start, ids) for ids in _batches()]
    ours = _stepping(model, tzopt.build(unguarded(ADAGRAD), model), gradients)
    theirs = _stepping(twin, torch.optim.Adagrad(twin.parameters(), 0.01, eps=1e-8), gradients)
    race(ours, theirs, rounds=3, warmup=0)
    require_same_change(start.parameters(), model.parameters(), twin.parameters())
    work, peer = "200 unsharded tables: step", "torch's `Adagrad` on sparse gradients"
    yield Figure(work, peer, "cost", 0.5, "s", *race(ours, theirs, rounds=63))


def _batches() -> Tensor:
    torch.manual_seed(1)
    return skewed_ids(_ROWS, _BATCHES, _TABLES, _IDS, 1)


def _tables() -> nn.ModuleList:
    torch.manual_seed(0)
    return nn.ModuleList(nn.EmbeddingBag(_ROWS, 16, sparse=True) for _ in range(_TABLES))


def _gradients(tables: nn.ModuleList, ids: Tensor) -> tuple[Tensor, ...]:
    pooled = torch.stack([table(own) for table, own in zip(tables, ids, strict=True)])
    return torch.autograd.grad(pooled, list(tables.parameters()), torch.randn_like(pooled))


def _stepping(
    model: nn.Module, optimizer: torch.optim.Optimizer, gradients: list[tuple[Tensor, ...]]
) -> Work:
    """The lookups and their backward pass are torch's on both sides, so they are left out."""
    weights, stream = list(model.parameters()), cycle(gradients)

    def step() -> None:
        for weight, gradient in zip(weights, next(stream), strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    return step
