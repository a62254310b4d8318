"""Saving and loading a model and its optimizer: checked first, and never half done."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tzopt.checkpoint import format, reader
from tzopt.checkpoint.lent import spare_lent
from tzopt.checkpoint.manifest import grown_rows, list_reasons, mismatches, refuse_mismatches
from tzopt.checkpoint.together import together
from tzopt.checkpoint.weights import Weights
from tzopt.checkpoint.writer import write
from tzopt.diagnostics import listing, warn
from tzopt.model.shards import is_first_rank, local
from tzopt.model.wrappers import unwrappings
from tzopt.runtime.averages import refuse_load_among_averages
from tzopt.runtime.parts import Parts, parts_of
from tzopt.stateful import NOTHING_LOADED, PARTLY_LOADED, RESERVED_KEYS, CheckpointError

logger = logging.getLogger("tzopt")


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save into the folder `path`. Call it on every rank.

    Whenever the process dies, `path` is the old checkpoint or the new one. `extra` is anything
    else that a resume needs, such as the position in the data; it should be equal on all ranks.
    """
    parts = parts_of(optimizer)
    with together(f"nothing was saved in {os.fspath(path)}"):
        _warn_of_ruined_weights(parts)
        state = {
            "model": unwrappings(model)[-1].state_dict(),
            "optimizer": optimizer.state_dict(),
            "extra": (dict(extra or {}),),  # a tuple is stored whole
        }
    write(path, state)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None,
    reset_mismatched: bool = False,
    restart_schedules: bool = False,
    grow_rows: bool = False,
) -> dict[str, Any]:
    """Load a checkpoint into a freshly built pair, and return its `extra`. Call it on every rank.

    If it is damaged, or names, shapes or optimizers differ, it raises `CheckpointError` before
    anything is written. With `None` for the optimizer, it loads the weights alone.

    `reset_mismatched` leaves the weights that differ as they are, and starts their state afresh.
    `restart_schedules` keeps all state, but counts updates and epochs from 0 again.
    `grow_rows` lets tables and embeddings have more rows than were saved.
    """
    parts = None if optimizer is None else parts_of(optimizer)
    with reader.opened(path) as tree:
        with together(NOTHING_LOADED):
            refuse_load_among_averages(model)
            weights = Weights(tree, model, grow_rows)
            rest = {"extra": tree.get("extra", ({},))}
            if parts:
                rest["optimizer"] = _our_optimizer(tree, path)
        reader.verify([weights.saved, rest])

        with together(NOTHING_LOADED):
            rest = reader.with_small_values(rest)
            state = _SavedState(parts, rest["optimizer"], grow_rows) if parts else None
            if not reset_mismatched:
                refuse_mismatches((state.misfits if state else {}) | weights.misfits)
        if weights.misfits and is_first_rank():
            reasons = list_reasons(weights.misfits)
            logger.warning("resuming without the saved weights of:\n%s", reasons)

        with together(PARTLY_LOADED):
            weights.load()
            if optimizer and state:
                optimizer.load_state_dict(state.read(), reset_mismatched, restart_schedules)  # type: ignore[call-arg]
    return rest["extra"][0] if isinstance(rest["extra"], tuple) else {}


def has_our_optimizer(tree: reader.Tree) -> bool:
    """Only we store the groups as one value."""
    saved = tree.get("optimizer")
    return isinstance(saved, dict) and isinstance(saved.get("param_groups"), reader.Stored)


def _our_optimizer(tree: reader.Tree, path: str | os.PathLike[str]) -> Any:
    if not has_our_optimizer(tree):
        raise CheckpointError(
            f'{os.fspath(path)} has no optimizer from `tzopt.build` under "optimizer". To go on '
            "from another optimizer, use `tzopt.import_checkpoint`; to load the weights alone, "
            "give `None` for the optimizer"
        )
    return tree["optimizer"]


class _SavedState:
    """An optimizer's state dict, whose large tensors are still on the disk."""

    def __init__(self, parts: Parts, saved: reader.Tree, grow_rows: bool) -> None:
        self._parts, self._saved = parts, saved
        manifest = format.read_manifest(saved)
        self._grown: Collection[str] = ()
        if grow_rows:
            self._grown = grown = grown_rows(parts, manifest)
            for name, shape in grown.items():
                manifest["parameters"][name]["shape"] = shape
            saved["param_groups"][0]["manifest"] = json.dumps(manifest)
        self.misfits = mismatches(parts, manifest)

    @torch.no_grad()
    def read(self) -> dict[str, Any]:
        """Into the live state wherever that fits, so as to need no memory."""
        spare_lent(self._parts, {})
        for part in self._parts.stateful:
            part.reset(self._grown)  # for the new rows
        state, saved = format.save(self._parts), dict(self._saved)
        entries, live = saved.pop("state", {}), state.get("state", {})
        reads: reader.Reads = []
        state["state"] = {
            name: {
                key: reader.make_room(value, live[name].get(key), reads, name in self._grown)
                for key, value in entry.items()
                # Other state is another rank's, or no longer wanted, unless a plugin's has grown.
                if key in live[name] or ("keys" in live[name] and key not in RESERVED_KEYS)
            }
            for name, entry in entries.items()
            if name in live and name not in self.misfits
        }
        state |= reader.make_room(saved, None, reads)  # with whatever a hook had added
        reader.read(reads)
        return state


@torch.no_grad()
def _warn_of_ruined_weights(parts: Parts) -> None:
    # A sum needs no memory, and is NaN if any of its terms is.
    suspects = ((name, local(w)) for name, w in parts.dense.items() if local(w).sum().isnan())
    if ruined := [name for name, weight in suspects if weight.isnan().any()]:
        warn(
            f"this checkpoint has NaN in {listing(ruined, 4)}: keep an earlier one, and add "
            "`on_nonfinite: SKIP` or RAISE to keep bad gradients from the weights"
        )
