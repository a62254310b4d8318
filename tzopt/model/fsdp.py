"""The gradients that FSDP2 holds back under `set_requires_gradient_sync(False)`.

They are in no `.grad`, and only its private names lead to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def holds_gradients(modules: Sequence[Any]) -> bool:
    return any(
        group._partial_reduce_output is not None or any(map(_holds, group.fsdp_params))
        for group in _groups(modules)
    )


def reduce_gradients(modules: Sequence[Any]) -> None:
    """Do what the end of a synchronised backward pass would, which leaves them in `.grad`."""
    groups = _groups(modules)
    if any(group._partial_reduce_output is not None for group in groups):
        raise RuntimeError(
            "an update is due, but FSDP has not all-reduced its gradients: call "
            "`set_requires_all_reduce(True)` before the last backward pass of a window"
        )
    flags = [(group.reduce_grads, group.all_reduce_grads) for group in groups]
    states = {id(s._state_ctx): s for s in (module._get_fsdp_state() for module in modules)}
    for group in groups:
        group.reduce_grads = group.all_reduce_grads = True
    for state in states.values():
        was_last, state._state_ctx.is_last_backward = state._state_ctx.is_last_backward, True
        state._root_post_backward_final_callback()
        state._state_ctx.is_last_backward = was_last
    for group, own in zip(groups, flags, strict=True):
        group.reduce_grads, group.all_reduce_grads = own


def drop_gradients(modules: Sequence[Any]) -> None:
    for group in _groups(modules):
        group._partial_reduce_output = None
        for parameter in filter(_holds, group.fsdp_params):
            parameter.unsharded_accumulated_grad = parameter._unsharded_param.grad = None


def _holds(parameter: Any) -> bool:
    unsharded = getattr(parameter, "_unsharded_param", None)
    has_plain = unsharded is not None and unsharded.grad is not None
    return has_plain or parameter.unsharded_accumulated_grad is not None


def _groups(modules: Sequence[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (module._get_fsdp_state() for module in modules):
        several = getattr(state, "_fsdp_param_groups", None)  # an older torch has one at most
        groups += [state._fsdp_param_group] if several is None else several
    return list(filter(None, groups))
