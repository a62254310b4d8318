"""Whether the saved state of each parameter fits the Plan of today."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tzopt.catalog.sparse import is_row_state
from tzopt.diagnostics import listing
from tzopt.model.wrappers import embedding_names, plain_name
from tzopt.plan.facts import TableFacts
from tzopt.snapshot import CheckpointError, Misfit
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run

Description = dict[str, Any]
Misfits = dict[str, Misfit]

_GROW = "`tzopt.load_checkpoint` with `grow_rows=True` keeps the saved rows"


def describe_parameters(run: Run) -> dict[str, Description]:
    """For each that trains, what decides whether saved state fits it."""
    dense, described = run.stage(DenseUpdate), {}
    tables: dict[object, TableFacts] = {
        table.parameter: table.facts for table in run.inventory.tables
    }
    for group in run.groups:
        rule = group.planned.rule
        for parameter in group.parameters:
            if table := tables.get(parameter):
                shape, state = table.shape, sorted(rule.sparse_spec.state)
            else:
                assert dense
                shape, state = parameter.shape, dense.instance_of[parameter].state_keys(parameter)
            is_by_shard = table and any(map(is_row_state, state))
            described[run.names[parameter]] = {
                "optimizer": f"{rule.side} {rule.custom_type or rule.optimizer}",
                "shape": list(shape),
                "state": state,
                "column_shards": table.column_shards if table and is_by_shard else 1,
            }
    return described


def untrained_names(run: Run) -> list[str]:
    return [
        names[0] for parameter, names in run.inventory.names.items() if parameter not in run.names
    ]


def find_misfits(run: Run, values: Mapping[str, Any], elsewhere: Collection[str]) -> Misfits:
    """It is none that a parameter trains in only one of the runs, or is on another rank."""
    then, now = values["parameters"], describe_parameters(run)
    others = then.keys() - {name for names in run.inventory.names.values() for name in names}
    gone = [name for name in others if plain_name(name) not in elsewhere]
    found = dict.fromkeys(gone, Misfit("in the checkpoint, but not in the model"))
    found |= dict.fromkeys(
        now.keys() - {*then, *values["untrained"]}, Misfit("not in the checkpoint")
    )
    embeddings = embedding_names(run.inventory.model)
    plugins = {n for g in run.groups if g.planned.rule.custom_type for n in run.names_in(g)}
    for name in now.keys() & then.keys():
        may_grow = plain_name(name) in embeddings
        if misfit := _misfit(then[name], now[name], may_grow):
            if misfit.has_grown and name in plugins:
                misfit = Misfit(f"{misfit.reason}, but not a `custom_optimizer`'s state")
            found[name] = misfit
    return dict(sorted(found.items()))


def _misfit(old: Description, new: Description, may_grow: bool) -> Misfit | None:
    if old["optimizer"] == new["optimizer"] and old["column_shards"] != new["column_shards"]:
        return Misfit(other_column_shards(old["column_shards"], new["column_shards"]))
    for key in ("optimizer", "state"):
        if old[key] != new[key]:
            return Misfit(f"saved with {key} {old[key]}, now {new[key]}")
    return other_shape(old["shape"], new["shape"], may_grow)


def other_column_shards(old: int, new: int) -> str:
    return (
        f"saved in {old} column shards and now in {new}, but row statistics are taken over each "
        "shard and cannot be converted"
    )


def other_shape(old: Sequence[int], new: Sequence[int], is_embedding: bool) -> Misfit | None:
    if list(old) == list(new):
        return None
    reason = f"saved with shape {list(old)}, now {list(new)}"
    if is_embedding and len(old) == len(new) == 2 and old[0] < new[0] and old[1] == new[1]:
        return Misfit(f"{reason}: {_GROW}", has_grown=True)
    return Misfit(reason)


def take_grown(misfits: Misfits) -> set[str]:
    """Those that only have more rows, which are then no longer among the misfits."""
    grown = {name for name, misfit in misfits.items() if misfit.has_grown}
    for name in grown:
        del misfits[name]
    return grown


def refuse_misfits(found: Misfits) -> None:
    if found:
        raise CheckpointError(
            f"the checkpoint does not fit:\n{list_misfits(found)}\n"
            "To go on without the saved state of just these, load with `reset_mismatched=True`"
        )


def list_misfits(found: Misfits) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, misfit in found.items():
        by_reason.setdefault(misfit.reason, []).append(name)
    lines = [f"  {listing(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join([*lines[:20], "  and more"] if len(lines) > 20 else lines)
