"""One step of a dense optimizer, on t5-small's shapes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

import torch
from torch import nn

import tzopt
from benchmarks.agreement import require_same_change
from benchmarks.figures import Figure
from benchmarks.memory import peak_figure, state_figure
from benchmarks.timing import race

_ATTENTION = [(512, 512)] * 4 + [(512,)]
_FEED_FORWARD = [(2048, 512), (512, 2048), (512,)]
Shapes = Sequence[tuple[int, ...]]
SHAPES: Shapes = [
    (32128, 512),
    *(_ATTENTION + _FEED_FORWARD) * 6,
    *(_ATTENTION * 2 + _FEED_FORWARD) * 6,
    *[(32, 8), (512,)] * 2,
]
_WEIGHTS = 60_506_624


def adamw() -> Iterator[Figure]:
    work = "AdamW step"
    model, ours = built("adamw_optimizer { lr: 0.001 weight_decay: 0.01 }")
    yield state_figure(work, ours, 2 * _WEIGHTS)
    twin = t5_small()
    fused = torch.optim.AdamW(twin, lr=0.001, weight_decay=0.01, fused=True)
    race(ours.step, fused.step, rounds=2, warmup=0)
    require_same_change(t5_small(), model, twin)
    # Where tensors lie in memory is worth 5% by itself, so here both sides step the same ones.
    fused = torch.optim.AdamW(model, lr=0.001, weight_decay=0.01, fused=True)
    fused.state.update(ours.state)
    times = race(ours.step, fused.step, rounds=63)
    yield Figure(work, "`AdamW(fused=True)`", "cost", 1.05, "s", *times)
    yield peak_figure(work, "`AdamW(fused=True)`", ours.step, fused.step)


def adafactor() -> Iterator[Figure]:
    from transformers.optimization import Adafactor

    work, peer = "Adafactor step", "transformers' `Adafactor`"
    model, ours = built("adafactor_optimizer { lr: 0.001 }")
    yield state_figure(work, ours, sum(map(sum, SHAPES)))
    twin = t5_small()
    theirs = Adafactor(twin, lr=0.001, scale_parameter=False, relative_step=False)
    race(ours.step, theirs.step, rounds=2, warmup=0)
    require_same_change(t5_small(), model, twin)
    yield Figure(work, peer, "speedup", 3, "s", *race(ours.step, theirs.step, rounds=9))
    yield peak_figure(work, peer, ours.step, theirs.step)


def adabelief() -> Iterator[Figure]:
    from benchmarks.optax_peer import OptaxAdaBelief

    work, peer = "AdaBelief step", "`optax.adabelief` under `jax.jit`"
    model, ours = built("adabelief_optimizer { lr: 0.001 }")
    yield state_figure(work, ours, 2 * _WEIGHTS)
    # Donating its buffers is not always the faster way for XLA on a CPU, so both ways run.
    ways = [OptaxAdaBelief(model, lr=0.001, donate=donate) for donate in (True, False)]
    steps = [way.step for way in ways]
    race(ours.step, *steps, rounds=2, warmup=0)
    for way in ways:
        require_same_change(t5_small(), model, way.weights())
    own, *others = race(ours.step, *steps, rounds=9, warmup=3)
    times, way = min(zip(others, ways, strict=True), key=lambda run: statistics.median(run[0]))
    yield Figure(work, peer, "speedup", 1.5, "s", own, times)
    yield peak_figure(work, peer, ours.step, way.extra_bytes())


def built(
    optimizer: str, shapes: Shapes = SHAPES
) -> tuple[nn.ParameterList, torch.optim.Optimizer]:
    model = t5_small(shapes)
    return model, tzopt.build(tzopt.loads(f"dense_optimizer {{ {optimizer} }}"), model)


def t5_small(shapes: Shapes = SHAPES) -> nn.ParameterList:
    """The same weights and gradients at each call."""
    torch.manual_seed(0)
    model = nn.ParameterList(torch.empty(shape).uniform_(-0.1, 0.1) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.empty_like(parameter).uniform_(-0.01, 0.01)
    return model
