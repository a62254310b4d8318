"""Lion, LAMB, Muon and FTRL beside their usual implementations, and `compile: true`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.agreement import require_same_change
from benchmarks.dense import SHAPES, built, t5_small
from benchmarks.figures import Figure
from benchmarks.timing import Work, race

_LION = "lion_optimizer { lr: 0.0001 weight_decay: 0.01 }"
_MUON = "muon_optimizer { lr: 0.01 weight_decay: 0.1 }"
_ADABELIEF = "adabelief_optimizer { lr: 0.001 }"
_MATRICES = [shape for shape in SHAPES[1:9] if len(shape) == 2]  # of the first encoder block
_EXPERTS = [(64, 128, 256)]
_FTRL_RATE, _FTRL_START, _L1, _L2 = 0.01, 0.1, 0.001, 0.001


def lion() -> Iterator[Figure]:
    from lion_pytorch import Lion

    twin = t5_small()
    theirs = Lion(twin, lr=0.0001, weight_decay=0.01)
    yield Figure("Lion step", "lion-pytorch", "cost", 0.5, "s", *_race(_LION, twin, theirs.step))


def lamb() -> Iterator[Figure]:
    timms = partial(_timms_lamb(), lr=0.001, weight_decay=0.01, max_grad_norm=None)
    model, ours = built("lamb_optimizer { lr: 0.001 weight_decay: 0.01 }")
    # In fp32, the norm that timm takes of the embedding is itself off by a thousandth.
    exact = t5_small().double()
    race(ours.step, timms(exact).step, rounds=2, warmup=0)
    require_same_change(t5_small(), model, exact.float())
    times = race(ours.step, timms(t5_small()).step, rounds=11, warmup=1)
    yield Figure("LAMB step", "timm's `Lamb`", "cost", 0.5, "s", *times)


def muon() -> Iterator[Figure]:
    twin = t5_small(_MATRICES)
    theirs = torch.optim.Muon(twin, lr=0.01, weight_decay=0.1)
    model, ours = built(_MUON, _MATRICES)
    race(ours.step, theirs.step, rounds=2, warmup=0)
    # Both sides iterate in bf16.
    require_same_change(t5_small(_MATRICES), model, twin, torch.finfo(torch.bfloat16).eps)
    times = race(ours.step, theirs.step, rounds=11, warmup=1)
    yield Figure("Muon step", "torch's `Muon`", "cost", 1.0, "s", *times)


def muon_on_experts() -> Iterator[Figure]:
    (start,), (stack,) = t5_small(_EXPERTS), t5_small(_EXPERTS)
    twin = [nn.Parameter(expert) for expert in stack.detach()]
    for expert, gradient in zip(twin, stack.grad, strict=True):
        expert.grad = gradient
    theirs = torch.optim.Muon(twin, lr=0.01, weight_decay=0.1)
    model, ours = built(_MUON, _EXPERTS)
    race(ours.step, theirs.step, rounds=2, warmup=0)
    require_same_change(start, model[0], twin, torch.finfo(torch.bfloat16).eps)
    times = race(ours.step, theirs.step, rounds=7, warmup=0)
    work = "Muon on a stack of 64 experts"
    yield Figure(work, "torch's `Muon` on each", "cost", 0.7, "s", *times)


def ftrl() -> Iterator[Figure]:
    twin = t5_small()
    state = [(torch.full_like(w, _FTRL_START), torch.zeros_like(w)) for w in twin]
    fields = (
        f"lr: {_FTRL_RATE} initial_accumulator_value: {_FTRL_START} l1_reg: {_L1} l2_reg: {_L2}"
    )
    times = _race(f"ftrl_optimizer {{ {fields} }}", twin, partial(_plain_ftrl, twin, state))
    yield Figure("FTRL step", "a plain loop", "cost", 0.5, "s", *times)


def compiled() -> Iterator[Figure]:
    adamw = torch.optim.AdamW(t5_small(), fused=True)
    for name, optimizer, goal in ("AdaBelief", _ADABELIEF, 1.35), ("Lion", _LION, 1.0):
        # The peer has another formula, so the check is against the same one, uncompiled.
        (model, ours), (twin, uncompiled) = built(f"{optimizer} compile: true"), built(optimizer)
        race(ours.step, uncompiled.step, rounds=2, warmup=0)
        require_same_change(t5_small(), model, twin)
        times = race(ours.step, adamw.step, rounds=31)
        yield Figure(f"{name} step, compiled", "`AdamW(fused=True)`", "cost", goal, "s", *times)


def _timms_lamb() -> Any:
    """Without timm's own `__init__`, which imports torchvision."""
    for package in "timm", "timm.optim":
        if (spec := importlib.util.find_spec(package)) is None:
            raise ModuleNotFoundError("the row `lamb` needs timm, which `make bench` installs")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module("timm.optim.lamb").Lamb


def _race(optimizer: str, twin: nn.ParameterList, theirs: Work) -> list[list[float]]:
    model, ours = built(optimizer)
    race(ours.step, theirs, rounds=2, warmup=0)
    require_same_change(t5_small(), model, twin)
    return race(ours.step, theirs, rounds=11, warmup=1)


@torch.no_grad()
def _plain_ftrl(weights: nn.ParameterList, state: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for w, (n, z) in zip(weights, state, strict=True):
        before = n.sqrt()
        n.addcmul_(w.grad, w.grad)
        after = n.sqrt()
        z += w.grad - (after - before) / _FTRL_RATE * w
        w.copy_((z.clamp(-_L1, _L1) - z) / (after / _FTRL_RATE + _L2))
