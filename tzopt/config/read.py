"""The ways in: a file, a text or a message, to a checked message."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from tzopt.config import schema
from tzopt.config.bind import Node, bind
from tzopt.config.checks.train import BLOCKS, check_train
from tzopt.config.diagnostics import (
    Abandoned,
    ConfigError,
    Diagnostic,
    Report,
    nearest,
    quote,
    render,
    warn,
)
from tzopt.config.names import snake_case
from tzopt.config.scan_text import scan_text
from tzopt.config.source import MAX_BYTES, Source, decode
from tzopt.config.tree import Block
from tzopt.protos.train_pb2 import TrainConfig

Path = str | os.PathLike[str]
ExtraCheck = Callable[[Node, Report], None]
_M = TypeVar("_M", bound=Message)

_PIPELINE_KEYS = ("train_config", "trainConfig")
_OUR_KEYS = {name for field in schema.ROOT.fields for name in (field.name, field.json_name)}
_WANTED = {*_PIPELINE_KEYS, *_OUR_KEYS}
_YAML = r"\A---|^\w+:[ \t]*(#.*)?\n\s+(- |[\w-]+:\s)"
# What `load` has warned of, with a place. A later check of the message need not say it again.
_already_warned: set[tuple[str, str]] = set()


def load(path: Path, overrides: Iterable[str] = ()) -> TrainConfig:
    """Read and check a config file: a `TrainConfig` or a TorchEasyRec pipeline, as text or JSON.

    Each override is `path.to.field=value`. Raises `ConfigError` with every mistake, and gives a
    `ConfigWarning` for what is only unlikely.
    """
    return _accept(*read(lambda report: _open(path, report), overrides))


def loads(text: str, overrides: Iterable[str] = ()) -> TrainConfig:
    """As `load`, from text.

    >>> loads("dense_optimizer { adam_optimizer { lr: 0.1 } }", ["num_steps=50"]).num_steps
    50
    """
    return _accept(*read(lambda _: Source("<string>", text), overrides))


def check(path: Path, overrides: Iterable[str] = ()) -> list[Diagnostic]:
    """Every mistake in a config file. A bad file never raises."""
    return read_file(path, overrides)[1]


def read_file(
    path: Path, overrides: Iterable[str] = (), extra: ExtraCheck | None = None
) -> tuple[TrainConfig, list[Diagnostic]]:
    """What could be read of a file, and its diagnostics."""
    return read(lambda report: _open(path, report), overrides, extra)


def read(
    get_source: Callable[[Report], Source],
    overrides: Iterable[str] = (),
    extra: ExtraCheck | None = None,
) -> tuple[TrainConfig, list[Diagnostic]]:
    if isinstance(overrides, str):
        overrides = [overrides]
    config, report = TrainConfig(), Report()
    with suppress(Abandoned):
        tree = _scan(get_source(report), report)
        block = _train_config(tree, report)
        for number, override in enumerate(overrides, 1):
            from tzopt.config.override import apply_override

            source = Source(f"<override {number}>", override, is_override=True)
            apply_override(block, source, report)
        root = bind("train_config", block, config, report)
        check_train(root, report, is_pipeline=block is not tree)
        if extra:
            extra(root, report)
    return config, report.diagnostics


def recheck(message: Any, overrides: Iterable[str] = ()) -> TrainConfig:
    """A checked copy of a `TrainConfig`, ours or TorchEasyRec's, or of a whole pipeline."""
    if not isinstance(message, Message):
        kind = type(message).__name__
        raise TypeError(f"expected a config message, not a {kind}: read it with tzopt.load(path)")
    if message.DESCRIPTOR.name in ("DenseOptimizer", "SparseOptimizer"):
        raise TypeError(f"expected the whole config, not its {message.DESCRIPTOR.name}")
    if message.DESCRIPTOR.name == "TrainConfig" and not isinstance(message, TrainConfig):
        return recheck_text(f"train_config {{\n{as_text(message)}}}", overrides)
    return recheck_text(as_text(message), overrides)


def recheck_text(text: str, overrides: Iterable[str] = ()) -> TrainConfig:
    config, diagnostics = read(lambda _: Source("<config>", text), overrides)
    return _accept(
        config, [d for d in diagnostics if (d.code, d.message) not in _already_warned], False
    )


def recheck_part(message: Message, into: _M, check: ExtraCheck | None = None) -> _M:
    """Fill `into` from a message like it, holding it to the schema and to `check`."""
    report = Report()
    with suppress(Abandoned):
        tree = scan_text(Source("<config>", as_text(message)), report, wanted=None)
        node = bind(into.DESCRIPTOR.name, tree, into, report)
        if check:
            check(node, report)
    return _accept(into, [d for d in report.diagnostics if d.severity == "error"], False)


def as_text(message: Message, indent: int = 0) -> str:
    # Text, not bytes: TorchEasyRec's rates are `float`, and ours would skip them as unknown.
    return text_format.MessageToString(message, indent=indent)


def _accept(config: _M, diagnostics: list[Diagnostic], remember: bool = True) -> _M:
    if any(d.severity == "error" for d in diagnostics):
        raise ConfigError("\n".join(render(diagnostics)).rstrip(), diagnostics)
    for diagnostic in diagnostics:
        warn(str(diagnostic))
        if remember:
            _already_warned.add((diagnostic.code, diagnostic.message))
    return config


def _open(path: Path, report: Report) -> Source:
    name = os.fsdecode(path)
    nowhere = Source(name, "").span()
    try:
        if stat.S_ISDIR(os.stat(path).st_mode):
            report.abandon("unreadable", nowhere, "this is a folder", "name a file in it")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        help = "for a config's text, use `tzopt.loads`" if "{" in name else "check the path"
        report.abandon("unreadable", nowhere, f"cannot read the file: {cause}", help)
    if len(data) > MAX_BYTES:
        _refuse_size(name, report)
    return Source(name, decode(data))


def _refuse_size(name: str, report: Report) -> None:
    message = f"larger than {MAX_BYTES >> 20} MiB"
    report.abandon("too-large", Source(name, "").span(), message, "check that this is a config")


def _scan(source: Source, report: Report) -> Block:
    text, start = source.text, source.span()
    if len(text) > MAX_BYTES:
        _refuse_size(source.path, report)
    if "\0" in text:
        nowhere = Source(source.path, "").span()
        help = "save it as text: protobuf's text format, or JSON"
        report.abandon("wrong-format", nowhere, "this is a binary file", help)
    first = text.lstrip()[:1]
    if first == "{" or (source.path.lower().endswith(".json") and first in ("[", "/", '"')):
        from tzopt.config.scan_json import scan_json

        return scan_json(source, report, _WANTED)
    if yaml := re.search(_YAML, text[:4096], re.MULTILINE):
        help = "write protobuf's text format: `dense_optimizer { adam_optimizer { lr: 0.001 } }`"
        report.abandon("wrong-format", source.span(yaml.start()), "this looks like YAML", help)
    tree = scan_text(source, report, _WANTED)
    if not tree.entries and not report.diagnostics:
        help = "start with `dense_optimizer { adam_optimizer { lr: 0.001 } }`"
        report.abandon("missing", start, "the config is empty", help)
    return tree


def _train_config(tree: Block, report: Report) -> Block:
    """The block that is ours: a pipeline's `train_config`, or else the whole file."""
    found = [entry for entry in tree.entries if entry.name in _PIPELINE_KEYS]
    block = tree
    if found:
        if found[0].listed or not isinstance(found[0].values[0], Block):
            help = "write `train_config { ... }`"
            report.abandon("bad-value", found[0].span, "`train_config` takes a block", help)
        block = found[0].values[0]
        for entry in found[1:]:
            help = f"merge it into that on line {found[0].span.line}"
            report.add("duplicate", entry.span, "`train_config` is given twice", help)
        for entry in tree.entries:
            if entry.name in _OUR_KEYS:
                message = f"`{entry.name}` is outside `train_config`, where nothing reads it"
                report.add("unknown-field", entry.span, message, "move it in; check the braces")
    if not any(snake_case(entry.name) in BLOCKS for entry in block.entries):
        _explain_foreign(block, report)
    return block


def _explain_foreign(block: Block, report: Report) -> None:
    """Give one error for a file that is not ours, rather than one for each of its lines."""
    for entry in block.entries[:200]:
        if snake_case(entry.name) == "optimizer_config":
            message = "`optimizer_config` is from EasyRec (TensorFlow), not TorchEasyRec"
            help = "write `sparse_optimizer { ... }` and `dense_optimizer { ... }` instead"
            report.abandon("wrong-format", entry.span, message, help)
        if entry.name not in _PIPELINE_KEYS and nearest(entry.name, ["train_config"], cutoff=0.85):
            message = f"unknown name {quote(entry.name)}"
            report.abandon("unknown-field", entry.span, message, "did you mean `train_config`?")
    if len(block.entries) > 5 and not any(
        nearest(entry.name, _OUR_KEYS, cutoff=0.8) for entry in block.entries[:200]
    ):
        message = "there is no `train_config`, `dense_optimizer` or `sparse_optimizer`"
        report.abandon("missing", block.span, message, "check that this is an optimizer config")
