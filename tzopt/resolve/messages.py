"""From a message that a program hands us, ours or TorchEasyRec's, to a checked Recipe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from tzopt.catalog.schedule import OPEN, Schedule
from tzopt.diagnostics import Report, Section, Source
from tzopt.diagnostics.places import from_python
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve import loaded
from tzopt.resolve.check_run import check_recipe
from tzopt.resolve.check_schedules import check_length_is_known, check_schedule
from tzopt.resolve.fit import schedule_of
from tzopt.resolve.inherit import resolve
from tzopt.resolve.recipe import Recipe
from tzopt.syntax import files
from tzopt.syntax.bind import bind
from tzopt.syntax.scan_text import scan_text


def as_text(message: Message, field: str | None = None) -> str:
    # Text, not bytes: TorchEasyRec's rates are `float`, and ours would skip them as unknown.
    if field is None:
        return text_format.MessageToString(message)
    return f"{field} {{\n{text_format.MessageToString(message, indent=2)}}}"


def whole_config_text(config: object) -> str:
    if not isinstance(config, Message):
        kind = type(config).__name__
        reader = "tzopt.loads(mapping)" if isinstance(config, Mapping) else "tzopt.load(path)"
        raise TypeError(f"expected a config message, not a {kind}: read it with {reader}")
    if config.DESCRIPTOR.name in ("DenseOptimizer", "SparseOptimizer"):
        raise TypeError(f"expected the whole config, not its {config.DESCRIPTOR.name}")
    is_foreign = config.DESCRIPTOR.name == "TrainConfig" and not isinstance(config, TrainConfig)
    return as_text(config, "train_config" if is_foreign else None)


@contextmanager
def checking(
    message: Message, block: str | None = None, **replaced: Any
) -> Iterator[tuple[Recipe, Report]]:
    """The Recipe of a config, or of one `block` of it, and a report for the caller to add to.

    `replaced` are fields of the run that the caller knows better; None leaves one as it is.
    On leaving, the report's errors are raised, or else its new warnings given.
    """
    text = as_text(message, block) if block else whole_config_text(message)
    report, (root, already_given, is_pipeline) = Report(), loaded.recall(message)
    if root is None:
        tree = files.scan(Source("<config>", text), report)
        ours = files.train_config(tree, report)
        if is_pipeline := ours is not tree:
            files.add_pipeline_defaults(ours)
        root = bind("train_config", ours, TrainConfig(), report)
    elif block:
        root = Section(spans={block: [root.span]}, children={block: [root]})
    if given := {name: value for name, value in replaced.items() if value is not None}:
        root = root.overridden(from_python("<call>", given), *given)
    recipe = resolve(root, is_pipeline)
    check_recipe(recipe, report)
    report.raise_errors()
    yield recipe, report
    report.conclude(already_given)


def checked_schedule(owner: Message, length: int | None) -> Schedule:
    """That of a message which holds nothing else, as a scheduler's constructor makes one."""
    report = Report()
    tree = scan_text(Source("<config>", as_text(owner)), report, wanted=None)
    schedule = schedule_of(bind("", tree, type(owner)(), report), length or OPEN, length or OPEN)
    assert schedule
    check_schedule(schedule, None, report)
    check_length_is_known(schedule, "pass `num_steps`", report)
    report.raise_errors()
    return schedule
