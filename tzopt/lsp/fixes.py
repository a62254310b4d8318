"""Quick fixes. Each is tried on a copy of the text, and offered only if it mends it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lsprotocol import types

from tzopt.diagnostics import Diagnostic, Fix
from tzopt.lsp.checking import Checked, OpenFiles, check
from tzopt.lsp.document import Document

# Each trial is a whole check, so a selection with many mistakes gets fixes for the first few.
_MOST_MISTAKES = 10
# These say that a replacement does not fit its place. Others, such as a value out of range under
# the mended name, were there before and only come to light.
_SIGNS_OF_A_BAD_FIX = ("syntax", "unknown-field", "bad-value", "duplicate")
_UP_TO_THE_VALUE = re.compile(r"[\s:]*")


def quick_fixes(
    document: Document, asked: types.Range, open_files: OpenFiles
) -> Iterator[types.CodeAction]:
    """For the mistakes on the lines of `asked`: a cursor is seldom on the very word."""
    checked = check(document, open_files)
    near = [
        found
        for found in checked.own
        if found.line - 1 <= asked.end.line and asked.start.line <= found.end_line - 1
    ]
    cursor = document.offset(asked.start)
    near.sort(key=lambda found: abs(document.span_of(found).start - cursor))
    for found in near[:_MOST_MISTAKES]:
        fixes = [fix for fix in found.fixes if _mends(fix, found, checked, open_files)]
        for fix in fixes:
            edit = document.edit(document.source.span(fix.start, fix.end), fix.text)
            yield types.CodeAction(
                title=fix.title,
                kind=types.CodeActionKind.QuickFix,
                diagnostics=[checked.for_editor(found)],
                is_preferred=len(fixes) == 1,
                edit=types.WorkspaceEdit(changes={document.uri: [edit]}),
            )


def _mends(fix: Fix, found: Diagnostic, before: Checked, open_files: OpenFiles) -> bool:
    document, old = before.document, before.document.source.text
    new = old[: fix.start] + fix.text + old[fix.end :]
    after = check(Document(document.uri, new, document.encoding), open_files)
    if _duplicates(after) > _duplicates(before):  # reported at the later one, wherever that is
        return False
    mistake, codes = document.span_of(found), (found.code, *_SIGNS_OF_A_BAD_FIX)
    start, end = min(fix.start, mistake.start), max(fix.end, mistake.end)
    if gap := _UP_TO_THE_VALUE.match(old, end):  # a new name must suit the value after it
        end = gap.end()
    growth = len(new) - len(old)
    return _count(after, codes, start, end + growth) < _count(before, codes, start, end)


def _duplicates(checked: Checked) -> int:
    return sum(found.code == "duplicate" for found in checked.own)


def _count(checked: Checked, codes: tuple[str, ...], start: int, end: int) -> int:
    spans = (checked.document.span_of(found) for found in checked.own if found.code in codes)
    return sum(start <= span.start <= end for span in spans)
