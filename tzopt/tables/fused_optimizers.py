"""From TorchRec's `fused_optimizer` back to its kernels and its tables."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from torch import nn

from tzopt.model.wrappers import Visit, is_a, walk
from tzopt.tables import internals
from tzopt.tables.discover import TableFinder, is_in_key_value_store, is_sharded_collection
from tzopt.tables.table import Kernel, Table


def nested(optimizer: Any) -> Iterator[Any]:
    """An optimizer, and all that it combines or wraps."""
    yield optimizer
    if is_a(optimizer, "CombinedOptimizer"):
        for _, inner in optimizer.optimizers:
            yield from nested(inner)
    elif is_a(optimizer, "KeyedOptimizer") and (inner := internals.wrapped_optimizer(optimizer)):
        yield from nested(inner)


def kernel_optimizers(optimizer: Any) -> list[Any]:
    """One for each kernel on this rank. Its `zero_grad()` only gives the kernel its rate."""
    return [inner for inner in nested(optimizer) if is_a(inner, "FusedOptimizer")]


def owners_of(optimizer: Any) -> list[nn.Module]:
    """The modules that its parts came from. Whole models are first, as they know tables' paths.

    A fused optimizer leads only to this rank's fused kernels: it has no trace of a data-parallel
    table, and no reference to its module. So only the garbage collector can find that.
    """
    combined = [inner for inner in nested(optimizer) if is_a(inner, "CombinedOptimizer")]
    if not combined:
        return []
    owners = _modules_that_hold(combined)
    if not owners and gc.get_freeze_count():  # it does not search frozen objects
        gc.unfreeze()
        owners = _modules_that_hold(combined)
        gc.freeze()
    return sorted(owners, key=is_sharded_collection)


def tables_in(owners: list[nn.Module]) -> tuple[list[Table], list[Kernel]]:
    """Their sharded tables, which are the same on every rank, and the kernels on this one."""
    finder = TableFinder()
    for owner in owners:
        for visit in walk(Visit(owner), is_sharded_collection):
            if is_sharded_collection(visit.module) and not is_in_key_value_store(visit.module):
                finder.visit(visit)
    return list(finder.tables.values()), finder.kernels


def _modules_that_hold(optimizers: list[Any]) -> list[nn.Module]:
    holders = gc.get_referrers(*optimizers)
    holders += gc.get_referrers(*(held for held in holders if type(held) is dict))  # a `__dict__`
    return [held for held in holders if is_a(held, "FusedOptimizerModule")]
