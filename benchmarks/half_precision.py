"""How far two layers of a pretrained bf16 model move under each `half_precision`, beside fp32.

It downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import copy
import inspect
import statistics
import time
from pathlib import Path

import torch
import transformers

import tzopt

MODEL, LAYERS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 20
CONFIG = "dense_optimizer {{ adamw_optimizer {{ lr: 1e-5 }} half_precision: {} }}"


def train(model: torch.nn.Module, mode: str, batches: torch.Tensor) -> dict[str, torch.Tensor]:
    """The move of the trained weights, or of their fp32 copies where there are any."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    start = torch.cat([p.detach().float().flatten() for p in trained.values()])
    optimizer, seconds = tzopt.build(tzopt.loads(CONFIG.format(mode)), model), []
    for ids in batches:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        began = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    state = optimizer.state_dict()["state"]
    ends = (state[name].get("tzopt_master", p.detach()) for name, p in trained.items())
    return {
        "move": torch.cat([end.float().flatten() for end in ends]) - start,
        "seconds": torch.tensor(statistics.median(seconds)),
        "bytes": torch.tensor(optimizer.plan.state_bytes / len(start)),
    }


def main() -> None:
    half = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    half.model.layers = half.model.layers[:LAYERS]
    half.requires_grad_(False).model.layers.requires_grad_(True)
    text = Path(inspect.getfile(torch.optim.Adam)).read_text()
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    batches = ids[0, : STEPS * 64].view(STEPS, 1, 64)

    full = train(copy.deepcopy(half).float(), "NATIVE", batches)
    distance, direction = full["move"].abs().mean(), full["move"].sign()
    print("| Mode | Unmoved | Mean move | Along fp32's | State bytes | Step time |")
    for mode in ("NATIVE", "MASTER_WEIGHTS", "STOCHASTIC"):
        run = train(copy.deepcopy(half), mode, batches)
        move = run["move"]
        print(
            f"| {mode} | {(move == 0).float().mean():.1%} | {move.abs().mean() / distance:.3f} "
            f"| {(move * direction).mean() / distance:.3f} | {run['bytes']:.0f} "
            f"| {run['seconds'] / full['seconds']:.1f} |"
        )


if __name__ == "__main__":
    main()
