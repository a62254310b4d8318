"""Seeing through DDP, DMP, FSDP2 and `torch.compile`, with the private names that this takes."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = {
    "DistributedModelParallel": "_dmp_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_EMBEDDINGS = (
    *("Embedding", "EmbeddingBag"),
    *("ShardedEmbeddingCollection", "ShardedEmbeddingBagCollection"),
)
NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


class BufferSlot(NamedTuple):
    """A module may replace its buffer, as `model.to` does, so we keep its place instead."""

    module: nn.Module
    attribute: str

    def get(self) -> Tensor:
        return self.module.get_buffer(self.attribute)

    def put_back(self, earlier: Tensor) -> None:
        """On the device of today's, in case the whole model has moved since."""
        setattr(self.module, self.attribute, earlier.to(self.get()))


class Visit(NamedTuple):
    module: nn.Module
    path: str = ""
    """As its author named it, with a final dot unless it is the model."""
    ranks: ProcessGroup | None = None
    """Those of the DDP around it."""
    parents: tuple[nn.Module, ...] = ()

    @property
    def label(self) -> str:
        return f"`{self.path.removesuffix('.')}`" if self.path else "the model"

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Those that it holds directly."""
        return ((self.path + n, p) for n, p in self.module._parameters.items() if p is not None)

    def buffers(self) -> Iterator[tuple[BufferSlot, str]]:
        """Those that it holds directly, and that are in its state dict."""
        module = self.module
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield BufferSlot(module, name), self.path + name


def walk(visit: Visit, is_leaf: Callable[[nn.Module], bool]) -> Iterator[Visit]:
    """Each module under each of its names, parents first."""
    module, path, ranks, parents = visit
    if is_a(module, "FSDPModule"):
        reshard(module)
    yield visit
    if isinstance(module, DistributedDataParallel):
        ranks = module.process_group
    if not is_leaf(module):
        wrapped, parents = _wrapped_child(module), (*parents, module)
        for name, child in module._modules.items():
            if child is not None and child not in parents:
                inner = path if name == wrapped else f"{path}{name}."
                yield from walk(Visit(child, inner, ranks, parents), is_leaf)


def unwrappings(model: nn.Module) -> list[nn.Module]:
    """The model, and what is inside each of DDP and `torch.compile`, which prefix its names."""
    inner = _wrapped_child(model)
    if inner is None or is_a(model, "DistributedModelParallel"):
        return [model]
    return [model, *unwrappings(getattr(model, inner))]


def innermost(model: nn.Module) -> nn.Module:
    while (inner := _wrapped_child(model)) is not None:
        model = getattr(model, inner)
    return model


def remove_hooks(module: nn.Module, kind: type) -> None:
    """Those of this class, from the module and from the parameters that it holds directly."""
    with_options = (module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs)
    on_tensors = (p._backward_hooks for p in module._parameters.values() if p is not None)
    for hooks in filter(None, (module._forward_pre_hooks, module._forward_hooks, *on_tensors)):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            for holder in (hooks, *with_options):
                holder.pop(key, None)


def plain_name(name: str) -> str:
    """For comparing names that were taken inside and outside wrappers.

    >>> plain_name("module.encoder._orig_mod.weight")
    'encoder.weight'
    """
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS.values())


def embedding_names(model: nn.Module) -> set[str]:
    """The weights that have a row for each id, and those tied to them, by their plain names."""
    modules = [module for module in model.modules() if is_a(module, *_EMBEDDINGS)]
    weights = {id(weight) for module in modules for weight in module.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, weight in named if id(weight) in weights}


def is_a(module: object, *class_names: str) -> bool:
    """`isinstance` by name, for classes that are slow to import or may not be installed."""
    return any(
        cls.__name__ in class_names and cls.__module__.startswith(("torch", "fbgemm"))
        for cls in type(module).__mro__
    )


def _wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper holds the user's module."""
    names = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("torch"))
    return next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)


def ranks_of_active_ddp() -> ProcessGroup | None:
    """Inside a forward pass, those of the DDP around it, which a host may have added unseen."""
    active = DistributedDataParallel._get_active_ddp_module()
    return None if active is None else active.process_group


def every_ddp() -> list[DistributedDataParallel]:
    """A host may wrap the model after `build`, or hand `build` what is inside the wrapper.

    Nothing leads from a module to its wrapper, so then we look through all objects.
    """
    gc.collect()  # a wrapper of an earlier run would be found on some ranks only
    every = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    return [wrapper for wrapper in every if hasattr(wrapper, "reducer")]


def averaged_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    named = wrapper.module.named_parameters()
    return [parameter for name, parameter in named if name not in wrapper.parameters_to_ignore]


def reshard(fsdp_module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 shows gathered copies of its parameters."""
    fsdp_module.reshard()  # type: ignore[operator]
