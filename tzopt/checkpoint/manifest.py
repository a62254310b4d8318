"""What a checkpoint records of the Plan, and how that differs from the Plan of today."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tzopt.catalog.sparse import is_row_state
from tzopt.diagnostics import listing
from tzopt.model.wrappers import embedding_names, plain_name
from tzopt.resolve.recipe import Averaging, Recipe
from tzopt.runtime.parts import Parts
from tzopt.stateful import CheckpointError

Reasons = dict[str, str]
"""For each name whose saved state or weight does not fit, why."""

_GROW = "`tzopt.load_checkpoint` with `grow_rows=True` keeps the saved rows"


def describe_parameters(parts: Parts) -> dict[str, dict[str, Any]]:
    """For each name, what decides whether saved state fits it."""
    shards = {table.facts.parameter: table.facts.column_shards for table in parts.tables.trained}
    sketches = {
        parts.names[parameter]: instance.moments.sketch(parameter)
        for instance in parts.instances
        if instance.spec.is_plugin
        for group in instance.groups
        for parameter in group["params"]
    }
    described = {}
    for assignment in (a for a in parts.plan.assignments if not a.rule.frozen):
        name, rule = assignment.name, assignment.rule
        if rule.side == "sparse":
            state = sorted(rule.sparse_spec.state)
        else:
            state = sorted(
                sketches.get(name, rule.dense_spec.state(rule.settings, assignment.shape))
            )
        described[name] = {
            "optimizer": f"{rule.side} {rule.custom_type or rule.optimizer}",
            "shape": list(assignment.shape),
            "state": state,
            "column_shards": shards[name]
            if name in shards and any(map(is_row_state, state))
            else 1,
        }
    return described


def describe_groups(parts: Parts) -> list[dict[str, str]]:
    described = []
    for group, options in zip(parts.plan.groups, parts.as_built, strict=True):
        rule, settings = group.rule, group.settings
        if rule.side == "dense":
            arguments = rule.dense_spec.arguments(rule.lr, settings)
            settings = {key: value for key, value in arguments.items() if key in options}
        values = options | settings | {"lr": rule.lr, "lr_scale": rule.lr_scale}
        described.append({key: repr(value) for key, value in values.items()})
        described[-1]["schedule"] = str(rule.schedule or "none")
        described[-1] |= {f"vary {setting}": str(schedule) for setting, schedule in rule.varying}
        additions = {
            "layer_factor": None if group.lr_factor == 1 else group.lr_factor,
            "eps_style": rule.settings.get("eps_style"),
            "frozen_updates": rule.frozen_updates,
            "frozen_epochs": rule.frozen_epochs,
            "clamp": rule.clamp and tuple(rule.clamp),
        }
        described[-1] |= {key: repr(value) for key, value in additions.items() if value}
    return described


def describe_run(recipe: Recipe) -> dict[str, str]:
    stages = {
        "grad_clipping": recipe.clipping._asdict() if recipe.clipping else {},
        "grad_scaler": recipe.loss_scaling._asdict() if recipe.loss_scaling else {},
        "ema": _describe_averaging(recipe.averaging) if recipe.averaging else {},
    }
    # What format 1 did not have is recorded only where it is used.
    stages["grad_clipping"]["per_tensor"] = stages["grad_clipping"].get("per_tensor") or None
    described = {"gradient_accumulation_steps": repr(recipe.window)}
    described |= {
        "partial_window": "FLUSH" if recipe.flushes else "CARRY",
        "on_nonfinite": recipe.on_nonfinite,
        "half_precision": recipe.half_precision or "NATIVE",
    }
    for field, stage in stages.items():
        values = stage.items()
        described |= {f"{field}.{key}": repr(value) for key, value in values if value is not None}
    return described


def _describe_averaging(averaging: Averaging) -> dict[str, Any]:
    usual = vars(Averaging(decay=math.nan, written=averaging.written))
    changed = {key: value for key, value in vars(averaging).items() if value != usual[key]}
    return changed | {"varying_decay": averaging.varying_decay and str(averaging.varying_decay)}


def mismatches(parts: Parts, manifest: Mapping[str, Any]) -> Reasons:
    then, now = manifest["parameters"], describe_parameters(parts)
    found = dict.fromkeys(then.keys() - now.keys(), "in the checkpoint, but not trained here")
    plugins = {a.name for a in parts.plan.assignments if a.rule.custom_type}
    embeddings = embedding_names(parts.inventory.model)
    for name, new in now.items():
        old = then.get(name)
        if old and not old["state"] and manifest["format"] == 1 and name in plugins:
            old = old | {"state": new["state"]}  # its form was unknown then
        if old is None:
            found[name] = "not in the checkpoint"
        elif old["column_shards"] != new["column_shards"] and old["optimizer"] == new["optimizer"]:
            found[name] = other_column_shards(old["column_shards"], new["column_shards"])
        elif old["shape"] != new["shape"]:
            found[name] = other_shape(old["shape"], new["shape"], plain_name(name) in embeddings)
            if name in plugins and _GROW in found[name]:
                found[name] += ", but not a `custom_optimizer`'s state"
        elif key := next((k for k in ("optimizer", "state") if old[k] != new[k]), None):
            found[name] = f"saved with {key} {old[key]}, now {new[key]}"
    return dict(sorted(found.items()))


def other_column_shards(old: int, new: int) -> str:
    return (
        f"saved in {old} column shards and now in {new}, but row statistics are taken over each "
        "shard and cannot be converted"
    )


def has_grown(old: Sequence[int], new: Sequence[int]) -> bool:
    return len(old) == len(new) == 2 and old[0] < new[0] and old[1] == new[1]


def other_shape(old: Sequence[int], new: Sequence[int], is_embedding: bool) -> str:
    hint = f": {_GROW}" if is_embedding and has_grown(old, new) else ""
    return f"saved with shape {list(old)}, now {list(new)}{hint}"


def grown_rows(parts: Parts, manifest: Mapping[str, Any]) -> dict[str, list[int]]:
    """The new shape of each embedding that has more rows. Only a plugin could grow its state."""
    saved, embeddings = manifest["parameters"], embedding_names(parts.inventory.model)
    return {
        a.name: list(a.shape)
        for a in parts.plan.assignments
        if a.name in saved and plain_name(a.name) in embeddings and not a.rule.custom_type
        if has_grown(saved[a.name]["shape"], a.shape)
    }


def refuse_mismatches(found: Reasons) -> None:
    if found:
        raise CheckpointError(
            f"the checkpoint does not fit:\n{list_reasons(found)}\n"
            "To go on without the saved state of just these, load with `reset_mismatched=True`"
        )


def list_reasons(found: Reasons) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in found.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [f"  {listing(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join([*lines[:20], "  and more"] if len(lines) > 20 else lines)
