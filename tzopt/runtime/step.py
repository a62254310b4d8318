"""The stages of one step, in their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tzopt.diagnostics import listing, warn
from tzopt.model import fsdp
from tzopt.model.batches import batches
from tzopt.model.shards import local
from tzopt.resolve.recipe import Clipping
from tzopt.runtime.clipping import clamp, norm_of_each
from tzopt.runtime.gradients import Correction, Gradients
from tzopt.runtime.metrics import LastUpdate
from tzopt.runtime.norms import Norms, Share
from tzopt.runtime.parts import Parts


@torch.no_grad()
def take_micro_batch(parts: Parts, unscale: float, overflowed: bool) -> None:
    """`unscale` and `overflowed` are an outside scaler's. It updates if the window is full."""
    recipe, clock = parts.recipe, parts.clock
    with _recovering(parts):
        clock.steps += 1
        clock.micro_batches += 1
        parts.overflowed |= overflowed
        parts.loss_weights.end_micro_batch()
        # The scale may change between micro-batches. A lone one is unscaled as it is clipped.
        parts.tables.gather(unscale if parts.window else 1.0)
        if parts.window:
            parts.window.take(unscale)
        if clock.micro_batches == recipe.window or (recipe.flushes and clock.steps == recipe.steps):
            _close_window(parts, 1.0 if parts.window else unscale)


@torch.no_grad()
def flush(parts: Parts) -> None:
    if parts.clock.micro_batches:
        with _recovering(parts):
            _close_window(parts, 1.0)


def reach_epoch(parts: Parts, epoch: int) -> None:
    clock = parts.clock
    parts.learning_rates()  # reports a write before it is overwritten
    clock.epoch, clock.epochs_are_driven = max(clock.epoch, epoch), True
    parts.follow_clock()


def flush_epoch(parts: Parts) -> None:
    recipe = parts.recipe
    if not (recipe.flushes and parts.clock.micro_batches):
        return
    if recipe.epochs is None and recipe.is_fitted_to_steps:
        warn(
            "the end of an epoch makes an update that the schedules were not fitted to, so they "
            "will end early: set `num_epochs` beside `num_steps`"
        )
    flush(parts)


def step_with_closure(parts: Parts, closure: Callable[[], Any]) -> Any:
    """For an optimizer that computes its own gradients, and so is alone."""
    with _recovering(parts), torch.no_grad():
        parts.clock.steps += 1
        parts.follow_model()
        with _updating(parts):
            return parts.instances[0].step_with(torch.enable_grad()(closure))


def _clear_window(parts: Parts) -> None:
    parts.clock.micro_batches, parts.overflowed = 0, False
    parts.loss_weights.clear()
    for updater in parts.tables.updaters:
        updater.discard()
    if parts.window:
        parts.window.clear()


def abandon_window(parts: Parts) -> None:
    """Drop its gradients, with those that FSDP2 still holds back."""
    _clear_window(parts)
    fsdp.drop_gradients(parts.inventory.fsdp_modules)


def forget_run(parts: Parts) -> None:
    """Before another run's state takes its place."""
    abandon_window(parts)
    parts.inventory.reshard()
    parts.last, parts.is_half_applied = LastUpdate(), False
    parts.has_just_resumed, parts.mode = True, None


def _close_window(parts: Parts, unscale: float) -> None:
    parts.follow_model()
    if parts.window:
        parts.window.synchronise()
        dense = parts.window.sums
    else:
        dense = {p: gradient for p in parts.dense.values() if (gradient := p.grad) is not None}
    _drop_waiting(parts, dense)
    gradients, divisor = Gradients(dense, parts.recipe.widens), parts.loss_weights.divisor()
    if parts.loss_scale:
        divisor *= parts.loss_scale.scale
    if divisor and _prepare(parts, gradients, unscale / divisor):
        if parts.window:
            gradients.hand_over()
        with _updating(parts):
            for instance in parts.instances:
                instance.step(gradients, parts.clock.updates)
            parts.tables.update(parts.clock.updates)
    _clear_window(parts)


def _drop_waiting(parts: Parts, dense: dict[Tensor, Tensor]) -> None:
    """Drop the gradients of the rules that are frozen for now."""
    waiting = [rule for rule in parts.rules.values() if rule.is_waiting]
    for parameter in (p for rule in waiting for group in rule.groups for p in group["params"]):
        if parameter in dense:
            parameter.grad = None
            del dense[parameter]
    if waiting:
        parts.tables.discard_waiting()


def _prepare(parts: Parts, gradients: Gradients, factor: float) -> bool:
    """Measure, and then unscale, average and clip. Returns False if the update is skipped."""
    recipe, clipping = parts.recipe, parts.recipe.clipping
    norms = _measure(parts, gradients, factor)
    if parts.overflowed or (recipe.checks_gradients and norms and not norms.are_finite()):
        _skip(parts, gradients)
        return False
    parts.skips.in_a_row = 0
    if parts.loss_scale:
        parts.loss_scale.record(overflowed=False)

    plain = clipped = Correction(factor)
    if clipping and clipping.clipping_type == "norm" and clipping.per_tensor:
        _clip_each(parts, gradients, clipping, factor)
        plain.apply(g for updater in parts.tables.updaters for g in updater.gradients())
        return True
    if clipping and clipping.clipping_type == "value":
        clipped = Correction(factor, clipping.max_gradient)
    elif clipping and (norm := parts.last.grad_norm) is not None:
        parts.norm_watch.note(norm)
        both = (clipping.max_gradient / (norm + 1e-6)).clamp_(max=1.0).mul_(factor)
        clipped = Correction(float(both) if both.is_cpu else both)
    gradients.correct(clipped)
    of_tables = clipped if recipe.clips_tables else plain
    if not of_tables.changes_nothing:
        of_tables.apply(g for updater in parts.tables.updaters for g in updater.gradients())
    return True


def _clip_each(parts: Parts, gradients: Gradients, clipping: Clipping, factor: float) -> None:
    factors: dict[Tensor, Tensor] = {}
    every = []
    for (_, spread), parameters in parts.dense_shares.items():
        for batch in batches((p for p in parameters if p in gradients.dense), math.inf):
            own = [gradients.dense[parameter] for parameter in batch]
            norms = norm_of_each(own, spread, clipping.norm_type) * factor
            both = (clipping.max_gradient / (norms + 1e-6)).clamp_(max=1.0).mul_(factor)
            factors |= zip(batch, both.unbind(), strict=True)
            every.append(norms)
    gradients.correct_each(factors)
    if every:
        together = torch.cat([norms.to(every[0].device) for norms in every])
        parts.last.grad_norm = total = torch.linalg.vector_norm(together, clipping.norm_type)
        parts.norm_watch.note(total)


def _measure(parts: Parts, gradients: Gradients, factor: float) -> Norms | None:
    """One pass serves clipping, the check for NaN, and `metrics()`."""
    recipe, clipping = parts.recipe, parts.recipe.clipping
    order = clipping.norm_type if clipping and clipping.clipping_type == "norm" else None
    needs_all = recipe.checks_gradients or recipe.tracks_norms
    if not (needs_all or (order and clipping and not clipping.per_tensor)):
        return None
    shares = []
    for (owner, spread), parameters in parts.dense_shares.items():
        found = [gradients.dense[p] for p in parameters if p in gradients.dense]
        shares.append(Share(owner, spread, parameters[0].device, found))
    if needs_all or recipe.clips_tables:
        shares += parts.tables.shares(recipe.tracks_norms)
    norms = Norms(shares, order or 2, factor, may_wait=recipe.checks_gradients)
    is_dense_alone = order and not recipe.clips_tables
    parts.last.grad_norm = norms.total(_is_dense) if is_dense_alone else norms.total()
    parts.last.norms = norms if recipe.tracks_norms else None
    return norms


def _is_dense(owner: str) -> bool:
    return owner.startswith("dense")


def _skip(parts: Parts, gradients: Gradients) -> None:
    loss_scale = parts.loss_scale
    may_be_the_scale = parts.overflowed or (loss_scale and not loss_scale.is_at_floor)
    if parts.recipe.on_nonfinite == "RAISE" and not may_be_the_scale:
        names = [parts.names[p] for p, g in gradients.dense.items() if not _is_finite(g)]
        raise FloatingPointError(
            f"the gradient of {listing(names, 4) or 'a table, or on another rank,'} is not finite "
            f"in update {parts.clock.updates + 1}, and `on_nonfinite` is RAISE. Nothing has changed"
        )
    if loss_scale:
        loss_scale.record(overflowed=True)
    parts.skips.record()


def _is_finite(gradient: Tensor) -> bool:
    return bool(local(gradient).to_dense().isfinite().all())


@contextmanager
def _updating(parts: Parts) -> Iterator[None]:
    """Around the optimizers' own steps: all that must come with an update."""
    parts.last.settings = parts.settings()  # which undoes a write that a schedule overrules
    if parts.averages and parts.averages.awaits_initial_weights:
        parts.masters.follow_model(parts.dense.values())
        parts.averages.take_initial_weights()
    parts.is_half_applied = True
    yield
    for rule in parts.rules.values():
        if rule.rule.clamp and not rule.is_waiting:
            weights = (parameter for group in rule.groups for parameter in group["params"])
            clamp(weights, parts.masters.copies, rule.rule.clamp)
    if parts.averages:
        parts.averages.update()
    parts.inventory.reshard()
    torch.clear_autocast_cache()  # a loop inside one `autocast` would go on with the old weights
    parts.clock.updates += 1
    parts.is_half_applied = False
    parts.follow_clock()


@contextmanager
def _recovering(parts: Parts) -> Iterator[None]:
    """After out-of-memory or Ctrl-C, nothing of this window may get into the next."""
    try:
        yield
    except BaseException:
        parts.is_half_applied |= parts.tables.updates_in_backward
        abandon_window(parts)
        for parameter in parts.dense.values():
            parameter.grad = None
        for updater in parts.tables.updaters:
            updater.zero_grad()
        parts.follow_clock()
        raise
