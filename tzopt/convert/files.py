"""From another tool's file to a config's text, with every diagnostic placed in that file."""

from __future__ import annotations

import os
import re
from typing import Any

from tzopt.convert import easyrec, trainer
from tzopt.convert.keys import Fields, Given, Keys
from tzopt.convert.scan_yaml import scan_yaml
from tzopt.diagnostics import Report, Source, Span, printable
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve.check_run import check_recipe
from tzopt.resolve.inherit import resolve
from tzopt.resolve.show import to_text
from tzopt.syntax import files
from tzopt.syntax.bind import bind
from tzopt.syntax.tree import Braces, Scalar, TreeEntry

TOOLS = {"trainer": trainer.convert, "easyrec": easyrec.convert}

_TEXT_FORMAT = re.compile(
    r"^[ \t]*(train_config|optimizer_config|(dense|sparse)_optimizer)[ \t]*:?\s*\{", re.MULTILINE
)


def convert(source: Source, tool: str | None, steps: int | None, report: Report) -> str:
    """`steps` counts updates, as the tools do. Without a `tool`, the keys tell which."""
    keys = Keys(_scan(source, tool, report), report)
    report.raise_errors()
    if "dense_optimizer" in keys or "sparse_optimizer" in keys:
        message = "this is a config already"
        report.abandon("wrong-format", keys.span, message, "give it to `tzopt check`")
    is_easyrec = "train_config" in keys or "optimizer_config" in keys
    tool = tool or ("easyrec" if is_easyrec else "trainer")
    tree, config = _braces(TOOLS[tool](keys, steps), source.span()), TrainConfig()
    check_recipe(resolve(bind("train_config", tree, config, report), False), report)
    report.raise_errors()
    comments = [f"Converted from {printable(os.path.basename(source.path))}."]
    comments += [f"Line {d.line}: {d.message}." for d in report.diagnostics if d.code == "inexact"]
    return "".join(f"# {comment}\n" for comment in comments) + to_text(config)


def _scan(source: Source, tool: str | None, report: Report) -> Braces:
    is_yaml = source.path.lower().endswith((".yaml", ".yml"))
    is_json = source.text.lstrip().startswith("{")
    if not is_yaml and (is_json or tool == "easyrec" or _TEXT_FORMAT.search(source.text)):
        return files.scan_any(source, report, wanted=None)
    return scan_yaml(source, report)


def _braces(fields: Fields, span: Span) -> Braces:
    """Our config as a tree whose places are the source's, so that the usual checks point there."""
    entries = []
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        entries += [TreeEntry(name, span, [_value(item, span)]) for item in items]
    return Braces(entries, span)


def _value(value: Any, span: Span) -> Scalar | Braces:
    if isinstance(value, Given):
        return _value(*value)
    if isinstance(value, dict):
        return _braces(value, span)
    if isinstance(value, str):
        return Scalar("string", value, span, json=True)
    # Fifteen digits, so that a tenth of 2e-5 is written as 2e-6.
    text = f"{value:.15g}" if isinstance(value, float) else str(value).lower()
    return Scalar("word", text, span, json=True)
