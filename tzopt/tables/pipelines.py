"""`grad_scaler` in TorchRec's train pipelines, which call `backward()` on the loss as it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.model.wrappers import is_a, remove_hooks
from tzopt.tables import internals
from tzopt.tables.hooks import Hook


class _ScalingHook(Hook):
    pass


def scale_in_pipelines(model: nn.Module, scale: Callable[[Tensor], Tensor]) -> None:
    """`scale` gets the gradient of each loss that `model` returns to a pipeline."""

    @torch.compiler.disable
    def after_forward(module: nn.Module, _: Any, output: Any) -> None:
        loss = output[0] if isinstance(output, tuple) and output else None
        if isinstance(loss, Tensor) and loss.requires_grad and _is_run_by_pipeline(module):
            loss.register_hook(scale)

    remove_hooks(model, _ScalingHook)  # an earlier build's
    model.register_forward_hook(_ScalingHook(after_forward))


def _is_run_by_pipeline(model: nn.Module) -> bool:
    """Only then is its first output surely the whole loss. Nothing but the stack can tell."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if "pipeline" in frame.f_code.co_filename else None
        if is_a(caller, "TrainPipeline"):
            return internals.pipeline_runs(caller, model)
    return False
