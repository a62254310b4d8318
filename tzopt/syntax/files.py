"""A file to a source, and a source in any of our forms to the tree of its `train_config`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container

from tzopt.diagnostics import Report, Source, nearest, quote, respell
from tzopt.syntax import schema
from tzopt.syntax.names import snake_case
from tzopt.syntax.scan_text import scan_text
from tzopt.syntax.tree import Braces, Scalar, TreeEntry

MAX_BYTES = 16 * 2**20
FIRST_STEP = "start with `dense_optimizer { adam_optimizer { lr: 0.001 } }`"
PIPELINE_KEYS = ("train_config", "trainConfig")

_OUR_KEYS = {name for field in schema.ROOT.fields for name in (field.name, field.json_name)}
_WANTED = {*PIPELINE_KEYS, *_OUR_KEYS}
_YAML = r"\A---|^\w+:[ \t]*(#.*)?\n\s+(- |[\w-]+:\s)"
_TRAINER_ARGUMENT = (
    r'(?:^|")(?:learning_rate"?: *"?[\d.]|'
    r'(?:lr_scheduler_type|num_train_epochs|model_name_or_path|per_device_train_batch_size)"?:)'
)
_MAX_ESCAPES = 1_000_000  # the scanners' patterns keep memory for each
_TOO_LARGE = f"larger than {MAX_BYTES >> 20} MiB", "check that this is a config"


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 become surrogates: harmless in a comment, reported in a value."""
    return data.decode(json.detect_encoding(data), "surrogateescape")


def open_source(path: str | os.PathLike[str], report: Report) -> Source:
    name = os.fsdecode(path)
    nowhere = Source(name).span()
    if os.path.isdir(path):
        report.abandon("unreadable", nowhere, "this is a folder", "name a file in it")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        help = "for a config's text, use `tzopt.loads`" if "{" in name else "check the path"
        report.abandon("unreadable", nowhere, f"cannot read the file: {cause}", help)
    if len(data) > MAX_BYTES:
        report.abandon("too-large", nowhere, *_TOO_LARGE)
    try:
        return Source(name, decode(data))
    except UnicodeDecodeError as error:
        message = f"this is a binary file, or damaged {error.encoding}"
        report.abandon("wrong-format", nowhere, message, "save it as UTF-8 text")


def scan(source: Source, report: Report) -> Braces:
    """The tree of a config in protobuf's format or in JSON."""
    is_ours = any(w in source.text for w in ("_optimizer", "Optimizer", "extends", *PIPELINE_KEYS))
    if not is_ours and (found := re.search(_TRAINER_ARGUMENT, source.text[:65536], re.MULTILINE)):
        message = "this looks like a Trainer's arguments, in YAML or JSON"
        help = "make a config of it with `tzopt convert`"
        report.abandon("wrong-format", source.span(found.start()), message, help)
    return scan_any(source, report, _WANTED)


def scan_any(source: Source, report: Report, wanted: Container[str] | None) -> Braces:
    """The same for any such text. Of its top-level blocks, the `wanted` are filled, or all."""
    text, nowhere = source.text, Source(source.path).span()
    if len(text) > MAX_BYTES:
        report.abandon("too-large", nowhere, *_TOO_LARGE)
    if "\0" in text:
        help = "save it as text: protobuf's text format, or JSON"
        report.abandon("wrong-format", nowhere, "this is a binary file", help)
    if text.count("\\") > _MAX_ESCAPES:
        message = f"more than {_MAX_ESCAPES:,} backslashes"
        report.abandon("too-large", nowhere, message, "check that this is a config")
    first = text.lstrip()[:1]
    if first == "{" or (source.path.lower().endswith(".json") and first in ("[", "/", '"')):
        from tzopt.syntax.scan_json import scan_json

        return scan_json(source, report, wanted)
    if yaml := re.search(_YAML, text[:4096], re.MULTILINE):
        help = "write protobuf's text format: `dense_optimizer { adam_optimizer { lr: 0.001 } }`"
        help += "; `tzopt convert` reads a Trainer's YAML"
        report.abandon("wrong-format", source.span(yaml.start()), "this looks like YAML", help)
    tree = scan_text(source, report, wanted)
    if not tree.entries and not report.diagnostics:
        report.abandon("missing", source.span(), "the config is empty", FIRST_STEP)
    return tree


def train_config(tree: Braces, report: Report) -> Braces:
    """The part that is ours: a pipeline's `train_config`, or else the whole file."""
    found = [entry for entry in tree.entries if entry.name in PIPELINE_KEYS]
    ours = tree
    if found:
        if not isinstance(inside := found[0].single, Braces):
            help = "write `train_config { ... }`"
            report.abandon("bad-value", found[0].span, "`train_config` takes a block", help)
        ours = inside
        for entry in found[1:]:
            help = f"merge it into that on line {found[0].span.line}"
            report.add("duplicate", entry.span, "`train_config` is given twice", help)
        for entry in tree.entries:
            if entry.name in _OUR_KEYS:
                message = f"`{entry.name}` is outside `train_config`, where nothing reads it"
                report.add("unknown-field", entry.span, message, "move it in; check the braces")
    if not any(snake_case(entry.name) in schema.BLOCKS for entry in ours.entries):
        _explain_foreign(ours, report)
    return ours


def add_pipeline_defaults(ours: Braces) -> None:
    """Write out what means something else to TorchEasyRec, so that the message keeps it."""
    for dense in _blocks(ours, "dense_optimizer"):
        for ema in _blocks(dense, "ema"):
            _set_default(ema, "buffers", "false")
    # Without these two, each of its batches is an update.
    if {"gradient_accumulation_steps", "grad_scaler"} & {snake_case(e.name) for e in ours.entries}:
        _set_default(ours, "schedule_unit", "STEPS")


def _set_default(tree: Braces, name: str, value: str) -> None:
    if not any(snake_case(entry.name) == name for entry in tree.entries):
        tree.entries.append(TreeEntry(name, tree.span, [Scalar("word", value, tree.span)]))


def _blocks(tree: Braces, name: str) -> list[Braces]:
    values = (v for entry in tree.entries if snake_case(entry.name) == name for v in entry.values)
    return [value for value in values if isinstance(value, Braces)]


def _explain_foreign(ours: Braces, report: Report) -> None:
    """Give one error for a file that is not ours, rather than one for each of its lines."""
    for entry in ours.entries[:200]:
        if snake_case(entry.name) == "optimizer_config":
            message = "`optimizer_config` is from EasyRec (TensorFlow), not TorchEasyRec"
            help = "`tzopt convert` makes a `sparse_optimizer` and a `dense_optimizer` of it"
            report.abandon("wrong-format", entry.span, message, help)
        if entry.name not in PIPELINE_KEYS and nearest(entry.name, ["train_config"], cutoff=0.85):
            message, help = f"unknown name {quote(entry.name)}", "did you mean `train_config`?"
            fixes = respell(entry.span, ["train_config"])
            report.abandon("unknown-field", entry.span, message, help, fixes)
    if len(ours.entries) > 5 and not any(
        nearest(entry.name, _OUR_KEYS, cutoff=0.8) for entry in ours.entries[:200]
    ):
        message = "there is no `train_config`, `dense_optimizer` or `sparse_optimizer`"
        report.abandon("missing", ours.span, message, "check that this is an optimizer config")
