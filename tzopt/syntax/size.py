"""The limits on a whole config, which keep the time to check or to trace it short."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tzopt.diagnostics import Report
from tzopt.syntax import schema
from tzopt.syntax.names import snake_case
from tzopt.syntax.tree import MAX_VALUES, Braces, Scalar, TreeEntry

BLOCK_WEIGHT = 10
"""A rule, segment or phase takes as long to check as so many values."""
MAX_INHERITED = 400_000

_RULES = ("part_optimizers", "table_optimizers")
_INHERITED = ("_optimizer", "_learning_rate", "vary")


def values_in(entries: Iterable[TreeEntry]) -> Iterator[Scalar | Braces]:
    """At any depth."""
    queue = [value for entry in entries for value in entry.values]
    for value in queue:
        yield value
        if isinstance(value, Braces):
            queue += (inner for entry in value.entries for inner in entry.values)


def check_size(tree: Braces, report: Report) -> None:
    weights = (BLOCK_WEIGHT if isinstance(v, Braces) else 1 for v in values_in(tree.entries))
    if sum(weights) > MAX_VALUES:
        message = f"more than {MAX_VALUES:,} values, where a block counts as {BLOCK_WEIGHT}"
        report.abandon("too-large", tree.span, message, "one rule can select many parameters")
    for entry in tree.entries:
        for block in entry.values:
            if isinstance(block, Braces) and snake_case(entry.name[:100]) in schema.BLOCKS:
                _check_inherited(block, report)


def _check_inherited(block: Braces, report: Report) -> None:
    """Each rule is checked with all that it inherits, so a short file can take very long."""
    named = [(snake_case(entry.name[:100]), entry) for entry in block.entries]
    rules = sum(len(entry.values) for name, entry in named if name in _RULES)
    size = sum(
        len(value.text) if isinstance(value, Scalar) and value.kind == "string" else 1
        for value in values_in(entry for name, entry in named if name.endswith(_INHERITED))
    )
    if rules * size > MAX_INHERITED:
        message = (
            f"{rules:,} rules inherit {size:,} values each, more than {MAX_INHERITED:,} in all"
        )
        help = "let one rule select many parameters, or shorten the block's schedule"
        report.abandon("too-large", block.span, message, help)
