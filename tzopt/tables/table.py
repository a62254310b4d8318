"""A model's tables as they really are: where each lives, and what looks it up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tzopt.plan.facts import TableFacts

Offset = tuple[int, int]


class Attachment(NamedTuple):
    """What `attach` knew of a table, which sharding would otherwise forget."""

    device: str
    requires_grad: bool
    weight: nn.Parameter | None
    """The unsharded one, unless holding on to it would cost memory."""

    @property
    def is_outdated(self) -> bool:
        return self.weight is not None and self.weight.requires_grad != self.requires_grad


class Piece(NamedTuple):
    """One shard of a table, on any rank."""

    offset: Offset
    size: tuple[int, int]
    rank: int


@dataclass(eq=False)
class Table:
    facts: TableFacts
    parameter: nn.Parameter
    modules: list[nn.Module] = field(default_factory=list)
    """The torch modules that look it up, if it is not in a kernel."""
    collection: nn.Module | None = None
    attachment: Attachment | None = None
    pieces: list[Piece] = field(default_factory=list)
    """Every rank's shards; none unless it is model-parallel."""
    ranks: ProcessGroup | None = None
    """Those over which it is sharded or replicated."""
    manager: nn.Module | None = None
    """With managed collisions, the module that hands out its rows."""

    @property
    def name(self) -> str:
        return self.facts.names[0]

    @property
    def is_split(self) -> bool:
        """Whether it is sharded over several ranks."""
        return bool(self.pieces) and self.world_size > 1

    @property
    def is_in_kernel(self) -> bool:
        """Whether TorchRec's sharding has put it into an FBGEMM module, replicated or not."""
        return not self.modules

    @property
    def world_size(self) -> int:
        return self.ranks.size() if self.ranks else 1


@dataclass(eq=False)
class Kernel:
    """An FBGEMM module on this rank, with the table, offset and features of each of its shards."""

    module: Any
    tables: list[Table]
    offsets: list[Offset]
    feature_counts: list[int]
    arguments: Mapping[str, Any]
    """What sharding was told for its tables."""
    optimizer: Any
    """Its part of TorchRec's `fused_optimizer`, unless it is data-parallel."""


class Shard(NamedTuple):
    """The live optimizer state of a table's shard. Row statistics have one column."""

    table: Table
    offset: Offset
    state: dict[str, Tensor]
