"""From a file or a text to a checked message."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tzopt.diagnostics import ConfigError, Diagnostic, Report, Source
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve import loaded
from tzopt.resolve.check_run import check_recipe
from tzopt.resolve.inherit import resolve
from tzopt.resolve.recipe import Recipe
from tzopt.syntax import files
from tzopt.syntax.bind import bind
from tzopt.syntax.extends import OpenBase, flatten
from tzopt.syntax.size import check_size
from tzopt.syntax.tree import Braces

Path = str | os.PathLike[str]
Input = Path | Source | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]

_MOST_DIAGNOSTICS = 100


class Reading(NamedTuple):
    """As much as could be read, and what is wrong with it."""

    config: TrainConfig
    recipe: Recipe
    report: Report


def load(path: Path, overrides: Overrides = ()) -> TrainConfig:
    """Read and check a config file: a `TrainConfig` or a TorchEasyRec pipeline, as text or JSON.

    `overrides` are texts of the form `path.to.field=value`, or a mapping. Raises `ConfigError` with
    every mistake, and gives a `ConfigWarning` for what is only unlikely.
    """
    if isinstance(path, Mapping):
        raise TypeError("`tzopt.load` takes a path: read a mapping with `tzopt.loads`")
    return _accept(read(path, overrides, must_be_quick=False))


def loads(text: str | Mapping[str, Any], overrides: Overrides = ()) -> TrainConfig:
    """As `load`, from text, a dict or an OmegaConf node. It reads no file, so has no `extends`.

    >>> loads("dense_optimizer { adam_optimizer { lr: 0.1 } }", ["num_steps=50"]).num_steps
    50
    >>> loads({"dense_optimizer": {"adam_optimizer": {"lr": 0.1}}}, {"num_steps": 50}).num_steps
    50
    """
    given = text if isinstance(text, Mapping) else Source("<string>", text)
    return _accept(read(given, overrides, open_base=None, must_be_quick=False))


def check(path: Path, overrides: Overrides = ()) -> list[Diagnostic]:
    """Every mistake in a config file. A bad file never raises."""
    return read(path, overrides).report.diagnostics


def read(
    given: Input,
    overrides: Overrides = (),
    extra_checks: Iterable[Callable[[Recipe, Report], None]] = (),
    open_base: OpenBase | None = files.open_source,
    must_be_quick: bool = True,
) -> Reading:
    """A command or an editor must answer quickly. A training run opens a slow config too."""
    config, recipe, report = TrainConfig(), Recipe(), Report(_MOST_DIAGNOSTICS)
    with suppress(ConfigError):  # the report says why it was abandoned
        tree, is_pipeline = _tree_of(given, open_base, report)
        if overrides:
            from tzopt.syntax.override import apply_overrides

            apply_overrides(tree, overrides, report)
        if is_pipeline:
            files.add_pipeline_defaults(tree)
        if must_be_quick:
            check_size(tree, report)
        recipe = resolve(bind("train_config", tree, config, report), is_pipeline)
        check_recipe(recipe, report)
        for extra_check in extra_checks:
            extra_check(recipe, report)
    return Reading(config, recipe, report)


def _tree_of(given: Input, open_base: OpenBase | None, report: Report) -> tuple[Braces, bool]:
    if isinstance(given, Mapping):
        from tzopt.syntax.scan_mapping import scan_mapping

        whole = scan_mapping(given, report)
    else:
        source = given if isinstance(given, Source) else files.open_source(given, report)
        if open_base:
            return flatten(source, open_base, report)
        whole = files.scan(source, report)
    ours = files.train_config(whole, report)
    return ours, ours is not whole


def _accept(reading: Reading) -> TrainConfig:
    reading.report.conclude()
    recipe, warnings = reading.recipe, reading.report.diagnostics
    loaded.remember(reading.config, recipe.written, warnings, recipe.is_pipeline)
    return reading.config
