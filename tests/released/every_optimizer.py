"""One small run under every optimizer of format 1, with averaging and loss scaling.

Run as a script, it writes its checkpoints into a folder. Each format's were written by the commit
that released it, and are never written again.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import tzopt

DENSE = {
    "sgd": "sgd_optimizer { lr: 0.05 }",
    "dampened": "sgd_optimizer { lr: 0.05 dampening: 0.5 }",
    "adagrad": "adagrad_optimizer { lr: 0.05 initial_accumulator_value: 0.1 }",
    "adam": "adam_optimizer { lr: 0.05 amsgrad: true }",
    "adamw": "adamw_optimizer { lr: 0.05 weight_decay: 0.1 }",
    "adadelta": "adadelta_optimizer { lr: 0.5 }",
    "rmsprop": "rmsprop_optimizer { lr: 0.05 }",
    "adabelief": "adabelief_optimizer { lr: 0.05 }",
    "adafactor": "adafactor_optimizer { lr: 0.05 beta1: 0.9 }",
    "relative": "adafactor_optimizer { relative_step: true warmup_init: true } lr_scale: 1000",
    "custom": 'custom_optimizer { type: "NAdam" lr: 0.05 }',
}
SPARSE = (
    *("sgd", "adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam", "lamb"),
    *("partial_rowwise_lamb", "lars_sgd", "adadelta", "rmsprop"),
)
SCHEDULE = "cosine_annealing_learning_rate { warmup_size: 3 warmup_learning_rate: 0.01 }"
PARTS = [
    f'part_optimizers {{ module: "dense.{name}" {text} {"" if name == "relative" else SCHEDULE} }}'
    for name, text in DENSE.items()
]
TABLES = [
    f'table_optimizers {{ table: "tables.{name}" {name}_optimizer {{ lr: 0.05 }} }}'
    for name in SPARSE
]
CONFIG = f"""
    num_steps: 8
    dense_optimizer {{ {" ".join(PARTS)} ema {{ decay: 0.5 }} }}
    sparse_optimizer {{ {" ".join(TABLES)} {SCHEDULE} }}
    grad_scaler {{ init_scale: 64 growth_interval: 2 }}"""
STOP, END = 3, 7


def make_pair():
    start = torch.linspace(-1, 1, 6).view(3, 2)
    dense = nn.ParameterDict({name: start.clone() for name in DENSE})
    tables = {n: nn.Embedding.from_pretrained(start.clone(), False, sparse=True) for n in SPARSE}
    model = nn.ModuleDict({"dense": dense, "tables": nn.ModuleDict(tables)})
    return model, tzopt.build(tzopt.loads(CONFIG), model)


def train(model, optimizer, steps):
    """The weights, their averages and the loss scale after these steps."""
    for step in steps:
        rows = [table(torch.tensor([0, step % 3])) for table in model.tables.values()]
        loss = sum((part - step / 3).square().sum() for part in (*model.dense.values(), *rows))
        optimizer.zero_grad()
        optimizer.scale(loss).backward()
        optimizer.step()
    weights = torch.stack(list(model.state_dict().values()))
    with optimizer.averaged_weights():
        averages = torch.stack(list(model.state_dict().values()))
    return weights, averages, optimizer.scale(torch.ones(()))


if __name__ == "__main__":
    folder, (model, optimizer) = Path(sys.argv[1]), make_pair()
    train(model, optimizer, range(STOP))
    tzopt.save_checkpoint(folder / "checkpoint", model, optimizer)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, folder / "state.pt")
    torch.save(train(model, optimizer, range(STOP, END)), folder / "end.pt")
