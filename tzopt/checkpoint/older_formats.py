"""Reading formats 1 and 2, which stay readable for good. Nothing else knows of them."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from tzopt.checkpoint.fit import describe_parameters
from tzopt.diagnostics import listing
from tzopt.groups import LiveGroup
from tzopt.model.param_groups import KERNEL_OPTIONS
from tzopt.resolve.rule import Origin
from tzopt.snapshot import SavedGroup, Snapshot, plain
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run
from tzopt.step.schedules import option_for


def migrate(snapshot: Snapshot, group_names: Sequence[str], run: Run) -> None:
    """Make its values those of today's format."""
    values = snapshot.values
    _from_format_2(snapshot, group_names, run)
    if values["format"] == 1:
        _from_format_1(snapshot, run)
    del values["run_settings"]


def _from_format_2(snapshot: Snapshot, group_names: Sequence[str], run: Run) -> None:
    """Its settings were Python's text for them, and its plateaus went by the names of rules."""
    values = snapshot.values
    values["run_settings"] = old = _parsed(values["run_settings"])
    # It recorded only some settings, and wrote out defaults. The others count as unchanged.
    now = plain(dict(run.recipe.settings))
    paths = {key: f"dense_optimizer.{key}" if key.startswith("ema.") else key for key in old}
    stages = ("grad_clipping.", "grad_scaler.", "ema.decay")
    kept = {paths[key]: value for key, value in old.items() if key.startswith(stages)}
    values["settings"] = now | {
        path: value for path, value in kept.items() if now.get(path, value) != value
    }
    if old["gradient_accumulation_steps"] != run.recipe.accumulation_steps:
        values["settings"]["gradient_accumulation_steps"] = old["gradient_accumulation_steps"]
    values["settings"]["grad_clipping.clipping_type"] = now.get("grad_clipping.clipping_type")
    values["untrained"], values["added_groups"] = [], []
    if scale := values.pop("loss_scale"):
        values["loss_scale"] = [*scale, old["grad_scaler.init_scale"]]
    if values["ema_unstarted"] is None:
        del values["ema_unstarted"]
    values.setdefault("ema_updates", values["updates"])
    snapshot.tensors = {"ema": snapshot.groups[0].options.pop("buffer_averages", {})}

    plateaus, attributes = values.pop("plateaus", {}), values.pop("plugin_attributes", {})
    rule_of = {name: g.planned.rule.name for g in run.groups for name in run.names_in(g)}
    values["groups"] = []
    for group, name, text in zip(
        snapshot.groups, group_names, values.pop("group_settings"), strict=True
    ):
        found = {"settings": _parsed(text), "scheduled": _scheduled(text, group)}
        rules = (name.partition(" (")[0], rule_of.get(group.parameters[0]))
        if rule := next((rule for rule in rules if rule in plateaus), None):
            found["plateaus"] = plateaus[rule]
        found["attributes"] = attributes.get(group.parameters[0], {})
        values["groups"].append(found)


def _parsed(settings: Mapping[str, str]) -> dict[str, Any]:
    found = {}
    for key, text in settings.items():
        try:
            found[key] = float(text) if text.endswith("inf") else plain(ast.literal_eval(text))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            found[key] = text
    return {key: value for key, value in found.items() if key not in KERNEL_OPTIONS}


def _scheduled(settings: Mapping[str, str], group: SavedGroup) -> list[str]:
    varying = [key.removeprefix("vary ") for key in settings if key.startswith("vary ")]
    has_rate = settings["schedule"] != "none" or "lr_scale" in varying
    return ["lr"] * has_rate + [option_for(setting, group.options) for setting in varying]


def _from_format_1(snapshot: Snapshot, run: Run) -> None:
    values, dense = snapshot.values, run.stage(DenseUpdate)
    values["steps"] = values["updates"] * values["run_settings"]["gradient_accumulation_steps"]
    now = describe_parameters(run)
    for plugin in dense.plugins if dense else ():
        for name in (name for group in plugin.groups for name in run.names_in(group)):
            old = values["parameters"].get(name)
            if old and not old["state"]:  # the form of a plugin's state was not known
                old["state"] = now[name]["state"]
        if not run.recipe.shards_state:
            _unite(snapshot, plugin.groups, run)


def _unite(snapshot: Snapshot, groups: Sequence[LiveGroup], run: Run) -> None:
    """Each rule had a plugin to itself, which wrote its own values to its groups."""
    first, *others = (snapshot.group_of(run.names_in(group)) for group in groups)
    configured = groups[0].configured or {}
    written = {
        key: value
        for key, value in (first.options if first else {}).items()
        if key not in ("lr", "initial_lr") and plain(value) != plain(configured.get(key))
    }
    for group, saved in zip(groups[1:], others, strict=True):
        if saved is None or group.planned.rule.origin is not Origin.RULE:
            continue
        if keys := [key for key in written if plain(saved.options.get(key)) != plain(written[key])]:
            saved.options |= {key: written[key] for key in keys}
            taken = f"`{group.planned.name}` takes the block's {listing(keys)}"
            snapshot.notes.append(f"with the config's one instance: {taken}")
