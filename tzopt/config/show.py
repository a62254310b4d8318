"""A config as it will be used, with its defaults written out: the record of a run."""

from __future__ import annotations

import json
from typing import Literal

from google.protobuf import json_format, text_format

from tzopt.config import schema
from tzopt.config.bind import Node
from tzopt.config.checks.blocks import rules_of
from tzopt.config.checks.schedules import own_rates
from tzopt.config.read import as_text, read, recheck
from tzopt.config.source import Source
from tzopt.protos.train_pb2 import TrainConfig

Format = Literal["text", "json"]

# Writing the first draws a warning while the second is off.
_SWITCHES = {"max_gradient": "gradient_clipping", "eps2": "scale_parameter"}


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
      }
      strict_matching: false
      enable_state_sharding: false
    }
    """
    if format not in ("text", "json"):
        raise ValueError(f'`format` is "text" or "json", not {format!r}')
    complete = with_defaults(as_text(recheck(config)))
    if format == "text":
        return to_text(complete)
    fields = json_format.MessageToDict(complete, preserving_proto_field_name=True)
    return json.dumps(fields, indent=2) + "\n"


def with_defaults(text: str) -> TrainConfig:
    """The config in a text that has no errors, with every default set that can be."""
    return read(lambda _: Source("<config>", text), extra=lambda root, _: _set_defaults(root))[0]


def to_text(config: TrainConfig) -> str:
    """The same bytes on every protobuf, and none that a terminal would act on."""
    text = text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
    return "".join(
        c if c.isprintable() or c == "\n" else "".join(f"\\{byte:03o}" for byte in c.encode())
        for c in text
    )


def _set_defaults(node: Node, parents: tuple[Node, ...] = ()) -> None:
    field: schema.Field
    for field in node.message.DESCRIPTOR.fields:
        for child in node.children.get(field.name, ()):
            _set_defaults(child, (*parents, node))
        is_unset = field.has_default_value and node.lacks(field.name)
        if is_unset and not _must_stay_unset(field.name, node, parents):
            setattr(node.message, field.name, field.default_value)


def _must_stay_unset(field: str, node: Node, parents: tuple[Node, ...]) -> bool:
    """Whether writing the default would mean something else, or draw a diagnostic."""
    if node.name == "constant_learning_rate" and not node.spans:
        return True  # only an empty one reports `by_epoch`, as TorchEasyRec's does
    if node.name == "grad_clipping":
        return field != "clipping_type" and node["clipping_type"].lower() == "none"
    if field in _SWITCHES:
        return not node[_SWITCHES[field]]
    if field == "lr":
        return node["relative_step"] or not _uses_lr(owner=parents[-1], block=parents[1])
    if field == "lr_scale":
        return bool(node["frozen"])
    if field == "by_epoch":
        return parents[-1].name == "phases"
    return field == "warmup_size" and node.has("warmup_ratio")


def _uses_lr(owner: Node, block: Node) -> bool:
    """Whether any schedule starts from the `lr` of the optimizer that `owner` names."""
    heirs = [r for r in rules_of(owner) if r.lacks("optimizer", "lr") and not r["frozen"]]
    return any(
        own_rates(user.child("learning_rate") or block.child("learning_rate")) is None
        for user in (owner, *heirs)
    )
