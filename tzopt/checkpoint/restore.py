"""Loading a saved state: all of it or none, and with the config's settings."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tzopt.checkpoint.format import read_manifest, share_of
from tzopt.checkpoint.lent import refuse_overwritten, spare_lent
from tzopt.checkpoint.manifest import (
    describe_groups,
    describe_run,
    list_reasons,
    mismatches,
    refuse_mismatches,
)
from tzopt.diagnostics import listing, warn
from tzopt.model.shards import is_first_rank
from tzopt.resolve.rule import Origin
from tzopt.runtime.averages import refuse_load_among_averages
from tzopt.runtime.groups import ParamGroup, options_of, set_option
from tzopt.runtime.parts import Parts
from tzopt.runtime.step import forget_run
from tzopt.stateful import USE_DCP, CheckpointError, Snapshot

logger = logging.getLogger("tzopt")


def restore(
    parts: Parts, saved: Mapping[str, Any], reset_mismatched: bool, restart_schedules: bool
) -> None:
    refuse_load_among_averages(parts.inventory.model)
    refuse_overwritten(saved)
    manifest, share = read_manifest(saved), getattr(saved, "share", None)
    if share and tuple(share) != share_of(parts):
        raise CheckpointError(f"this is only rank {share[0]}'s share of {share[1]}: {USE_DCP}")
    fresh = mismatches(parts, manifest)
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
    buffer_averages = saved["param_groups"][0].get("buffer_averages", {})
    snapshot = Snapshot(entries, manifest, fresh, buffer_averages)
    parts.follow_model()
    if misfits := [name for part in parts.stateful for name in part.check(snapshot)]:
        raise CheckpointError(
            f"{listing(misfits)} are missing or cut short. If this is one rank's share: {USE_DCP}"
        )

    spare_lent(parts, entries)
    forget_run(parts)
    with torch.no_grad():
        for part in parts.stateful:
            part.reset(fresh)
            part.load(snapshot)
    if restart_schedules:
        parts.clock.restart()
        parts.plateaus.restart()
    changes = _run_changes(manifest, describe_run(parts.recipe))
    changes += _restore_groups(
        parts, saved["param_groups"], manifest["group_settings"], restart_schedules
    )
    if manifest["format"] == 1:
        changes += _unite_groups(parts)
    parts.follow_model(anyway=True)  # the groups may have been given another run's kernel
    if is_first_rank():
        for change in dict.fromkeys(changes):
            logger.warning("resuming with the config's %s", change)
        if fresh:
            logger.warning("resuming without the saved state of:\n%s", list_reasons(fresh))


def _restore_groups(
    parts: Parts, saved: Sequence[ParamGroup], recorded: list[dict[str, str]], restarts: bool
) -> list[str]:
    """Set the rates, and what a scheduler or a plugin wrote where the config is as it was."""
    origin = {name: index for index, group in enumerate(saved) for name in group["param_names"]}
    changes, continued = [], []
    for planned, group, built, new in zip(
        parts.plan.groups, parts.groups, parts.as_built, describe_groups(parts), strict=True
    ):
        # Changes go by the rule's name, so that its groups do not each repeat them.
        prefix = f"`{planned.rule.name}` "
        sources = list(dict.fromkeys(origin[name] for name in planned.parameters if name in origin))
        for index in sources:
            changes += _changes(prefix, recorded[index], new)
        if not sources:
            continue
        old, source = recorded[sources[0]], saved[sources[0]]
        if not restarts:
            continued.append((prefix, group, source, old["lr"] != new["lr"]))
        for key, value in options_of(source).items():
            is_rate = key in ("lr", "initial_lr")
            if is_rate and restarts:
                if key == "lr" and group[key] == value:  # it is still yesterday's last
                    set_option(group, key, copy.deepcopy(built[key]))
                continue
            causes = ("lr", "lr_scale", "schedule", "layer_factor") if is_rate else (key,)
            was_written = is_rate or repr(value) != old.get(key)
            if was_written and all(_is_same(old.get(cause), new.get(cause)) for cause in causes):
                set_option(group, key, copy.deepcopy(value))
            elif key in built:
                set_option(group, key, copy.deepcopy(built[key]))
    parts.follow_clock()
    for prefix, group, source, lr_was_edited in continued:
        if group["lr"] != source["lr"]:
            changes.append(f"{prefix}next rate: {float(source['lr']):g} -> {float(group['lr']):g}")
        if lr_was_edited:
            _check_edit_holds(group, source)
    return changes


def _run_changes(manifest: Mapping[str, Any], new: dict[str, str]) -> list[str]:
    old = manifest["run_settings"]
    if manifest["format"] == 1:
        old = {"partial_window": "CARRY", "on_nonfinite": "APPLY", "half_precision": "NATIVE"} | old
        if (kind := old.pop("grad_clipping.clipping_type", "'none'").lower()) == "'none'":
            old = {key: value for key, value in old.items() if not key.startswith("grad_clipping")}
        else:
            old["grad_clipping.clipping_type"] = kind
        if "grad_scaler.init_scale" in old and "grad_scaler.min_scale" in new:
            old["grad_scaler.min_scale"] = new["grad_scaler.min_scale"]
    return _changes("", old, new)


def _unite_groups(parts: Parts) -> list[str]:
    """In format 1, each rule had a plugin to itself, which wrote its own values to its groups."""
    built = {
        id(group): options for group, options in zip(parts.groups, parts.as_built, strict=True)
    }
    changes = []
    for instance in (instance for instance in parts.instances if instance.spec.is_plugin):
        first, *others = instance.groups
        written = {
            key: value
            for key, value in options_of(first).items()
            if key not in ("lr", "initial_lr") and repr(value) != repr(built[id(first)].get(key))
        }
        for planned, group in zip(instance.planned.groups[1:], others, strict=True):
            keys = [key for key in written if repr(group.get(key)) != repr(written[key])]
            if keys and planned.rule.origin is Origin.RULE and not instance.sharding:
                group.update({key: copy.deepcopy(written[key]) for key in keys})
                changes.append(f"one instance: `{planned.name}` takes the block's {listing(keys)}")
    return changes


def _check_edit_holds(group: ParamGroup, saved: ParamGroup) -> None:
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
        if not _is_same(old.get(key), new.get(key)) and key != "fused"
    ]


def _is_same(old: str | None, new: str | None) -> bool:
    """Of two recorded settings. A caller's 0 is the config's 0.0."""
    return str(old).removesuffix(".0") == str(new).removesuffix(".0")
