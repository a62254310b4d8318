"""What the examples share: tables that are TorchRec's where it is installed, and the ranks."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import serial_gloo
import torch
import torch.distributed as dist
from torch import Tensor, nn

HAS_TORCHREC = find_spec("torchrec") is not None
CPU = torch.device("cpu")

# TorchRec's notices about its own future would bury the examples' output.
warnings.filterwarnings("ignore", category=FutureWarning, module="torchrec")
for noisy in ("torchrec.distributed.planner", "torch.fx._symbolic_trace"):
    logging.getLogger(noisy).setLevel(logging.ERROR)


@contextmanager
def process_group() -> Iterator[tuple[int, int]]:
    """This rank and the number of ranks, with or without `torchrun`."""
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo" if HAS_TORCHREC else serial_gloo.BACKEND, **alone)
    yield dist.get_rank(), dist.get_world_size()
    # gloo's threads outlive the group, and one that frees a tensor while Python exits aborts it.
    dist.barrier()
    time.sleep(0.1)
    dist.destroy_process_group()


class Model(nn.Module):
    """A model with one table for each name in `rows`."""

    def __init__(self, rows: dict[str, int], dim: int, spread: float) -> None:
        super().__init__()
        if not HAS_TORCHREC:
            for name, count in rows.items():
                self.add_module(name, table := nn.Embedding(count, dim, sparse=True))
                nn.init.uniform_(table.weight, -spread, spread)
            return
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        start = {"weight_init_min": -spread, "weight_init_max": spread}
        configs = [
            EmbeddingBagConfig(count, dim, name, feature_names=[name], **start)
            for name, count in rows.items()
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))

    def look_up(self, **ids: Tensor) -> list[Tensor]:
        if not HAS_TORCHREC:
            return [self.get_submodule(name)(rows) for name, rows in ids.items()]
        from torchrec import KeyedJaggedTensor

        values = torch.cat(list(ids.values()))
        features = KeyedJaggedTensor.from_lengths_sync(list(ids), values, torch.ones_like(values))
        pooled = self.tables(features)
        return [pooled[name] for name in ids]


def distribute(model: Model, sharding: str) -> nn.Module:
    """Left alone, the planner makes tables this small data-parallel. tzopt trains those too."""
    if not HAS_TORCHREC:
        return nn.parallel.DistributedDataParallel(model)
    from torchrec.distributed import DistributedModelParallel, planner

    names = [config.name for config in model.tables.embedding_bag_configs()]
    only = planner.ParameterConstraints(sharding_types=[sharding])
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(dist.get_world_size(), "cpu"), constraints=dict.fromkeys(names, only)
    ).collective_plan(model)
    return DistributedModelParallel(model, device=CPU, plan=plan)
