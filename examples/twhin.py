"""TwHIN's graph embedding on the InstEval edges, with an optimizer and schedule for each table.

A student and a lecturer are joined by one of five relations, the rating. An edge scores
`(user + translation[relation]) . item`, and is trained against edges to other lecturers.

torchrun --standalone --nproc-per-node 2 examples/twhin.py
"""

from __future__ import annotations

import itertools
from pathlib import Path

import insteval
import torch
from embeddings import CPU, Model, distribute, process_group
from torch import Tensor, nn

import tzopt

DIM, BATCH = 32, 512


class TwHIN(Model):
    def __init__(self, rows: dict[str, int]) -> None:
        super().__init__(rows, DIM, spread=0.1)
        self.translation = nn.Parameter(torch.zeros(5, DIM))

    def forward(self, edges: insteval.Ratings) -> tuple[Tensor, Tensor]:
        """The score of each edge, and of the same user and relation with the next edge's item."""
        user, item = self.look_up(user=edges.user, item=edges.item)
        moved = user + self.translation[edges.rating.long() - 1]
        return (moved * item).sum(1), (moved * item.roll(1, 0)).sum(1)


def main(rank: int, ranks: int) -> float:
    torch.manual_seed(0)
    training, held_out, rows = insteval.load()
    config = tzopt.load(Path(__file__).parents[1] / "configs/twhin.config")
    model = TwHIN(rows)
    tzopt.attach(config, model, device=CPU)
    model = distribute(model, "table_wise")
    optimizer = tzopt.build(config, model)

    epochs = (training.batches(BATCH, epoch, rank, ranks) for epoch in itertools.count())
    for edges in itertools.islice(itertools.chain.from_iterable(epochs), config.num_steps):
        rates = optimizer.learning_rates()
        optimizer.zero_grad()
        real, false = model(edges)
        loss = (nn.functional.softplus(-real) + nn.functional.softplus(false)).mean()
        loss.backward()
        optimizer.step()
        if rank == 0 and optimizer.updates % 128 == 0:
            shown = ", ".join(f"{name} {rate:.2g}" for name, rate in rates.items())
            print(f"update {optimizer.updates}: loss {loss:.3f}; rates {shown}")

    with torch.no_grad():
        real, false = model(held_out)
    return (real > false).float().mean().item()


if __name__ == "__main__":
    with process_group() as (rank, ranks):
        accuracy = main(rank, ranks)
        if rank == 0:
            print(f"a held-out edge beats a false one {accuracy:.1%} of the time (chance: 50%)")
