"""Finding the configs in a folder."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from tzopt.diagnostics import printable
from tzopt.syntax.files import MAX_BYTES, decode

_TEXT_SUFFIXES = (".config", ".txtpb", ".textproto")


def configs_in(top: str) -> Iterator[str]:
    """Hidden names are left out. What might hold a config and is not read is named on stderr."""
    folders = [top]  # `os.walk` recurses, and would overflow the stack in a very deep folder
    while folders:
        with os.scandir(folders.pop()) as found:
            entries = sorted((e for e in found if e.name[0] != "."), key=lambda entry: entry.name)
        inner = []
        for entry in entries:
            name, path = entry.name.lower(), entry.path
            if os.path.isdir(path) and entry.is_symlink():
                _skip(path, "is a linked folder; name it to check it")
            elif entry.is_dir(follow_symlinks=False) and not os.access(path, os.R_OK | os.X_OK):
                _skip(path, "cannot be read")
            elif entry.is_dir(follow_symlinks=False):
                inner.append(path)
            elif not name.endswith((*_TEXT_SUFFIXES, ".json")):
                continue
            elif os.path.exists(path) and not os.path.isfile(path):
                _skip(path, "is a pipe or a device")
            elif name.endswith(_TEXT_SUFFIXES) or _may_be_ours(path):
                yield path
        folders += reversed(inner)


def _skip(path: str, reason: str) -> None:
    print(f"note: skipped {printable(path)}, which {reason}", file=sys.stderr)


def _may_be_ours(path: str) -> bool:
    """Folders of configs also hold JSON of other kinds, such as a model's or a tokenizer's."""
    try:
        with open(path, "rb") as file:
            text = decode(file.read(MAX_BYTES))
    except (OSError, UnicodeDecodeError):
        return True  # so that it is reported
    return bool(
        re.search(r'(?i)train_?config|(dense|sparse)_?optimi|"extends": *"[^"]*\.config"', text)
    )
