"""The stages of one step, in their order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tzopt.model.shards import Spread
from tzopt.runtime.gradients import Gradients
from tzopt.runtime.parts import Parts
from tzopt.tables.table import Table


@torch.no_grad()
def take_micro_batch(parts: Parts, unscale: float, overflowed: bool) -> None:
    """`unscale` and `overflowed` are an outside scaler's. It updates if the window is full."""
    parts.overflowed |= overflowed
    for updater in parts.tables.updaters:
        updater.gather(unscale)
    if parts.recipe.window > 1:
        parts.accumulator.take(parts.dense.values(), unscale)
    elif unscale != 1:
        _gradients(parts, tables=False).multiply(unscale)
    parts.clock.micro_batches += 1
    if parts.clock.micro_batches < parts.recipe.window:
        return
    if _prepare_gradients(parts):
        parts.accumulator.hand_back()
        update(parts)
    drop_window(parts)


def _prepare_gradients(parts: Parts) -> bool:
    """Unscale, average and clip. Returns False if an overflow rules the update out."""
    if (scale := parts.gradient_scale()) != 1:
        _gradients(parts, tables=True).multiply(1 / scale)
    if parts.loss_scale:
        parts.overflowed = not _gradients(parts, tables=True).are_finite()
        parts.loss_scale.record(parts.overflowed)
    if (clipping := parts.recipe.clipping) and not parts.overflowed:
        _gradients(parts, tables=clipping.include_tables).clip(clipping)
    return not parts.overflowed


def update(parts: Parts, closure: Callable[[], Any] | None = None) -> Any:
    parts.learning_rates()  # undoes a write that a schedule overrules
    results = [instance.step(closure) for instance in parts.instances]
    with torch.no_grad():
        parts.tables.update()
        if parts.averages:
            parts.averages.update()
    parts.clock.updates += 1
    parts.follow_clock()
    return results[0] if closure else None


def drop_window(parts: Parts) -> None:
    parts.clock.micro_batches, parts.overflowed = 0, False
    parts.accumulator.sums.clear()
    for updater in parts.tables.updaters:
        updater.discard()
    if parts.recipe.window > 1:
        for parameter in parts.dense.values():
            parameter.grad = None


def _gradients(parts: Parts, tables: bool) -> Gradients:
    gradients, sums = Gradients(), parts.accumulator.sums
    for spread, parameters in parts.dense_by_spread.items():
        found = (sums.get(p) if parts.recipe.window > 1 else p.grad for p in parameters)
        gradients.add(spread, parameters[0].device, [g for g in found if g is not None])
    if tables:
        for spread, device in dict.fromkeys(map(_table_spread, parts.tables.trained)):
            gradients.add(spread, device, [])
        for updater in parts.tables.updaters:
            if not updater.rule.frozen:
                gradients.add(*_table_spread(updater.tables[0]), updater.gradients())
    return gradients


def _table_spread(table: Table) -> tuple[Spread, torch.device]:
    is_split = table.pieces and table.world_size > 1
    return (table.ranks,) if is_split and table.ranks else (), torch.device(table.facts.device)
