"""TorchRec models sharded table-wise on one rank, with tzopt or by hand."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

import tzopt
from tzopt.protos.train_pb2 import TrainConfig

CPU = torch.device("cpu")


def collection(rows: int, widths: list[int]) -> torchrec.EmbeddingBagCollection:
    configs = [
        torchrec.EmbeddingBagConfig(rows, dim, f"table_{n}", feature_names=[f"feature_{n}"])
        for n, dim in enumerate(widths)
    ]
    return torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))


class Pooling(nn.Module):
    """Tables, and nothing else."""

    def __init__(self, rows: int, widths: list[int]) -> None:
        super().__init__()
        self.tables = collection(rows, widths)

    def forward(self, features: torchrec.KeyedJaggedTensor) -> Tensor:
        return self.tables(features).values()


def jagged(ids: Tensor) -> torchrec.KeyedJaggedTensor:
    """From ids by feature, bag and place in the bag."""
    features, bags, length = ids.shape
    keys = [f"feature_{n}" for n in range(features)]
    lengths = torch.full([features * bags], length)
    return torchrec.KeyedJaggedTensor.from_lengths_sync(keys, ids.flatten(), lengths)


def by_tzopt(model: nn.Module, config: TrainConfig) -> DistributedModelParallel:
    tzopt.attach(config, model, device=CPU)
    return _shard(model)


def by_hand(model: nn.Module, lr: float) -> DistributedModelParallel:
    """With FBGEMM's fused Adagrad, as TorchRec's examples set it up."""
    for tables in _collections(model).values():
        _apply_optimizer_in_backward(torchrec.optim.Adagrad, tables.parameters(), {"lr": lr})
    return _shard(model)


def weights(model: nn.Module) -> list[Tensor]:
    return [
        value.local_tensor() if hasattr(value, "local_tensor") else value
        for value in model.state_dict().values()
    ]


@torch.no_grad()
def give_same_weights(model: nn.Module, twin: nn.Module) -> list[Tensor]:
    """Returns a copy of them."""
    for source, target in zip(weights(model), weights(twin), strict=True):
        target.copy_(source)
    return [weight.clone() for weight in weights(model)]


def _collections(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {path: m for path, m in modules if isinstance(m, torchrec.EmbeddingBagCollection)}


def _shard(model: nn.Module) -> DistributedModelParallel:
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    plan = {}
    for path, tables in _collections(model).items():
        places = dict.fromkeys(tables.embedding_bags, sharding_plan.table_wise(rank=0))
        plan[path] = sharding_plan.construct_module_sharding_plan(tables, places, None, 1, 1, "cpu")
    return DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plan))
