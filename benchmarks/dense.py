"""One step of a dense optimizer, on t5-small's shapes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

import tzopt
from benchmarks.agreement import require_same_change, unguarded
from benchmarks.figures import Figure
from benchmarks.memory import peak_figure, state_figure
from benchmarks.timing import Work, race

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


def guarded_adamw() -> Iterator[Figure]:
    """The default, which skips a gradient that is not finite."""
    clipping = 'grad_clipping { clipping_type: "norm" max_gradient: 1 }'
    for rest, work, peer in (
        ("", "AdamW step with its guard", "a norm, a test and `AdamW(fused=True)`"),
        (clipping, "The same with clipping", "`clip_grad_norm_`, a test and `AdamW(fused=True)`"),
    ):
        config = tzopt.loads(f"dense_optimizer {{ adamw_optimizer {{ lr: 0.001 }} }} {rest}")
        ours, twin = tzopt.build(config, model := t5_small()), t5_small()
        race(ours.step, _guarded_by_hand(twin, bool(rest)), rounds=2, warmup=0)
        require_same_change(t5_small(), model, twin)
        theirs = _guarded_by_hand(model, bool(rest), ours.state)
        yield Figure(work, peer, "cost", 1.05, "s", *race(ours.step, theirs, rounds=31))


def _guarded_by_hand(model: nn.ParameterList, clips: bool, state: Any = ()) -> Work:
    fused = torch.optim.AdamW(model, lr=0.001, weight_decay=0, fused=True)
    fused.state.update(state)
    gradients = [weight.grad for weight in model]

    def step() -> None:
        norm = nn.utils.clip_grad_norm_(model, 1.0) if clips else nn.utils.get_total_norm(gradients)
        if norm.isfinite():
            fused.step()

    return step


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
    return model, tzopt.build(unguarded(f"dense_optimizer {{ {optimizer} }}"), model)


def t5_small(shapes: Shapes = SHAPES) -> nn.ParameterList:
    """The same weights and gradients at each call."""
    torch.manual_seed(0)
    model = nn.ParameterList(torch.empty(shape).uniform_(-0.1, 0.1) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.empty_like(parameter).uniform_(-0.01, 0.01)
    return model
