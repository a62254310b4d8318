"""Telling that a host has zeroed the gradient of a shard, which has no real `.grad`."""

from __future__ import annotations

import torch

from tzopt.tables import internals
from tzopt.tables.table import Table
from tzopt.torch_internals import version_of


class ZeroGradWatch:
    """A stand-in `.grad` for each table, which `model.zero_grad()` removes or overwrites.

    It is -0.0: that adds nothing to a host's norm, and keeps its sign when it is clipped or
    unscaled, but not when it is zeroed.
    """

    def __init__(self, tables: list[Table], device: torch.device) -> None:
        self._tables = tables
        self._values = torch.zeros(len(tables), dtype=torch.float32, device=device)
        self._version = 0

    def set(self) -> None:
        self._values.fill_(-0.0)  # each time, since a host's NaN norm may have spoilt them
        for table, mark in zip(self._tables, self._values, strict=True):
            internals.mark_gradient(table.parameter, mark)
        self._version = version_of(self._values)

    def clear(self) -> None:
        for table in self._tables:
            table.parameter.grad = None

    def zeroed(self) -> list[Table]:
        """The tables whose gradient was dropped since `set`."""
        overwritten = [False] * len(self._tables)
        # Off the CPU a look would wait, so there we look only if something has written to them.
        if self._values.is_cpu or version_of(self._values) != self._version:
            overwritten = (self._values.view(torch.int32) == 0).tolist()
        pairs = zip(self._tables, overwritten, strict=True)
        return [table for table, is_zero in pairs if is_zero or table.parameter.grad is None]
