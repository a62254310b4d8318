"""`grad_scaler` in TorchRec's train pipelines, which call `backward()` on the loss as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tzopt.model.hooks import Hook
from tzopt.model.wrappers import is_a
from tzopt.torch_internals import remove_hooks


class _ScalingHook(Hook):
    pass


class _PipelineLoss(Tensor):
    """What is computed from it has its class, so it is the whole loss that gets scaled."""

    scale_loss: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.backward:
            loss = cls.scale_loss(args[0].as_subclass(Tensor))
            return loss.backward(*args[1:], **kwargs or {})
        result = super().__torch_function__(function, types, args, kwargs)
        is_detached = isinstance(result, cls) and not result.as_subclass(Tensor).requires_grad
        return result.as_subclass(Tensor) if is_detached else result


def scale_in_pipelines(model: nn.Module, scale: Callable[[Tensor], Tensor]) -> None:
    """A pipeline gives the model one `Pipelineable` batch, and takes its first output for the loss.

    The backward pass of such a loss then starts from `scale(loss)`.
    """
    loss_class = type("Loss", (_PipelineLoss,), {"scale_loss": staticmethod(scale)})

    @torch.compiler.disable
    def after_forward(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if len(inputs) == 1 and is_a(inputs[0], "Pipelineable") and type(output) is tuple:
            loss, *others = output
            if isinstance(loss, Tensor) and loss.requires_grad:
                return loss.as_subclass(loss_class), *others
        return None

    remove_hooks(model, _ScalingHook)  # an earlier build's
    model.register_forward_hook(_ScalingHook(after_forward))


def as_plain_loss(loss: Tensor) -> Tensor:
    return loss.as_subclass(Tensor) if isinstance(loss, _PipelineLoss) else loss
