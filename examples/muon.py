"""A small Llama learns to write Python's own source, byte by byte, under configs/muon.config.

python examples/muon.py
"""

from __future__ import annotations

import argparse
import inspect
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import tzopt

CONFIG = Path(__file__).parents[1] / "configs/muon.config"
BATCH, LENGTH = 16, 64


class ByteModel(transformers.LlamaModel):
    def __init__(self) -> None:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        super().__init__(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
        self.head = nn.Linear(64, 256)

    def loss_on(self, text: Tensor, count: int) -> Tensor:
        rows = text[torch.randint(len(text) - LENGTH, (count, 1)) + torch.arange(LENGTH + 1)]
        guesses = self.head(self(rows[:, :-1]).last_hidden_state)
        return nn.functional.cross_entropy(guesses.flatten(0, 1), rows[:, 1:].flatten())


def main(steps: int | None = None) -> float:
    """The loss on text that it has not seen, in nats a byte."""
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    model = ByteModel()
    optimizer = tzopt.build(tzopt.load(CONFIG), model, steps)
    print(optimizer.plan)
    for _ in range(optimizer.plan.updates):
        optimizer.zero_grad()
        model.loss_on(training, BATCH).backward()
        optimizer.step()
    with torch.no_grad():
        return model.loss_on(held_out, 8 * BATCH).item()


if __name__ == "__main__":
    print(f"held-out loss {main():.3f} nats a byte; a blind guess has 5.545")
