"""What planning needs to know about a model, with no tensor in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tzopt.plan.catalog import Shape

Placement = Literal["unsharded", "data_parallel", "sharded"]


@dataclass(frozen=True)
class ParameterFacts:
    names: tuple[str, ...]
    """More than one for a tied weight, the first-registered first."""
    shape: Shape
    itemsize: int = 4
    device: str = "cpu"
    in_norm: bool = False
    is_plain: bool = True
    """Contiguous and of a real floating type, as fused kernels assume."""
    is_distributed: bool = False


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
