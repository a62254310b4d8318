"""Seeing through DDP, DMP, FSDP2 and `torch.compile`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from tzopt import torch_internals
from tzopt.torch_internals import WRAPPED_ATTRIBUTES

_EMBEDDINGS = (
    *("Embedding", "EmbeddingBag"),
    *("ShardedEmbeddingCollection", "ShardedEmbeddingBagCollection"),
)
_PEFT_LAYER = re.compile(r"\b(base_layer|original_module|modules_to_save\.[^.]+)\.")


class Stages(nn.ModuleList):
    """Several parts of one model. `model/stages.py` makes it."""

    are_numbered = False

    def prefix_of(self, number: str) -> str:
        return f"{number}." if self.are_numbered else ""


def stages_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Stages) else [model]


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
        held = torch_internals.direct_parameters(self.module).items()
        return ((self.path + name, parameter) for name, parameter in held if parameter is not None)

    def as_written(self, name: str) -> tuple[str, nn.Module]:
        """A parameter's name and module, were there no PEFT, parametrization or pruning."""
        module, name = self.module, self._without_peft(name)
        if is_a(module, "ParametrizationList") and len(self.parents) > 1:
            return re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name), self.parents[-2]
        # torch's older hooks compute a plain attribute from such as `weight_orig`.
        stem = re.sub(r"_(orig|g|v)$", "", name)
        is_computed = isinstance(vars(module).get(stem.rpartition(".")[2]), Tensor)
        return stem if is_computed else name, module

    def _without_peft(self, name: str) -> str:
        if "base_model." not in name and not _PEFT_LAYER.search(name):
            return name
        kinds = (kind for parent in self.parents for kind in type(parent).__mro__)
        of_peft = {kind.__name__ for kind in kinds if kind.__module__.startswith("peft.")}
        if "PeftModel" in of_peft:
            name = name.replace("base_model." + "model." * ("BaseTuner" in of_peft), "", 1)
        return _PEFT_LAYER.sub("", name) if of_peft else name

    def buffers(self) -> Iterator[tuple[BufferSlot, str]]:
        """Those that it holds directly, and that are in its state dict."""
        for name in torch_internals.persistent_buffer_names(self.module):
            yield BufferSlot(self.module, name), self.path + name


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
        for name, child in torch_internals.direct_children(module).items():
            if child is not None and child not in parents:
                inner = path if name == wrapped else f"{path}{name}."
                inner = module.prefix_of(name) if isinstance(module, Stages) else inner
                yield from walk(Visit(child, inner, ranks, parents), is_leaf)


def unwrappings(model: nn.Module) -> list[nn.Module]:
    """The model, and what is inside each of DDP and `torch.compile`, which prefix its names."""
    inner = _wrapped_child(model)
    if inner is None or is_a(model, "DistributedModelParallel"):
        return [model]
    return [model, *unwrappings(getattr(model, inner))]


def plain_name(name: str) -> str:
    """For comparing names that were taken inside and outside wrappers.

    >>> plain_name("module.encoder._orig_mod.weight")
    'encoder.weight'
    """
    return ".".join(part for part in name.split(".") if part not in WRAPPED_ATTRIBUTES.values())


def embedding_names(model: nn.Module) -> set[str]:
    """The weights that have a row for each id, and those tied to them, by their plain names."""
    if isinstance(model, Stages):
        parts = ((model.prefix_of(str(index)), stage) for index, stage in enumerate(model))
        return {prefix + name for prefix, stage in parts for name in embedding_names(stage)}
    modules = [module for module in model.modules() if is_a(module, *_EMBEDDINGS)]
    weights = {id(weight) for module in modules for weight in module.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, weight in named if id(weight) in weights}


def is_a(module: object, *class_names: str) -> bool:
    """`isinstance` by name, for classes that are slow to import or may not be installed."""
    named = [cls for cls in type(module).__mro__ if cls.__name__ in class_names]
    return bool(named) and any(cls.__module__.startswith(("torch", "fbgemm")) for cls in named)


def _wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper holds the user's module."""
    names = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("torch"))
    return next((WRAPPED_ATTRIBUTES[name] for name in names if name in WRAPPED_ATTRIBUTES), None)


def reshard(fsdp_module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 shows gathered copies of its parameters."""
    fsdp_module.reshard()  # type: ignore[operator]
