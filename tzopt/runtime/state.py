"""The saved form of an optimizer. `docs/checkpoints.md` states the format."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tzopt.config import schema
from tzopt.config.diagnostics import warn
from tzopt.plan import catalog
from tzopt.plan.rules import Rule
from tzopt.runtime.plugin_state import Entry
from tzopt.runtime.rates import options_of
from tzopt.runtime.stepper import Stepper
from tzopt.runtime.survey import is_distributed
from tzopt.tables.state import export_state

VERSION = 1
_OUR_KEYS = ("ema", "keys", "started")


class CheckpointError(ValueError):
    """A saved state does not fit this optimizer. Nothing has been changed."""


def live_state(stepper: Stepper) -> dict[Tensor, Entry]:
    """The state on this rank, as `optimizer.state` shows it."""
    state: dict[Tensor, Entry] = {
        p: engine.local.state[p] for engine in stepper.engines for p in engine.owned()
    }
    state.update((t.parameter, entry) for t, entry in export_state(stepper.updaters).items())
    return state


class Format:
    """Describes and saves one optimizer."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.names: dict[Tensor, str] = {p: name for name, p in stepper.dense.items()}
        self.names |= {table.parameter: table.facts.parameter for table in stepper.tables}
        self.group_rules = [rate.rule for rate in stepper.rates.values() for _ in rate.groups]
        self.as_built = [options_of(group) for group in stepper.groups]
        """Each group's options as the config gave them, before any scheduler of the user's."""

    @cached_property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """For each name, what decides whether saved state fits it."""
        shards = {table.facts.parameter: table.facts.column_shards for table in self.stepper.tables}
        plugins = {
            self.names[parameter]: sorted(engine.sketch(parameter))
            for engine in self.stepper.engines
            for group in (engine.groups if engine.is_custom else ())
            for parameter in group["params"]
        }
        described = {}
        for name in self.names.values():
            assignment = self.stepper.assignments[name]
            rule = assignment.rule
            state = plugins[name] if rule.custom_type else _state_names(rule, assignment.shape)
            has_row_state = name in shards and any(map(catalog.is_row_state, state))
            described[name] = {
                "optimizer": f"{rule.side} {rule.custom_type or rule.optimizer}",
                "shape": list(assignment.shape),
                "state": state,
                "column_shards": shards[name] if has_row_state else 1,
            }
        return described

    @cached_property
    def group_settings(self) -> list[dict[str, str]]:
        return [
            {key: repr(value) for key, value in ({} if r.side == "dense" else r.settings).items()}
            | {key: repr(value) for key, value in options.items()}
            | {
                "lr": repr(r.lr),
                "lr_scale": repr(r.lr_scale),
                "schedule": str(r.schedule or "none"),
            }
            for r, options in zip(self.group_rules, self.as_built, strict=True)
        ]

    @cached_property
    def run_settings(self) -> dict[str, str]:
        config = self.stepper.config
        settings = {"gradient_accumulation_steps": repr(self.stepper.window)}
        for owner, field in (
            (config, "grad_clipping"),
            (config, "grad_scaler"),
            (config.dense_optimizer, "ema"),
        ):
            if owner.HasField(field):
                values = schema.settings(getattr(owner, field))
                settings |= {f"{field}.{key}": repr(value) for key, value in values.items()}
        return settings

    @cached_property
    def share(self) -> tuple[int, int] | None:
        """The rank and the number of ranks, where this rank has only a part of the state."""
        stepper = self.stepper
        is_split = (
            stepper.config.dense_optimizer.enable_state_sharding
            or any(table.pieces for table in stepper.survey.tables)
            or any(map(is_distributed, stepper.dense.values()))
        )
        size = dist.get_world_size() if is_split else 1
        return (dist.get_rank(), size) if size > 1 else None

    def manifest(self) -> dict[str, Any]:
        """The same on every rank, since a distributed checkpoint keeps only one rank's."""
        stepper, scale, ema = self.stepper, self.stepper.loss_scale, self.stepper.ema
        return {
            "format": VERSION,
            "updates": stepper.clock.updates,
            "epoch": stepper.clock.epoch,
            "loss_scale": scale and [scale.scale, scale.good_updates],
            "ema_unstarted": ema and sorted(self.names[parameter] for parameter in ema.unstarted),
            "parameters": self.parameters,
            "group_settings": self.group_settings,
            "run_settings": self.run_settings,
        }

    def save(self, for_loading: bool = False) -> dict[str, Any]:
        stepper = self.stepper
        if not for_loading:
            self._warn_of_losses()
        for updater in stepper.updaters:
            updater.settle()
        entries = {
            self.names[p]: escaped(entry) for p, entry in live_state(stepper).items() if entry
        }
        for engine in stepper.engines:
            for parameter in engine.owned() if engine.starts_lazily else ():
                entry = entries.setdefault(self.names[parameter], {})
                entry["keys"] = keys_of(entry)
                entry["started"] = torch.tensor(parameter not in engine.unstarted)
        for parameter, average in stepper.ema.averages.items() if stepper.ema else ():
            entries.setdefault(self.names[parameter], {})["ema"] = average
        groups = []
        for group in stepper.groups:
            names = [self.names[p] for p in group["params"] if p in self.names]
            groups.append({**group, "params": names, "param_names": list(names)})
        # Inside a group, since torch's state-dict helpers keep only these two keys.
        groups[0]["manifest"] = json.dumps(self.manifest())
        # A distributed checkpoint stores a tuple whole, so it loads whatever the groups are now.
        saved: Any = OrderedDict(state=entries, param_groups=tuple(groups))
        # On a rank that lacks a shard, torch's loader trips over any mapping with no tensor in it.
        saved["format"] = torch.tensor(VERSION)
        if not entries and self.share and any(table.pieces for table in stepper.survey.tables):
            del saved["state"]
        if self.share:
            saved.share = self.share  # `torch.save` keeps an attribute; a distributed one does not
        result: dict[str, Any] = saved
        return result

    def _warn_of_losses(self) -> None:
        stepper = self.stepper
        if taken := stepper.clock.micro_batches:
            warn(
                f"the state is taken after {taken} of the {stepper.window} micro-batches of an "
                "update, and their gradients are not in it: save just after an update"
            )
        if stepper.ema and stepper.ema.is_swapped_in:
            warn(
                "inside `averaged_weights()` the model has the averages: it will not resume exactly"
            )
        for engine in stepper.engines:
            if any(isinstance(key, str) for key in engine.local.state):
                name = type(engine.local).__name__
                warn(f"`{name}` keeps state that belongs to no parameter, and that is not saved")


def escaped(entry: Entry) -> Entry:
    """A plugin's key that is also one of ours gets an underscore, and so does one that has some."""
    return {f"{key}_" if _is_like_ours(key) else key: value for key, value in entry.items()}


def unescaped(entry: Entry) -> Entry:
    return {key[:-1] if _is_like_ours(key) else key: value for key, value in entry.items()}


def _is_like_ours(key: object) -> bool:
    return isinstance(key, str) and key.rstrip("_") in _OUR_KEYS


def keys_of(entry: Entry) -> str:
    """Saved beside state that may grow, since a distributed load asks only for what exists."""
    return " ".join(sorted(map(str, entry)))


def read_manifest(saved: Mapping[str, Any]) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(saved["param_groups"][0]["manifest"])
        version = max(int(manifest["format"]), int(saved.get("format", 0)))
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(
            "this is not the state of an optimizer from `tzopt.build`: it has no manifest. "
            "Load the weights only, and let the optimizer start afresh"
        ) from None
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format {version}, and this tzopt reads up to {VERSION}: upgrade it"
        )
    return manifest


def _state_names(rule: Rule, shape: catalog.Shape) -> list[str]:
    assert rule.optimizer
    if rule.side == "sparse":
        return sorted(catalog.SPARSE[rule.optimizer].state)
    return sorted(catalog.DENSE[rule.optimizer].state(rule.settings, shape))
