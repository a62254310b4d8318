"""Where Muon finds the matrices in a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tzopt.catalog.optimizer import Settings, Shape

KINDS = ("stack", "convolution", "transposed convolution")


class TensorKind(NamedTuple):
    """What a tensor of three or more dimensions is. Its fields are options of its group."""

    tensor_kind: str = "stack"
    convolution_groups: int | None = None
    """Those of a transposed convolution, which decide where its output channels lie."""

    def __str__(self) -> str:
        groups = self.convolution_groups or 1
        return self.tensor_kind + (f" in {groups} groups" if groups > 1 else "")

    @classmethod
    def of(cls, options: Settings) -> TensorKind:
        return cls(options.get("tensor_kind") or "stack", options.get("convolution_groups"))

    def matrices(self, shape: Shape) -> Shape:
        """The axes of the stack, if it is one, and then the rows and the columns.

        >>> [TensorKind(kind).matrices((4, 6, 3)) for kind in KINDS]
        [(4, 6, 3), (4, 18), (6, 12)]
        """
        if self.tensor_kind == "stack" or len(shape) <= 2:
            return tuple(shape)
        if self.tensor_kind == "convolution":
            return shape[0], math.prod(shape[1:])
        groups = self.convolution_groups or 1
        return shape[1] * groups, shape[0] // groups * math.prod(shape[2:])


def block_rows(rows: int, proportions: Sequence[int] | None) -> list[int]:
    """Rounded down, so they add up to `rows` only if it can be split in these proportions."""
    total = sum(proportions or ())
    return [rows * share // total for share in proportions or ()] if total else [rows]


def neurons_shape(shape: Shape, options: Settings) -> Shape:
    """One value for each row of each block, or for each column where those are more."""
    *stack, rows, columns = TensorKind.of(options).matrices(shape)
    return *stack, sum(max(own, columns) for own in block_rows(rows, options.get("row_blocks")))
