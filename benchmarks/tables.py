"""Forward, backward and step on one large table, for skewed ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

import tzopt
from benchmarks.agreement import require_same_change, unguarded
from benchmarks.figures import Figure
from benchmarks.memory import peak_figure, state_figure
from benchmarks.timing import Work, race

_ROWS, _DIM, _BAGS, _BAG = 1_000_000, 64, 4096, 8
_BATCHES = 32  # whose rows together are far more than a cache holds
_ADAM = "sparse_optimizer { adam_optimizer { lr: 0.01 } }"
ADAGRAD = "sparse_optimizer { adagrad_optimizer { lr: 0.01 } update: AT_STEP }"


def sparse_adam() -> Iterator[Figure]:
    work, peer = "Sparse Adam: forward, backward, step", "`SparseAdam`"
    table, twin, batches = _table(_ROWS), _table(_ROWS), _batches(_ROWS)
    optimizer = tzopt.build(unguarded(_ADAM), table)
    yield state_figure("Sparse Adam", optimizer, 2 * _ROWS * _DIM)
    ours = training(table, optimizer, batches)
    theirs = training(twin, torch.optim.SparseAdam(twin.parameters(), lr=0.01), batches)
    race(ours, theirs, rounds=3, warmup=0)
    require_same_change([_table(_ROWS).weight], [table.weight], [twin.weight])
    yield Figure(work, peer, "speedup", 2, "s", *race(ours, theirs, rounds=63))
    yield peak_figure("Sparse Adam", peer, ours, theirs)


def at_step_adagrad() -> Iterator[Figure]:
    from benchmarks import sharded

    work, peer = "Sharded AT_STEP Adagrad", "FBGEMM's fused Adagrad"
    config, batches = unguarded(ADAGRAD), [sharded.jagged(b[None]) for b in _batches(_ROWS)]
    model = sharded.by_tzopt(sharded.Pooling(_ROWS, [_DIM]), config)
    twin = sharded.by_hand(sharded.Pooling(_ROWS, [_DIM]), lr=0.01)
    start = sharded.give_same_weights(model, twin)
    ours = training(model, tzopt.build(config, model), batches)
    theirs = training(twin, twin.fused_optimizer, batches)
    race(ours, theirs, rounds=3, warmup=0)
    require_same_change(start, sharded.weights(model), sharded.weights(twin))
    times = race(ours, theirs, rounds=63)
    yield Figure(f"{work}: forward, backward, step", peer, "cost", 1.5, "s", *times)
    yield peak_figure(work, peer, ours, theirs)


def ten_times_the_rows() -> Iterator[Figure]:
    batches, tables = _batches(_ROWS // 10), [_table(_ROWS), _table(_ROWS // 10)]
    steps = [training(t, tzopt.build(unguarded(_ADAM), t), batches) for t in tables]
    work, peer = "AT_STEP Adam on 1M rows", "100,000 rows, the same ids"
    yield Figure(work, peer, "cost", 1.3, "s", *race(*steps, rounds=63))


def skewed_ids(rows: int, *shape: int) -> Tensor:
    """Zipf's law: the nth most frequent id comes 1/n as often. Hot ids lie all over the table."""
    ranks = (rows ** torch.rand(shape, dtype=torch.float64)).long() - 1
    return torch.randperm(rows)[ranks]


def _batches(rows: int) -> list[Tensor]:
    torch.manual_seed(1)
    return list(skewed_ids(rows, _BATCHES, _BAGS, _BAG))


def _table(rows: int) -> nn.EmbeddingBag:
    torch.manual_seed(0)
    weight = torch.empty(rows, _DIM).uniform_(-0.1, 0.1)
    return nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)


def training(
    model: Callable[[Any], Tensor],
    optimizer: Any,
    batches: list[Any],
    output_shape: tuple[int, int] = (_BAGS, _DIM),
) -> Work:
    torch.manual_seed(2)
    gradient, stream = torch.randn(output_shape), cycle(batches)

    def step() -> None:
        model(next(stream)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step
