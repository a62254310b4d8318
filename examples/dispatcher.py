"""A TorchRec trainer that wires its own optimizers, and takes their settings from a config.

make check FOR=dispatcher CONFIGS=configs/dispatcher.config
torchrun --standalone --nproc-per-node 2 examples/dispatcher.py
"""

from __future__ import annotations

from pathlib import Path

import embeddings
import insteval
import torch
from insteval import Ratings
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import tzopt

CONFIG = Path(__file__).parents[1] / "configs/dispatcher.config"
DIM, BATCH, EPOCHS = 8, 256, 2


class Recommender(embeddings.Model):
    def __init__(self, rows: dict[str, int]) -> None:
        super().__init__(rows, DIM, spread=0.01)
        self.head = nn.Linear(2 * DIM, 1)

    def forward(self, ratings: Ratings) -> Tensor:
        rows = self.look_up(user=ratings.user, item=ratings.item)
        return nn.functional.mse_loss(3 + self.head(torch.cat(rows, dim=1))[:, 0], ratings.rating)


def main(rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    config = tzopt.load(CONFIG)
    training, held_out, rows = insteval.load()
    unsharded = Recommender(rows)

    # Before sharding, which builds each table's optimizer into an FBGEMM kernel.
    for name, table in unsharded.tables.embedding_bags.items():
        cls, arguments = tzopt.create_sparse_optimizer(
            config.sparse_optimizer, table=name, device=embeddings.CPU
        )
        apply_optimizer_in_backward(cls, table.parameters(), arguments)
    model = embeddings.distribute(unsharded, "table_wise")

    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer, model)
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(parameters, lambda _: cls(**arguments))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    schedulers = [
        tzopt.create_scheduler(model.fused_optimizer, config.sparse_optimizer),
        tzopt.create_scheduler(dense, config.dense_optimizer),
    ]

    for epoch in range(EPOCHS):
        for batch in training.batches(BATCH, epoch, rank, ranks):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
    with torch.no_grad():
        error = model(held_out).sqrt()
    if rank == 0:
        print(f"held-out RMSE {error:.3f} (mean alone {held_out.rating.std():.3f})")


if __name__ == "__main__":
    with embeddings.process_group() as (rank, ranks):
        main(rank, ranks)
