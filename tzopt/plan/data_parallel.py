"""TorchEasyRec leaves a data-parallel table to its dense optimizer, and we do not."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tzopt.diagnostics import Report, listing
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import TableFacts
from tzopt.resolve.name_index import NameIndex
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule

_ADAM = ("beta1", "beta2", "eps")
# For each of its dense optimizers, the nearest sparse one and the settings that mean the same.
_NEAREST = {
    "sgd": ("sgd", ()),
    "adagrad": ("adagrad", ("initial_accumulator_value", "eps")),
    "adam": ("adam", _ADAM),
    "adamw": ("adam", (*_ADAM, "weight_decay")),
    "adadelta": ("adadelta", ("rho", "eps", "weight_decay")),
    "rmsprop": ("rmsprop", ("alpha", "eps", "weight_decay")),
}


def check_data_parallel(
    recipe: Recipe, tables: Sequence[TableFacts], assignments: Sequence[Assignment], report: Report
) -> None:
    """Warn of each such table that no rule of the config selects."""
    in_block = {a.name for a in assignments if a.rule.origin is Origin.BLOCK}
    left = {t.parameter: t.names[0] for t in tables if t.placement == "data_parallel"}
    left = {parameter: name for parameter, name in left.items() if parameter in in_block}
    for rule in recipe.rules_of("dense") if recipe.is_pipeline else ():
        is_block = rule.origin is Origin.BLOCK
        selected = list(left) if is_block else rule.selector.select(NameIndex(left))
        if (names := [left.pop(name) for name in selected]) and rule.optimizer in _NEAREST:
            report.add(
                "changed-meaning",
                recipe.at("sparse_optimizer"),
                f"`sparse_optimizer` trains the data-parallel {listing(names)}, which TorchEasyRec "
                f"leaves to the {rule.optimizer} of `{rule.name}`",
                _remedy(rule, names),
            )


def _remedy(dense: Rule, tables: list[str]) -> str:
    optimizer, shared = _NEAREST[str(dense.optimizer)]
    settings = {"lr": dense.lr} | {key: dense.settings[key] for key in shared}
    schedule = dense.written.schedule and dense.written.schedule.written
    blocks = [
        _as_text(f"{optimizer}_optimizer", settings),
        _as_text(schedule.name, schedule.values) if schedule else "constant_learning_rate { }",
    ]
    lost = [key for key, value in dense.settings.items() if value and key not in (*shared, "fused")]
    return (
        f"to keep that{f' but for {listing(lost)}' if lost else ''}, on the rows that are looked "
        f"up, add `table_optimizers {{ table: {json.dumps(tables)} {' '.join(blocks)} }}`; "
        "inside TorchEasyRec, as an override"
    )


def _as_text(name: str, values: Mapping[str, Any]) -> str:
    return " ".join([name, "{", *(f"{key}: {json.dumps(v)}" for key, v in values.items()), "}"])
