"""`extends`: from a file to the one tree of it and all its bases."""

from __future__ import annotations

import os
from collections.abc import Callable

from tzopt.diagnostics import Report, Source, Span, quote
from tzopt.syntax import files, schema
from tzopt.syntax.merge import merged
from tzopt.syntax.size import values_in
from tzopt.syntax.tree import MAX_VALUES, TOO_MANY_VALUES, Braces, Scalar
from tzopt.syntax.values import BadValue, convert

MAX_FILES = 32

OpenBase = Callable[[str, Report], Source]

_FORM = 'write `extends: "base.config"` once; a base may extend another'


def flatten(source: Source, open_base: OpenBase, report: Report) -> tuple[Braces, bool]:
    """The tree that is ours, and whether any of its files is a TorchEasyRec pipeline."""
    chain, trees = [source.path], []
    size, values, is_pipeline = len(source.text), 0, False
    while True:
        whole = files.scan(source, report)
        trees.append(ours := files.train_config(whole, report))
        is_pipeline |= ours is not whole
        link = _take_link(ours, report)
        if link or len(trees) > 1:  # the scanners hold a single file to this limit
            values += sum(1 for _ in values_in(ours.entries))
        if values > MAX_VALUES:
            report.abandon("too-large", source.span(), *TOO_MANY_VALUES)
        if link is None:
            break
        path = _base_path(source.path, link.text)
        _check_link(chain, path, link.span, report)
        report.note_chain(chain := [*chain, path])
        source = open_base(path, report)
        if (size := size + len(source.text)) > files.MAX_BYTES:
            message = f"with its bases, this config is larger than {files.MAX_BYTES >> 20} MiB"
            report.abandon("too-large", link.span, message, "check that they are all configs")
    flat = trees.pop()
    for tree in reversed(trees):
        flat = merged(flat, tree, schema.ROOT)
    return flat, is_pipeline


def _base_path(path: str, written: str) -> str:
    """Where the base is that the file at `path` names. A link counts as the file it leads to."""
    folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
    if "\0" in written:  # which no file's name has, and `os.path` refuses
        return written
    joined = os.path.join(folder, os.path.expanduser(written))
    short = os.path.normpath(joined)  # which is another file if `..` leaves a linked folder
    return short if os.path.realpath(short) == os.path.realpath(joined) else joined


def _take_link(tree: Braces, report: Report) -> Scalar | None:
    """Take `extends` out of the tree. Without a usable base, nothing else can be judged."""
    found = [entry for entry in tree.entries if entry.name == "extends"]
    if not found:
        return None
    if len(found) > 1:
        report.abandon("duplicate", found[1].span, "`extends` is given twice", _FORM)
    (entry,) = found
    if not isinstance(link := entry.single, Scalar) or link.kind == "broken":
        report.abandon("bad-value", entry.span, "`extends` takes one path", _FORM)
    try:
        convert(schema.field_named(schema.ROOT, "extends"), link, report)
    except BadValue as bad:
        report.abandon(bad.code, link.span, bad.message, bad.help, bad.fixes)
    tree.entries.remove(entry)
    return link


def _check_link(chain: list[str], path: str, span: Span, report: Report) -> None:
    if not os.path.isfile(path):
        help = "give a file's path, relative to the folder of this one"
        report.abandon("unreadable", span, f"there is no file {quote(path, 300)}", help)
    if os.path.realpath(path) in map(os.path.realpath, chain):
        message = f"`extends` goes in a circle, back to {quote(path, 300)}"
        report.abandon("conflict", span, message, "remove one `extends`")
    if len(chain) == MAX_FILES:
        message = f"this chain of `extends` has more than {MAX_FILES} files"
        report.abandon("too-large", span, message, "flatten a base with `tzopt show`")
