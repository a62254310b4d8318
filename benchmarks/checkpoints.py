"""Saving and loading t5-small's weights with AdamW's state."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp

import tzopt
from benchmarks.dense import built
from benchmarks.figures import Figure
from benchmarks.timing import race


def save_and_load() -> Iterator[Figure]:
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    model, optimizer = built("adamw_optimizer { lr: 0.001 }")
    optimizer.step()
    both, saved = {"model": model, "optimizer": optimizer}, model[0].detach().clone()
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        times = race(
            lambda: tzopt.save_checkpoint(ours, model, optimizer),
            lambda: dcp.save(both, checkpoint_id=theirs),
            rounds=7,
            warmup=1,
        )
        yield Figure("Saving 726 MB", "`dcp.save`", "cost", 1.5, "s", *times)
        model[0].detach().zero_()
        tzopt.load_checkpoint(ours, model, optimizer)
        torch.testing.assert_close(model[0].detach(), saved, rtol=0, atol=0)
        times = race(
            lambda: tzopt.load_checkpoint(ours, model, optimizer),
            lambda: dcp.load(both, checkpoint_id=theirs),
            rounds=7,
            warmup=1,
        )
        yield Figure("Loading 726 MB", "`dcp.load`", "cost", 1.5, "s", *times)
