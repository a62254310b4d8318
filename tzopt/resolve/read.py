"""From a file or a text to a checked message."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from tzopt.diagnostics import ConfigError, Diagnostic, Report, Source
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve import loaded
from tzopt.resolve.check_run import check_recipe
from tzopt.resolve.inherit import resolve
from tzopt.resolve.recipe import Recipe
from tzopt.syntax import files
from tzopt.syntax.bind import bind

Path = str | os.PathLike[str]

_MOST_DIAGNOSTICS = 100


class Reading(NamedTuple):
    """As much as could be read, and what is wrong with it."""

    config: TrainConfig
    recipe: Recipe
    report: Report


def load(path: Path, overrides: Iterable[str] = ()) -> TrainConfig:
    """Read and check a config file: a `TrainConfig` or a TorchEasyRec pipeline, as text or JSON.

    Each override is `path.to.field=value`. Raises `ConfigError` with every mistake, and gives a
    `ConfigWarning` for what is only unlikely.
    """
    return _accept(read(path, overrides))


def loads(text: str, overrides: Iterable[str] = ()) -> TrainConfig:
    """As `load`, from text.

    >>> loads("dense_optimizer { adam_optimizer { lr: 0.1 } }", ["num_steps=50"]).num_steps
    50
    """
    return _accept(read(Source("<string>", text), overrides))


def check(path: Path, overrides: Iterable[str] = ()) -> list[Diagnostic]:
    """Every mistake in a config file. A bad file never raises."""
    return read(path, overrides).report.diagnostics


def read(
    origin: Path | Source,
    overrides: Iterable[str] = (),
    extra_checks: Iterable[Callable[[Recipe, Report], None]] = (),
) -> Reading:
    config, recipe, report = TrainConfig(), Recipe(), Report(_MOST_DIAGNOSTICS)
    with suppress(ConfigError):  # the report says why it was abandoned
        source = origin if isinstance(origin, Source) else files.open_source(origin, report)
        tree = files.scan(source, report)
        ours = files.train_config(tree, report)
        for number, text in enumerate([overrides] if isinstance(overrides, str) else overrides, 1):
            from tzopt.syntax.override import apply_override

            apply_override(ours, Source(f"<override {number}>", text, is_override=True), report)
        recipe = resolve(bind("train_config", ours, config, report), ours is not tree)
        check_recipe(recipe, report)
        for extra_check in extra_checks:
            extra_check(recipe, report)
    return Reading(config, recipe, report)


def _accept(reading: Reading) -> TrainConfig:
    reading.report.conclude()
    loaded.remember(reading.config, reading.recipe.written, reading.report.diagnostics)
    return reading.config
