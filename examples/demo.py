"""Train a small recommender on the InstEval ratings, from a config.

python examples/demo.py [CONFIG]
torchrun --standalone --nproc-per-node 2 examples/demo.py
"""

from __future__ import annotations

import argparse
from pathlib import Path

import insteval
import torch
from embeddings import CPU, HAS_TORCHREC, Model, distribute, process_group
from torch import Tensor, nn
from tqdm import tqdm

import tzopt

DIM, BATCH, EPOCHS = 16, 512, 4


class Recommender(Model):
    def __init__(self, rows: dict[str, int], mean: float) -> None:
        super().__init__(rows, DIM, spread=0.02)
        self.head = nn.Sequential(nn.Linear(3 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))
        self.mean = mean

    def forward(self, batch: insteval.Ratings) -> Tensor:
        user, item = self.look_up(user=batch.user, item=batch.item)
        biases = self.mean + user[:, 0] + item[:, 0]
        return biases + self.head(torch.cat([user, item, user * item], dim=1))[:, 0]


def main(path: Path, rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    training, held_out, rows = insteval.load()
    steps, mean = EPOCHS * (len(training.user) // BATCH), training.rating.mean().item()

    config = tzopt.load(path)
    model = Recommender(rows, mean)
    tzopt.attach(config, model, device=CPU)
    model = distribute(model, "table_wise")
    optimizer = tzopt.build(config, model, num_steps=steps)

    if rank == 0:
        print("Data: InstEval, from the R package lme4 (ETH Zurich).")
        if not HAS_TORCHREC:
            print("TorchRec is not installed, so this uses plain tables.")
        print(optimizer.plan, flush=True)
    with tqdm(total=steps, unit="step", disable=rank > 0) as progress:
        for epoch in range(EPOCHS):
            for batch in training.batches(BATCH, epoch, rank, ranks):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(batch), batch.rating)
                optimizer.scale(loss).backward()
                optimizer.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
            optimizer.end_epoch()

    with torch.no_grad():
        error = (model(held_out) - held_out.rating).square().mean().sqrt()
    baseline = (mean - held_out.rating).square().mean().sqrt()
    if rank == 0:
        print(f"held-out RMSE {error:.3f} (mean alone {baseline:.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small recommender from a config.")
    default = Path(__file__).parents[1] / "configs/demo.config"
    parser.add_argument("config", nargs="?", type=Path, default=default)
    arguments = parser.parse_args()
    with process_group() as (rank, ranks):
        main(arguments.config, rank, ranks)
