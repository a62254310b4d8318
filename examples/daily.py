"""Three days of InstEval. The first is plain torch; each later one brings new students.

python examples/daily.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import insteval
import torch
from insteval import Ratings
from torch import Tensor, nn

import tzopt

BATCH, PASSES = 256, 3
CONFIG = tzopt.loads("""
    sparse_optimizer { adagrad_optimizer { lr: 0.2 } cosine_annealing_learning_rate {} }
    dense_optimizer { adam_optimizer { lr: 0.05 } cosine_annealing_learning_rate {} }
""")


class Leniency(nn.Module):
    """A rating is the mean, plus how kind the student is, plus how good the lecturer is."""

    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.user, self.item = (
            nn.Embedding.from_pretrained(torch.zeros(rows, 1), freeze=False, sparse=True)
            for rows in (users, items)
        )
        self.mean = nn.Parameter(torch.tensor(3.0))

    def forward(self, ratings: Ratings) -> Tensor:
        guess = self.mean + self.user(ratings.user)[:, 0] + self.item(ratings.item)[:, 0]
        return nn.functional.mse_loss(guess, ratings.rating)


def batches_of(day: Ratings) -> list[Ratings]:
    return [batch for epoch in range(PASSES) for batch in day.batches(BATCH, epoch)]


def train(model: Leniency, optimizers: list[torch.optim.Optimizer], day: Ratings) -> None:
    for batch in batches_of(day):
        model.zero_grad()
        model(batch).backward()
        for optimizer in optimizers:
            optimizer.step()


def main(checkpoint: Path) -> list[float]:
    """The held-out RMSE after each day, over all the students so far."""
    training, held_out, rows = insteval.load()
    errors, known = [], 0
    for day in (1, 2, 3):
        users = rows["user"] * day // 3
        today = training.take((known <= training.user) & (training.user < users))
        model, known = Leniency(users, rows["item"]), users
        optimizer = tzopt.build(CONFIG, model, num_steps=len(batches_of(today)))
        if day == 1:
            tables = torch.optim.Adagrad([model.user.weight, model.item.weight], lr=0.2, eps=1e-8)
            plain = [tables, torch.optim.Adam([model.mean], lr=0.05)]
            with torch.sparse.check_sparse_tensor_invariants():
                train(model, plain, today)
            optimizer.import_state(plain, updates=0)  # the moments, for a schedule that starts anew
        else:
            tzopt.load_checkpoint(
                checkpoint, model, optimizer, restart_schedules=True, grow_rows=True
            )
            train(model, [optimizer], today)
        tzopt.save_checkpoint(checkpoint, model, optimizer)

        seen = held_out.take(held_out.user < users)
        errors.append(model(seen).sqrt().item())
        print(
            f"day {day}: {users} students, held-out RMSE {errors[-1]:.3f} "
            f"(mean alone {seen.rating.std():.3f})"
        )
    return errors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
