"""A training loop that can be killed at any moment, and ends with the same weights all the same.

python examples/resume.py runs/resume    # kill it, and run it again
"""

from __future__ import annotations

import argparse
import hashlib
from pathlib import Path

import torch
from torch import nn

import tzopt

CONFIG = """
num_steps: 400
gradient_accumulation_steps: 2
sparse_optimizer { adam_optimizer { lr: 0.05 } linear_decay_learning_rate { warmup_size: 50 } }
dense_optimizer { adamw_optimizer { lr: 0.01 } cosine_annealing_learning_rate { warmup_size: 50 } }
"""
SAVE_EVERY = 25  # any step will do: a save in mid-window keeps the waiting gradients


def main(checkpoint: Path) -> str:
    torch.manual_seed(0)
    config = tzopt.loads(CONFIG)
    model = nn.Sequential(nn.EmbeddingBag(1000, 16, sparse=True), nn.Linear(16, 1))
    optimizer = tzopt.build(config, model)

    start = 0
    if checkpoint.exists():
        extra = tzopt.load_checkpoint(checkpoint, model, optimizer)
        start = extra["step"]
        torch.set_rng_state(extra["rng"])  # here it draws the data; in your model, dropout too
        print(f"resumed at step {start}")

    for step in range(start + 1, config.num_steps + 1):
        ids = torch.randint(1000, (64, 4))
        loss = nn.functional.mse_loss(model(ids)[:, 0], ids.float().mean(1) / 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            extra = {"step": step, "rng": torch.get_rng_state()}
            tzopt.save_checkpoint(checkpoint, model, optimizer, extra)
            print(f"step {step}: loss {loss:.4f}, saved", flush=True)

    weights = [parameter.tolist() for parameter in model.parameters()]
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train, saving and resuming as it goes.")
    parser.add_argument("checkpoint", type=Path, help="the folder to save into and resume from")
    print(f"fingerprint of the weights: {main(parser.parse_args().checkpoint)}")
