"""A whole training step of TorchRec's DLRM, with Criteo's 13 numbers and 26 tables."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import nn
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

import tzopt
from benchmarks import sharded
from benchmarks.agreement import require_same_change
from benchmarks.figures import Figure
from benchmarks.memory import peak_figure
from benchmarks.tables import skewed_ids
from benchmarks.timing import Work, race

_NUMBERS, _TABLES, _ROWS, _DIM, _BATCH = 13, 26, 50_000, 64, 512
_CONFIG = """
sparse_optimizer { adagrad_optimizer { lr: 0.01 } }
dense_optimizer { adam_optimizer { lr: 0.001 } }
"""


def whole_step() -> Iterator[Figure]:
    work, peer = "DLRM step, 26 tables, with its guard", "by hand, with fused Adam and no guard"
    config = tzopt.loads(_CONFIG)
    model, twin = sharded.by_tzopt(_dlrm(), config), sharded.by_hand(_dlrm(), lr=0.01)
    start = sharded.give_same_weights(model, twin)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(twin.named_parameters())]
    batches = [_batch() for _ in range(16)]
    ours = _training(model, tzopt.build(config, model), batches)
    theirs = _training(twin, torch.optim.Adam(dense, lr=0.001, fused=True), batches)
    race(ours, theirs, rounds=3, warmup=0)
    require_same_change(start, sharded.weights(model), sharded.weights(twin))
    yield Figure(work, peer, "cost", 1.05, "s", *race(ours, theirs, rounds=61))
    yield peak_figure("DLRM step", peer, ours, theirs)


def _dlrm() -> nn.Module:
    tables = sharded.collection(_ROWS, [_DIM] * _TABLES)
    return DLRM(tables, _NUMBERS, [512, 256, _DIM], [512, 256, 1], dense_device=sharded.CPU)


def _batch() -> tuple[Any, ...]:
    features = sharded.jagged(skewed_ids(_ROWS, _TABLES, _BATCH, 1))
    return torch.rand(_BATCH, _NUMBERS), features, torch.rand(_BATCH, 1).round()


def _training(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Any]) -> Work:
    stream = cycle(batches)

    def step() -> None:
        numbers, features, clicks = next(stream)
        nn.functional.binary_cross_entropy_with_logits(model(numbers, features), clicks).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
