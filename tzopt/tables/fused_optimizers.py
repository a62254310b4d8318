"""From TorchRec's `fused_optimizer` back to its kernels and its tables."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from torch import nn

from tzopt.model.param_groups import ParamGroup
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


def groups_of(table: Table) -> Iterator[ParamGroup]:
    """Those of the kernels that have its shards on this rank."""
    assert table.collection is not None
    for kernel in kernel_optimizers(table.collection.fused_optimizer):
        if any(key.split(".")[-2] == table.name for key in kernel.params):
            yield from kernel.param_groups


def owners_of(optimizer: Any) -> list[nn.Module]:
    """The modules that its parts came from. Whole models are first, as they know tables' paths."""
    combined = [inner for inner in nested(optimizer) if is_a(inner, "CombinedOptimizer")]
    if not combined:
        return []
    owners = _owners(combined)
    if not owners and gc.get_freeze_count():  # it does not search frozen objects
        gc.unfreeze()
        owners = _owners(combined)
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


def _owners(optimizers: list[Any]) -> list[nn.Module]:
    """The sharded models and collections that hold these.

    A fused optimizer has no trace of a data-parallel table, and no reference to its module, so
    only the garbage collector leads back to that.
    """
    holders = gc.get_referrers(*optimizers)
    holders += gc.get_referrers(*(held for held in holders if type(held) is dict))  # a `__dict__`
    return [held for held in holders if is_a(held, "FusedOptimizerModule")]
