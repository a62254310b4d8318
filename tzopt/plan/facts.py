"""What planning needs to know about a model, with no tensor in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tzopt.catalog.dense import HALVES
from tzopt.catalog.optimizer import Shape
from tzopt.resolve.name_index import Traits
from tzopt.resolve.rule import Rule

Placement = Literal["unsharded", "data_parallel", "sharded"]


class ParameterFacts(NamedTuple):
    names: tuple[str, ...]
    """More than one for a tied weight, the first-registered first."""
    shape: Shape
    dtype: str = "torch.float32"
    itemsize: int = 4
    device: str = "cpu"
    is_plain: bool = True
    """Contiguous and of a real floating type, as fused kernels assume."""
    is_distributed: bool = False
    is_quantized: bool = False
    lacks_kernels: tuple[str, ...] = ()
    """The optimizer classes that this torch cannot fuse on its device."""

    @property
    def is_half(self) -> bool:
        return self.dtype in HALVES

    def as_optimized(self, updates_in_fp32: bool) -> ParameterFacts:
        """Those of the tensor that its optimizer sees."""
        if updates_in_fp32 and self.is_half:
            return self._replace(dtype="torch.float32", itemsize=4)
        return self


@dataclass(frozen=True)
class TableFacts:
    names: tuple[str, ...]
    """What rules select it by."""
    parameter: str
    """Its weight's name in the model. Two collections may each have a table of one name."""
    shape: Shape
    itemsize: int = 4
    device: str = "cpu"
    placement: Placement = "unsharded"
    column_shards: int = 1
    trainable: bool = True
    needs_kernel: str | None = None
    """Why only the fused kernel can update it, if that is so."""
    is_off_device: bool = False
    """Whether the planner has put it in host memory, with a cache or without."""
    paths: tuple[str, ...] = ()
    """Its dotted names, which `table` takes too: `users.t` and `users.embedding_bags.t`."""


def sharded_table(name: str, device: str) -> TableFacts:
    """To plan for a rule where there is no model."""
    return TableFacts((name,), name, (0, 0), device=device, placement="sharded")


class SelfUpdating(NamedTuple):
    """Parameters that an optimizer of their own updates in the backward pass."""

    label: str
    parameters: tuple[str, ...]
    tables: tuple[str, ...] = ()


class StageFacts(NamedTuple):
    traits: Mapping[str, Traits]
    """Under each name of each parameter, trainable or not, in the model's order."""
    is_here: bool = True


@dataclass(frozen=True)
class ModelFacts:
    parameters: Sequence[ParameterFacts] = ()
    """The dense parameters that require a gradient."""
    tables: Sequence[TableFacts] = ()
    untrainable: Sequence[str] = ()
    measure_plugin_state: Callable[[Rule, Rule, ParameterFacts], int | None] | None = None
    """The bytes for a parameter, under an instance made from one rule and in a group of another."""
    buffers: Sequence[ParameterFacts] = ()
    """Those that `ema.buffers` would average."""
    renormalised: Sequence[str] = ()
    """The weights of embeddings with `max_norm`, which a lookup changes."""
    self_updating: Sequence[SelfUpdating] = ()
    stages: Sequence[StageFacts] = ()
    """One, or in a pipeline those of every rank."""
    redrawn: Sequence[str] = ()
    """Sharded managed-collision tables, whose evicted rows TorchRec draws anew."""

    @cached_property
    def traits(self) -> dict[str, Traits]:
        return {name: traits for stage in self.stages for name, traits in stage.traits.items()}
