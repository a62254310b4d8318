"""Whether a long run leaks, with a schedule, accumulation, scaling, clipping and an average."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

import tzopt
from benchmarks.figures import Figure
from benchmarks.memory import RESOLUTION, resident

_CONFIG = """
sparse_optimizer { adam_optimizer { lr: 0.01 } }
dense_optimizer {
  adamw_optimizer { lr: 0.01 }
  cosine_annealing_learning_rate { T_max: 6000 }
  part_optimizers { module: "1" adafactor_optimizer { lr: 0.01 } }
  part_optimizers { module: "2" adabelief_optimizer { lr: 0.01 } }
  ema {}
}
gradient_accumulation_steps: 2
grad_scaler {}
grad_clipping { clipping_type: "norm" include_tables: true }
"""


def many_steps() -> Iterator[Figure]:
    layers = (nn.Linear(8, 8, bias=False) for _ in range(3))
    model = nn.Sequential(nn.EmbeddingBag(1000, 8, sparse=True), *layers)
    optimizer = tzopt.build(tzopt.loads(_CONFIG), model)

    def resident_after(steps: int) -> int:
        for _ in range(steps):
            loss = (model(torch.randint(1000, (16, 4))) - torch.randn(16, 8)).square().mean()
            optimizer.scale(loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return resident()

    before = resident_after(500)
    growth = resident_after(10_000) - before
    yield Figure("Growth of memory over 10,000 steps", "", "amount", RESOLUTION, "B", [growth])
