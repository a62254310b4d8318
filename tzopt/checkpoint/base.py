"""The base of `tzopt.Optimizer`, through which checkpoints and hosts get at its inside."""

from __future__ import annotations

import torch

from tzopt.checkpoint.aliasing import HeldStates
from tzopt.checkpoint.background import BackgroundSave
from tzopt.step.runner import StepRunner


class RunnerOptimizer(torch.optim.Optimizer):
    _runner: StepRunner
    _held_states: HeldStates
    _background: BackgroundSave


def runner_of(optimizer: object) -> StepRunner:
    return _ours(optimizer)._runner  # noqa: SLF001 - of this module's own class


def held_states_of(optimizer: object) -> HeldStates:
    return _ours(optimizer)._held_states  # noqa: SLF001


def background_save_of(optimizer: object) -> BackgroundSave:
    return _ours(optimizer)._background  # noqa: SLF001


def _ours(optimizer: object) -> RunnerOptimizer:
    if not isinstance(optimizer, RunnerOptimizer):
        kind = type(optimizer).__name__
        raise TypeError(f"expected the optimizer that `tzopt.build` returned, not a {kind}")
    return optimizer
