"""From another tool's file to a config's text, with every diagnostic placed in that file."""

from __future__ import annotations

import os
import re

from tzopt.convert import easyrec, trainer
from tzopt.convert.keys import MAX_VALUES, TOO_MANY_VALUES, Fields, Keys, as_tree
from tzopt.convert.scan_yaml import scan_yaml
from tzopt.convert.trainer_tools import TRAINER_TOOLS, recognise
from tzopt.diagnostics import Report, Source, printable
from tzopt.protos.train_pb2 import TrainConfig
from tzopt.resolve.check_run import check_recipe
from tzopt.resolve.inherit import resolve
from tzopt.resolve.show import to_text
from tzopt.syntax import files
from tzopt.syntax.bind import bind
from tzopt.syntax.names import snake_case
from tzopt.syntax.size import values_in
from tzopt.syntax.tree import Braces

TOOLS = (*TRAINER_TOOLS, "trainer", "easyrec")
"""`trainer` is any of those before it."""

_EASYRECS = ("train_config", "optimizer_config")
_TEXT_FORMAT = re.compile(
    r"^[ \t]*(train_config|optimizer_config|(dense|sparse)_optimizer)[ \t]*:?\s*\{", re.MULTILINE
)


def convert(source: Source, tool: str | None, steps: int | None, report: Report) -> tuple[str, str]:
    """The config's text, and whose file it was taken for: without a `tool`, the keys tell.

    `steps` counts updates, as the tools do.
    """
    keys = Keys(_scan(source, tool, report), report)
    report.raise_errors()
    if "dense_optimizer" in keys or "sparse_optimizer" in keys:
        message = "this is a config already"
        report.abandon("wrong-format", keys.span, message, "give it to `tzopt check`")
    title, fields = _fields(keys, tool, steps)
    tree, config = as_tree(fields, source.span()), TrainConfig()
    check_recipe(resolve(bind("train_config", tree, config, report), False), report)
    report.raise_errors()
    name = printable(os.path.basename(source.path))
    comments = [f"Converted from {name}, read as a file for {title}."]
    comments += [f"Line {d.line}: {d.message}." for d in report.diagnostics if d.code == "inexact"]
    return "".join(f"# {comment}\n" for comment in comments) + to_text(config), title


def _fields(keys: Keys, name: str | None, steps: int | None) -> tuple[str, Fields]:
    is_easyrec = name == "easyrec" or (name is None and any(key in keys for key in _EASYRECS))
    read = [e for e in keys.unread_entries() if not is_easyrec or snake_case(e.name) in _EASYRECS]
    if sum(1 for _ in values_in(read)) > MAX_VALUES:
        keys.report.abandon("too-large", keys.span, *TOO_MANY_VALUES)
    if is_easyrec:
        return "EasyRec", easyrec.convert(keys, steps)
    trainer.refuse_other_kinds(keys)
    tool = TRAINER_TOOLS.get(name or "") or recognise(keys)
    return tool.title, trainer.convert(keys, steps, tool)


def _scan(source: Source, tool: str | None, report: Report) -> Braces:
    is_yaml = source.path.lower().endswith((".yaml", ".yml"))
    is_json = source.text.lstrip().startswith(("{", "//", "/*"))
    if not is_yaml and (is_json or tool == "easyrec" or _TEXT_FORMAT.search(source.text)):
        return files.scan_any(source, report, wanted=None)
    return scan_yaml(source, report)
