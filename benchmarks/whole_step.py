"""The work around torch's fused AdamW: rules, schedules, accumulation and half precision."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import tzopt
from benchmarks.agreement import require_same_change, require_same_change_on_average, unguarded
from benchmarks.figures import Figure
from benchmarks.timing import race

_ADAMW = "adamw_optimizer { lr: 0.001 weight_decay: 0.01 }"
_UPDATES = 10_000
_COSINE = f"cosine_annealing_learning_rate {{ T_max: {_UPDATES} }}"
_WINDOW = 4


def many_rules() -> Iterator[Figure]:
    rates = [0.001 * 0.98**block for block in range(100)]
    rules = " ".join(f'part_optimizers {{ module: "{n}" lr: {lr} }}' for n, lr in enumerate(rates))
    start, model, twin = (_blocks(100) for _ in range(3))
    ours = tzopt.build(unguarded(f"dense_optimizer {{ {_ADAMW} {_COSINE} {rules} }}"), model)
    groups = [{"params": b.parameters(), "lr": lr} for b, lr in zip(twin, rates, strict=True)]
    theirs = _ScheduledAdamW(groups)
    race(ours.step, theirs.step, rounds=3, warmup=0)
    require_same_change(start.parameters(), model.parameters(), twin.parameters())
    work, peer = "100 rules over 400 small tensors", "fused AdamW with 100 groups, and a scheduler"
    yield Figure(work, peer, "cost", 1.0, "s", *race(ours.step, theirs.step, rounds=201))


def small_model() -> Iterator[Figure]:
    start, model, twin = (_blocks(2) for _ in range(3))
    ours = tzopt.build(unguarded(f"dense_optimizer {{ {_ADAMW} {_COSINE} }}"), model)
    theirs = _ScheduledAdamW([{"params": twin.parameters()}])
    race(ours.step, theirs.step, rounds=3, warmup=0)
    require_same_change(start.parameters(), model.parameters(), twin.parameters())
    work, peer = "A step of an 8-tensor model", "fused AdamW and a scheduler"
    yield Figure(work, peer, "cost", 1.1, "s", *race(ours.step, theirs.step, rounds=2001))


def accumulation() -> Iterator[Figure]:
    start, model, twin = (_layers(16) for _ in range(3))
    config = unguarded(f"dense_optimizer {{ {_ADAMW} }} gradient_accumulation_steps: {_WINDOW}")
    optimizer, by_hand = tzopt.build(config, model), _adamw(twin.parameters())
    micro_batches = torch.randn(_WINDOW, 8, 1024)

    def ours() -> None:
        for batch in micro_batches:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def theirs() -> None:
        for batch in micro_batches:
            (twin(batch).square().mean() / _WINDOW).backward()
        by_hand.step()
        by_hand.zero_grad()

    race(ours, theirs, rounds=2, warmup=0)
    require_same_change(start.parameters(), model.parameters(), twin.parameters())
    work, peer = "4 micro-batches with their backward passes", "accumulating in `.grad`"
    yield Figure(work, peer, "cost", 1.1, "s", *race(ours, theirs, rounds=21))


def master_weights() -> Iterator[Figure]:
    start, model, twin = (_with_gradients(_layers(24).bfloat16()) for _ in range(3))
    clipping = 'grad_clipping { clipping_type: "norm" max_gradient: 1 }'
    config = unguarded(f"dense_optimizer {{ {_ADAMW} half_precision: MASTER_WEIGHTS }}{clipping}")
    ours, halves = tzopt.build(config, model), list(twin.parameters())
    copies = [half.detach().float() for half in halves]
    for copy in copies:
        copy.grad = torch.empty_like(copy)
    by_hand = _adamw(copies)

    @torch.no_grad()
    def theirs() -> None:
        torch._foreach_copy_([copy.grad for copy in copies], [half.grad for half in halves])
        nn.utils.clip_grad_norm_(copies, 1.0, foreach=True)
        by_hand.step()
        torch._foreach_copy_(halves, copies)

    race(ours.step, theirs, rounds=2, warmup=0)
    masters = (entry["tzopt_master"] for entry in ours.state_dict()["state"].values())
    require_same_change((half.float() for half in start.parameters()), masters, copies)
    work, peer = "bf16 with MASTER_WEIGHTS and clipping", "fp32 copies and fused AdamW"
    yield Figure(work, peer, "cost", 1.0, "s", *race(ours.step, theirs, rounds=31))


def stochastic() -> Iterator[Figure]:
    model, twin = (_layers(24).bfloat16() for _ in range(2))
    _with_gradients(model)
    for weight, half in zip(twin.float().parameters(), model.parameters(), strict=True):
        weight.grad = half.grad.float()
    config = unguarded(f"dense_optimizer {{ {_ADAMW} half_precision: STOCHASTIC }}")
    ours, theirs = tzopt.build(config, model), _adamw(twin.parameters())
    start = [weight.detach().clone() for weight in twin.parameters()]
    race(ours.step, theirs.step, rounds=3, warmup=0)
    require_same_change_on_average(start, model.parameters(), twin.parameters())
    work, peer = "STOCHASTIC AdamW in bf16", "fused AdamW in fp32"
    yield Figure(work, peer, "cost", 4.0, "s", *race(ours.step, theirs.step, rounds=31))


class _ScheduledAdamW:
    def __init__(self, groups: list[dict[str, object]]) -> None:
        self._optimizer = _adamw(groups)
        self._scheduler = CosineAnnealingLR(self._optimizer, _UPDATES)

    def step(self) -> None:
        self._optimizer.step()
        self._scheduler.step()


def _adamw(params: torch.optim.optimizer.ParamsT) -> torch.optim.AdamW:
    return torch.optim.AdamW(params, lr=0.001, weight_decay=0.01, fused=True)


def _blocks(count: int) -> nn.Module:
    """Of four small tensors each. They have the same weights and gradients at each call."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)) for _ in range(count))
    return _with_gradients(nn.Sequential(*blocks))


def _layers(count: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(count)))
    for weight in model.parameters():
        nn.init.normal_(weight, std=1024**-0.5)  # so that gradients neither vanish nor explode
    return model


def _with_gradients(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).uniform_(-0.01, 0.01)
    return model
