"""How the cost of `build` follows the size of the model and of the config."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torch import nn

import tzopt
from benchmarks.figures import Figure
from benchmarks.timing import Work, race


def ten_times_the_model() -> Iterator[Figure]:
    times = race(_building(towers=50), _building(towers=5), rounds=9, warmup=1)
    work = "`build`: 10,000 parameters, 100 rules, 1,000 tables"
    yield Figure(work, "a tenth of each", "cost", 12, "s", *times)


def _building(towers: int) -> Work:
    """A tower has 200 parameters, 20 tables, and a rule for each of the two kinds."""
    model, sparse, dense = nn.ModuleDict(), "", ""
    for number in range(towers):
        name = f"tower_{number}"
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(100))
        tables = nn.ModuleList(nn.Embedding(16, 8, sparse=True) for _ in range(20))
        model[name] = nn.ModuleDict({"layers": layers, "tables": tables})
        # Half of the patterns have no literal start, which is the slow case for matching.
        sparse += f'table_optimizers {{ regex_pattern: "{name}[.].*" lr: 0.1 }}\n'
        dense += f'part_optimizers {{ regex_pattern: ".*_{number}[.]layers[.].*" lr: 0.1 }}\n'
    config = tzopt.loads(
        f"sparse_optimizer {{ adagrad_optimizer {{ lr: 0.01 }} {sparse} }}"
        f"dense_optimizer {{ adamw_optimizer {{ lr: 0.01 }} {dense} }}"
    )
    return partial(tzopt.build, config, model)
