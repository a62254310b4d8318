"""A config as it will be used, with its defaults written out: the record of a run."""

from __future__ import annotations

import json
from typing import Literal

from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from tzopt.diagnostics import Section, Source, Span
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve.messages import checking, whole_config_text
from tzopt.resolve.read import read
from tzopt.resolve.recipe import Recipe
from tzopt.syntax import schema

Format = Literal["text", "json"]


def show(config: TrainConfig, format: Format = "text") -> str:
    """The config with its defaults written out. It loads again, and trains the same.

    >>> import tzopt
    >>> print(show(tzopt.loads("dense_optimizer { rmsprop_optimizer { lr: 0.1 } }")), end="")
    dense_optimizer {
      rmsprop_optimizer {
        lr: 0.1
        alpha: 0.99
        eps: 1e-08
        weight_decay: 0.0
        momentum: 0.0
        centered: false
      }
      strict_matching: false
      enable_state_sharding: false
      compile: false
    }
    partial_window: CARRY
    track_grad_norms: false
    schedule_unit: UPDATES
    """
    if format not in ("text", "json"):
        raise ValueError(f'`format` is "text" or "json", not {format!r}')
    with checking(config):
        complete = with_defaults(whole_config_text(config))
    return as_record(complete, format)


def as_record(complete: TrainConfig, format: Format) -> str:
    if format == "text":
        return to_text(complete)
    fields = json_format.MessageToDict(complete, preserving_proto_field_name=True)
    return json.dumps(fields, indent=2) + "\n"


def with_defaults(text: str) -> TrainConfig:
    """The config in a text that has no errors, with every default set that can be."""
    config, recipe, _ = read(Source("<config>", text), must_be_quick=False)
    fill_defaults(config, recipe)
    return config


def fill_defaults(config: TrainConfig, recipe: Recipe) -> None:
    """Both are from one reading."""
    _set_defaults(config, recipe.written, _idle_settings(recipe), is_phase=False)


def to_text(config: TrainConfig) -> str:
    """The same bytes on every protobuf, and none that a terminal would act on."""
    text = text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
    if text.replace("\n", "").isprintable():
        return text
    return "".join(
        c if c.isprintable() or c == "\n" else "".join(f"\\{byte:03o}" for byte in c.encode())
        for c in text
    )


def _idle_settings(recipe: Recipe) -> set[tuple[Span, str]]:
    """Each optimizer's place, with each of its settings that no rule would use."""
    idle, used = set[tuple[Span, str]](), set[tuple[Span, str]]()
    for rule in (rule for rule in recipe.rules if not rule.frozen):
        optimizer = rule.written.optimizer
        is_used = {name: bool(optimizer[switch]) for name, switch in rule.spec.switches.items()}
        is_used["lr"] = rule.uses_lr and optimizer.lacks("lr")
        for name in is_used:
            (used if is_used[name] else idle).add((optimizer.span, name))
    return idle - used


def _set_defaults(
    message: Message, section: Section, idle: set[tuple[Span, str]], is_phase: bool
) -> None:
    field: schema.Field
    for field in message.DESCRIPTOR.fields:
        held = getattr(message, field.name)
        inner = held if schema.is_repeated(field) else [held]
        for part, child in zip(inner, section.children.get(field.name, ()), strict=False):
            _set_defaults(part, child, idle, section.name == "phases")
        is_unset = field.has_default_value and section.lacks(field.name)
        is_idle = (section.span, field.name) in idle
        if is_unset and not is_idle and not _must_stay_unset(field.name, section, is_phase):
            setattr(message, field.name, field.default_value)


def _must_stay_unset(field: str, section: Section, is_phase: bool) -> bool:
    """Whether writing the default would mean something else, or draw a diagnostic."""
    if section.name == "constant_learning_rate" and not section.spans:
        return True  # only an empty one reports `by_epoch`, as TorchEasyRec's does
    if section.name == "grad_clipping":
        return field != "clipping_type" and section["clipping_type"].lower() == "none"
    if field == "lr_scale":
        return bool(section["frozen"])
    if field == "by_epoch":
        return is_phase
    return field == "warmup_size" and section.has("warmup_ratio")
