"""Reading and writing the rows of shards that have one width, wherever they lie in one buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tzopt.model.batches import upload


class RowStorage:
    """It numbers the shards' rows end to end.

    In a kernel's buffer, shards of other widths may lie between them, so that not every row starts
    at a multiple of its width. So the buffer is seen as a matrix of cells, several to a row.
    """

    def __init__(self, shards: Sequence[Tensor]) -> None:
        first, last = shards[0], shards[-1]
        self.width = first.shape[1]
        self.bounds = [*accumulate(map(len, shards), initial=0)]
        self.rows = self.bounds[-1]
        self.cells, self._shifts = first, None
        """A lone table is itself, and so follows a move of the model."""
        if len(shards) == 1:
            return
        starts = [shard.storage_offset() - first.storage_offset() for shard in shards]
        cell = math.gcd(self.width, *starts)
        self.cells = first.as_strided(((starts[-1] + last.numel()) // cell, cell), (cell, 1))
        self._inner_bounds = upload(self.bounds[1:-1], first.device)
        firsts = zip(starts, self.bounds, strict=False)
        if any(shifts := [(start - row * self.width) // cell for start, row in firsts]):
            self._shifts = upload(shifts, first.device)

    def by_row(self, of_shards: list[Any], ids: Tensor, dtype: torch.dtype = torch.int64) -> Any:
        """Each row's shard's value, as a column; or just the value, where all have the same."""
        if len(set(of_shards)) == 1:
            return of_shards[0]
        return upload(of_shards, ids.device, dtype)[self._shard_of(ids), None]

    def cells_of(self, ids: Tensor) -> Tensor:
        """The indices in `cells` of these rows, one row after the other."""
        if self._shifts is None:
            return ids
        count = self.width // self.cells.shape[1]
        first = self._shifts.index_select(0, self._shard_of(ids)).add_(ids, alpha=count)
        if count == 1:
            return first
        return (first[:, None] + torch.arange(count, device=ids.device)).flatten()

    def read(self, ids: Tensor, instead: Tensor | None = None) -> Tensor:
        """These rows; or their like in a flat tensor that is laid out as the whole buffer is."""
        cells = self.cells
        if instead is not None:
            cells = instead.narrow(0, int(cells.storage_offset()), cells.numel()).view_as(cells)
        return cells.index_select(0, self.cells_of(ids)).view(-1, self.width)

    def _shard_of(self, ids: Tensor) -> Tensor:
        return torch.bucketize(ids, self._inner_bounds, right=True)


def with_width(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else rows.view(-1, width)


def scatter(matrix: Tensor, ids: Tensor, rows: Tensor) -> None:
    """`matrix[ids] = rows`, where `rows` is contiguous and `ids` has no duplicates."""
    rows, size = with_width(rows, matrix.shape[1]), matrix.element_size()
    lengths = matrix.data_ptr(), matrix.storage_offset() * size, matrix.shape[1] * size
    if matrix.is_cpu and matrix.is_contiguous() and not any(length % 16 for length in lengths):
        # A CPU scatters element by element, so it is given the largest that there are.
        matrix, rows = matrix.view(torch.complex128), rows.view(torch.complex128)
    # Not `index_copy_`, which leaves anything as small as a chunk to one thread.
    matrix.index_put_((ids,), rows)
