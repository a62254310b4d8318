"""Small runs on two ranks: with sharded state, under FSDP2, and with sharded tables.

Run as a script, with `tests/support` on the path, it writes a format's checkpoints into a folder.
Each format's were written by the commit that released it, and are never written again.
"""

import sys
from fractions import Fraction
from pathlib import Path

import dense
import ranks
import recommender
import torch
from torch import nn

import tzopt

STOP, END = 4, 8
SCHEDULE = "cosine_annealing_learning_rate { warmup_size: 2 warmup_learning_rate: 0.01 }"
CONFIGS = {
    "state_sharding": f"""num_steps: {END} dense_optimizer {{
        adamw_optimizer {{ lr: 0.05 weight_decay: 0.1 }} {SCHEDULE} no_decay {{}}
        part_optimizers {{ module: "decoder" adagrad_optimizer {{ lr: 0.1 }} }}
        ema {{ decay: 0.5 }} enable_state_sharding: true
    }}""",
    "fsdp": f"""num_steps: {END} gradient_accumulation_steps: 2
        grad_clipping {{ clipping_type: "norm" max_gradient: 0.5 }}
        dense_optimizer {{ adam_optimizer {{ lr: 0.05 }} {SCHEDULE} ema {{ decay: 0.5 }} }}""",
    "tables": recommender.config_text(
        f"""{recommender.SPARSE["rowwise_adagrad"]} {SCHEDULE}
        table_optimizers {{ table: "item" {recommender.SPARSE["adam"]} }}""",
        f"num_steps: {END}",
    ),
    # Format 1 has none of these settings.
    "master_weights": """gradient_accumulation_steps: 2 on_nonfinite: SKIP dense_optimizer {
        custom_optimizer { type: "ShrinkingSGD" lr: 0.05 }
        plateau_learning_rate { factor: 0.5 patience: 0 }
        part_optimizers { module: "norm" adam_optimizer { lr: 0.05 } }
        ema { decay: 0.9 ramp: RATIO buffers: true }
        half_precision: MASTER_WEIGHTS enable_state_sharding: true
    }""",
}
PLACEMENTS = {"user": "column_wise", "item": "table_wise", "tag": "data_parallel"}
EXTRA = {"batch": STOP, "seen": Fraction(1, 2)}


@tzopt.register_optimizer("ShrinkingSGD")
class ShrinkingSGD(torch.optim.Optimizer):
    """It counts its steps in an attribute."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                weight -= group["lr"] / self.count * weight.grad


def make_pair(name):
    config = tzopt.loads(CONFIGS[name])
    if name == "tables":
        model = recommender.make_model(config, PLACEMENTS)
        return model, tzopt.build(config, model)
    model = dense.make_model()
    if name == "master_weights":
        model.norm = nn.BatchNorm1d(5)
        model.encoder.bfloat16().register_forward_hook(lambda _, __, output: output.float())
    model = dense.wrap(model, "fsdp" if name == "fsdp" else "ddp")
    return model, tzopt.build(config, model)


def train(name, model, optimizer, steps):
    """The weights after these steps, and any averages."""
    if name == "tables":
        recommender.train(model, optimizer, recommender.make_batches(END)[steps])
        return recommender.weights_of(model)
    rank, size = ranks.rank_and_size()
    for batch in dense.make_batches(END)[steps]:
        loss = dense.loss_of(model, batch[rank::size])
        optimizer.zero_grad()
        if name == "master_weights":
            optimizer.scale(loss, weight=3 + rank).backward()
            optimizer.report(1.0)
        else:
            loss.backward()
        optimizer.step()
    weights = dense.weights_of(model)
    with optimizer.averaged_weights():
        return weights + dense.weights_of(model)


def record(name, folder):
    model, optimizer = make_pair(name)
    train(name, model, optimizer, slice(STOP))
    extra = EXTRA if name == "state_sharding" else {"batch": STOP}
    tzopt.save_checkpoint(folder / "checkpoint", model, optimizer, extra=extra)
    end = train(name, model, optimizer, slice(STOP, END))
    if ranks.rank_and_size()[0] == 0:
        torch.save(end, folder / "end.pt")


if __name__ == "__main__":
    pool = ranks.Pool(2)
    for name in sys.argv[2:] or CONFIGS:
        pool.run(record, name, Path(sys.argv[1], name).resolve())
    pool.close()
