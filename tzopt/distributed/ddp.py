"""Finding a model's DDP wrappers, and averaging the gradients that they have not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from tzopt.distributed.ranks import has_ranks
from tzopt.model.batches import Flat, batches, upload, wide_dtype
from tzopt.model.hooks import Hook
from tzopt.model.tensors import is_dtensor
from tzopt.torch_internals import active_ddp

_MOST_IN_A_MESSAGE = 2**26


class DdpFinder:
    """A host may wrap the model after `build`, or hand `build` what is inside the wrapper.

    Nothing leads from a module to its wrapper, but in a forward pass torch tells which is running.
    So until the first such pass, every module has a hook that asks.
    """

    def __init__(self, model: nn.Module, inside: Sequence[DistributedDataParallel]) -> None:
        self.wrappers = list(inside)
        self._model, self._has_seen_a_pass = model, False
        self._hooks: list[RemovableHandle] = []
        if not self.wrappers:
            self.start_looking()

    def keeps_looking(self) -> bool:
        """Call at each step, until it returns False."""
        if not (self._hooks or self.wrappers):
            self.start_looking()  # the process group may be newer than the optimizer
        elif self._has_seen_a_pass:
            while self._hooks:
                self._hooks.pop().remove()
        return bool(self._hooks)

    def start_looking(self) -> None:
        """Also after a change of the model, for which a program may have wrapped it anew."""
        if has_ranks() and not (self._hooks or all(map(is_dtensor, self._model.parameters()))):
            self._has_seen_a_pass = False
            modules = (
                m for m in self._model.modules() if not isinstance(m, torch.jit.ScriptModule)
            )
            self._hooks = [module.register_forward_pre_hook(Hook(self._look)) for module in modules]

    def _look(self, *_: Any) -> None:
        self._has_seen_a_pass = self._has_seen_a_pass or torch.is_grad_enabled()
        wrapper = active_ddp()
        if wrapper is not None and not any(wrapper is known for known in self.wrappers):
            others = [known for known in self.wrappers if known.module is not wrapper.module]
            self.wrappers = [*others, wrapper]

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no working hooks, and starts again."""
        return vars(self) | {"_hooks": []}


def averaged_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    named = wrapper.module.named_parameters()
    return [parameter for name, parameter in named if name not in wrapper.parameters_to_ignore]


def average_gradients(
    gradients: dict[Tensor, Tensor], parameters: Sequence[Tensor], ranks: dist.ProcessGroup
) -> None:
    """Replace these parameters' gradients by their mean over the ranks, in fp32 at least."""
    for batch in batches(parameters, _MOST_IN_A_MESSAGE):
        dtype = wide_dtype(batch[0])
        # A parameter that no rank has a gradient for must get none, or it would decay.
        has_any = upload([p in gradients for p in batch], batch[0].device, dtype)
        mine = [torch.zeros_like(p, dtype=dtype).add_(gradients.pop(p, 0)) for p in batch]
        flat = Flat([*mine, has_any])
        dist.all_reduce(flat.values.div_(ranks.size()), group=ranks)
        *means, shares = flat.views
        for parameter, mean, share in zip(batch, means, shares.tolist(), strict=True):
            if share:
                gradients[parameter] = mean
