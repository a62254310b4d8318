"""Loading a saved state: all of it or none, and with the config's settings."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzopt.config.diagnostics import listing, warn
from tzopt.runtime.engine import Engine
from tzopt.runtime.plugin_state import Entry
from tzopt.runtime.rates import Group, options_of
from tzopt.runtime.state import CheckpointError, Format, keys_of, read_manifest, unescaped
from tzopt.runtime.survey import is_distributed
from tzopt.tables.state import prepare_load

logger = logging.getLogger("tzopt")

_Write = Callable[[], Any]
_USE_DCP = (
    "sharded state is saved and loaded on every rank, with `tzopt.save_checkpoint` and "
    "`tzopt.load_checkpoint` or with torch.distributed.checkpoint"
)


def mismatches(format: Format, manifest: dict[str, Any]) -> dict[str, str]:
    """For each name whose saved state does not fit, the reason."""
    then, now = manifest["parameters"], format.parameters
    found = dict.fromkeys(then.keys() - now.keys(), "in the checkpoint, but not trained here")
    for name, new in now.items():
        old = then.get(name)
        if old is None:
            found[name] = "not in the checkpoint"
        elif old["column_shards"] != new["column_shards"] and old["optimizer"] == new["optimizer"]:
            found[name] = (
                f"saved in {old['column_shards']} column shards and now in {new['column_shards']}, "
                "but row statistics are taken over each shard and cannot be converted"
            )
        elif key := next((k for k in ("optimizer", "shape", "state") if old[k] != new[k]), None):
            found[name] = f"saved with {key} {old[key]}, now {new[key]}"
    return dict(sorted(found.items()))


def refuse_mismatches(found: dict[str, str]) -> None:
    if found:
        raise CheckpointError(
            f"the checkpoint does not fit:\n{describe(found)}\n"
            "To go on without the saved state of just these, load with `reset_mismatched=True`"
        )


def describe(found: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in found.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [f"  {listing(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join(lines[:20] + ["  and more"] * (len(lines) > 20))


def restore(format: Format, saved: Mapping[str, Any], reset_mismatched: bool) -> None:
    stepper, manifest = format.stepper, read_manifest(saved)
    share = getattr(saved, "share", None)
    if share and tuple(share) != format.share:
        raise CheckpointError(f"this is only rank {share[0]}'s share of {share[1]}: {_USE_DCP}")
    fresh = mismatches(format, manifest)
    if not reset_mismatched:
        refuse_mismatches(fresh)
    # torch's state-dict helpers put numbers in place of the names.
    names = {
        key: name
        for group in saved["param_groups"]
        for key, name in zip(group["params"], group["param_names"], strict=True)
    }
    entries = {names.get(key, key): entry for key, entry in saved.get("state", {}).items()}
    if extra := entries.keys() - manifest["parameters"].keys() - fresh.keys():
        raise CheckpointError(
            f"the checkpoint is damaged: {listing(extra)} are not in its manifest"
        )

    misfits: list[str] = []
    writes = _dense_writes(format, entries, fresh, misfits)
    writes += _ema_writes(format, entries, fresh, manifest, misfits)
    writes += _table_writes(format, entries, fresh, misfits)
    if misfits:
        raise CheckpointError(
            f"{listing(misfits)} are missing or cut short. If this is one rank's share: {_USE_DCP}"
        )

    with torch.no_grad():
        for write in writes:
            write()
    for updater in stepper.updaters:
        updater.has_stale_state = False
    stepper.drop_window()
    stepper.clock.updates, stepper.clock.epoch = manifest["updates"], manifest["epoch"]
    changes = _changes("", manifest["run_settings"], format.run_settings)
    if stepper.loss_scale and manifest["loss_scale"]:
        scale, stepper.loss_scale.good_updates = manifest["loss_scale"]
        is_edited = any(change.startswith("grad_scaler.init_scale") for change in changes)
        stepper.loss_scale.scale = stepper.config.grad_scaler.init_scale if is_edited else scale
    changes += _restore_groups(format, saved["param_groups"], manifest["group_settings"])
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        for change in dict.fromkeys(changes):
            logger.warning("resuming with the config's %s", change)
        if fresh:
            logger.warning("resuming without the saved state of:\n%s", describe(fresh))


def _dense_writes(
    format: Format, entries: dict[str, Any], fresh: Mapping[str, str], misfits: list[str]
) -> list[_Write]:
    writes: list[_Write] = []
    for engine in format.stepper.engines:
        for parameter in engine.owned():
            name = format.names[parameter]
            entry = {k: v for k, v in entries.get(name, {}).items() if k != "ema"}
            if name in fresh or not entry.pop("started", True):
                writes.append(partial(engine.reset, parameter))
                continue
            if (keys := entry.pop("keys", None)) not in (None, keys_of(entry)):
                raise CheckpointError(
                    f"`{name}` was saved with the state `{keys}`, but only `{keys_of(entry)}` was "
                    "read: use `tzopt.load_checkpoint`, which reads state that has grown"
                )
            current = engine.local.state[parameter] if keys is None else {}
            misfits += [f"{name}.{k}" for k in current if not _fits(entry.get(k), current[k])]
            if keys is None and engine.is_custom and not entry:
                misfits.append(name)
            writes.append(partial(_adopt, engine, parameter, unescaped(entry)))
    return writes


def _fits(saved: Any, current: Any) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(current, Tensor)):
        return False
    return saved.shape == current.shape and (not is_distributed(saved) or _alike(saved, current))


def _alike(saved: Any, current: Any) -> bool:
    return is_distributed(current) and saved.to_local().shape == current.to_local().shape


def _adopt(engine: Engine, parameter: nn.Parameter, entry: Entry) -> None:
    current = engine.local.state[parameter]
    adopted = {}
    for key, value in entry.items():
        like = current.get(key, parameter)
        if _fits(value, like):
            value = value if value is like else _laid_out(value, like).clone()
        else:  # a plugin's, which may have any form
            value = copy.deepcopy(value)
        adopted[key] = value
    engine.local.state[parameter] = adopted
    engine.unstarted.discard(parameter)
    engine.conform(parameter)


def _laid_out(source: Tensor, like: Any) -> Tensor:
    """A whole tensor, cut as FSDP has cut `like`."""
    if is_distributed(source) or not is_distributed(like):
        return source
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(source, like.device_mesh, like.placements, src_data_rank=None)


def _copy(target: Tensor, source: Tensor) -> None:
    if target is not source:
        target.copy_(_laid_out(source, target))


def _ema_writes(
    format: Format,
    entries: dict[str, Any],
    fresh: Mapping[str, str],
    manifest: dict[str, Any],
    misfits: list[str],
) -> list[_Write]:
    ema, unstarted = format.stepper.ema, manifest["ema_unstarted"]
    if ema is None:
        return []
    anew = set(format.stepper.dense) if unstarted is None else {*unstarted, *fresh}
    writes: list[_Write] = [ema.unstarted.clear]
    for parameter, average in ema.averages.items():
        if (name := format.names[parameter]) in anew:
            writes.append(partial(ema.unstarted.add, parameter))
        elif _fits(saved := entries.get(name, {}).get("ema"), average):
            writes.append(partial(_copy, average, saved))
        else:
            misfits.append(f"{name}.ema")
    return writes


def _table_writes(
    format: Format, entries: dict[str, Any], fresh: Mapping[str, str], misfits: list[str]
) -> list[_Write]:
    stepper = format.stepper
    kept = {
        table: entries.get(table.facts.parameter, {})
        for table in stepper.tables
        if table.facts.parameter not in fresh
    }
    copies, absent = prepare_load(stepper.updaters, kept)
    misfits += absent
    writes: list[_Write] = [partial(_copy, target, source) for target, source in copies]
    for updater in stepper.updaters:
        if anew := [table for table in updater.tables if table not in kept]:
            writes.append(partial(updater.reset, anew))
        if updater.entry.counts_steps:
            steps = {table: kept[table].get("step") for table in updater.tables if table in kept}
            misfits += [f"{t.facts.parameter}.step" for t, step in steps.items() if step is None]
            writes.append(partial(updater.set_steps, steps))
    return writes


def _restore_groups(format: Format, groups: Any, settings: list[dict[str, str]]) -> list[str]:
    """Set the rates, and what a user's scheduler wrote where the config is as it was."""
    origin = {name: index for index, group in enumerate(groups) for name in group["param_names"]}
    changes, continued = [], []
    # Changes go by the rule's name, so that its groups do not each repeat them.
    for rule, group, built, new in zip(
        format.group_rules,
        format.stepper.groups,
        format.as_built,
        format.group_settings,
        strict=True,
    ):
        names = (format.names.get(parameter) for parameter in group["params"])
        sources = list(dict.fromkeys(origin[name] for name in names if name in origin))
        for index in sources:
            changes += _changes(f"`{rule.name}` ", settings[index], new)
        if not sources:
            continue
        old = settings[sources[0]]
        continued.append((rule, group, groups[sources[0]], old["lr"] != new["lr"]))
        for key, value in options_of(groups[sources[0]]).items():
            causes = ("lr", "lr_scale", "schedule") if key in ("lr", "initial_lr") else (key,)
            if all(old.get(cause) == new.get(cause) for cause in causes):
                group[key] = copy.deepcopy(value)
            elif key in built:
                group[key] = built[key]
    format.stepper.follow_clock()
    for rule, group, saved, lr_was_edited in continued:
        if group["lr"] != saved["lr"]:
            changes.append(f"`{rule.name}` next rate: {saved['lr']:g} -> {group['lr']:g}")
        if lr_was_edited:
            _check_edit_holds(group, saved)
    return changes


def _check_edit_holds(group: Group, saved: Group) -> None:
    edit = f"the config has a new `lr` for `{group['name']}`"
    if "initial_lr" in saved:
        warn(f"{edit}, but your scheduler's saved `base_lrs` would bring the old rate back")
    elif group["lr"] == saved["lr"] != 0:
        warn(f"{edit}, but its schedule has a rate of its own here, {group['lr']:g}: edit that")


def _changes(prefix: str, old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{prefix}{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        + (", only for state that starts afresh" if key == "initial_accumulator_value" else "")
        for key in {**old, **new}
        if old.get(key) != new.get(key) and key != "fused"
    ]
