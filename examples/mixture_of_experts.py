"""A mixture-of-experts transformer trains on a pipeline with FSDP2, and resumes on another layout.

torchrun --standalone --nproc-per-node 4 examples/mixture_of_experts.py runs/moe
"""

from __future__ import annotations

import argparse
import inspect
from pathlib import Path

import torch
import torch.distributed as dist
from embeddings import CPU, process_group
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import tzopt

CONFIG = """
gradient_accumulation_steps: 2
grad_clipping { clipping_type: "norm" max_gradient: 0.5 }
dense_optimizer {
  adamw_optimizer { lr: 0.01 weight_decay: 0.1 eps: 1e-6 }
  cosine_annealing_learning_rate { }
  part_optimizers { regex_pattern: ".*router.*" lr: 0.001 }
}
"""
LAYERS, WIDTH, EXPERTS = 4, 32, 4
BATCH, LENGTH, CHUNKS = 16, 32, 4  # the pipeline cuts a rank's rows into CHUNKS
TEXT = torch.tensor(list(inspect.getsource(argparse).encode()))


class Experts(nn.Module):
    """Each token gets its two best. At this size it is simplest to compute them all."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / WIDTH)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x)
        best, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        hidden = nn.functional.gelu(torch.einsum("btw,ewh->bteh", x, self.up))
        return torch.einsum("bteh,ehw->btw", gates[..., None] * hidden, self.down)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.experts = nn.Linear(WIDTH, 3 * WIDTH, bias=False), Experts()

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        x = x + nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return x + self.experts(self.experts_norm(x))


class Transformer(nn.Module):
    """One of `stages` parts. Its weights keep their names, so a checkpoint fits any other cut."""

    def __init__(self, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        torch.manual_seed(0)
        embedding, head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256, bias=False)
        blocks = [Block() for _ in range(LAYERS)]
        mine = range(stage * LAYERS // stages, (stage + 1) * LAYERS // stages)
        self.embedding = embedding if stage == 0 else nn.Identity()
        self.layers = nn.ModuleDict({str(index): blocks[index] for index in mine})
        self.head = head if stage == stages - 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x)


def batch_at(step: int) -> Tensor:
    """Rows of Python's own source, which depend on neither the layout nor a resume."""
    draws = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - LENGTH, (BATCH, 1), generator=draws)
    return TEXT[starts + torch.arange(LENGTH + 1)]


def loss_of(guesses: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(guesses.flatten(0, 1), targets.flatten())


def train(checkpoint: Path, stages: int, until: int, num_steps: int) -> None:
    """From the checkpoint, if there is one. FSDP2 shards each stage over its share of the ranks."""
    shards = dist.get_world_size() // stages
    mesh = init_device_mesh("cpu", (stages, shards), mesh_dim_names=("pipeline", "data"))
    index, shard = mesh.get_local_rank("pipeline"), mesh.get_local_rank("data")
    model = Transformer(index, stages)
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh["data"])
    stage = PipelineStage(model, index, stages, CPU, group=mesh.get_group("pipeline"))
    schedule = Schedule1F1B(stage, CHUNKS, loss_fn=loss_of)

    # FSDP2's tensors show how they are split. Only the pipeline has to be named.
    optimizer = tzopt.build(tzopt.loads(CONFIG), model, num_steps, split_over=mesh["pipeline"])
    start = 0
    if checkpoint.exists():
        start = tzopt.load_checkpoint(checkpoint, model, optimizer)["step"]

    for step in range(start, until):
        rows, losses = batch_at(step).chunk(shards)[shard], []
        optimizer.zero_grad()
        inputs = [rows[:, :-1]] if stage.is_first else []
        schedule.step(*inputs, target=rows[:, 1:] if stage.is_last else None, losses=losses)
        optimizer.step()
        if stage.is_last and shard == 0 and (step % 10 == 0 or step == until - 1):
            print(f"{stages} stages x {shards}, step {step}: loss {sum(losses) / CHUNKS:.3f}")
    tzopt.save_checkpoint(checkpoint, model, optimizer, {"step": max(start, until)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on two stages, and resume on four.")
    parser.add_argument("checkpoint", type=Path, help="the folder to save into and resume from")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    with process_group():
        train(arguments.checkpoint, 2, until=arguments.steps // 2, num_steps=arguments.steps)
        train(arguments.checkpoint, 4, until=arguments.steps, num_steps=arguments.steps)
