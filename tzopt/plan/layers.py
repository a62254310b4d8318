"""`layer_decay`: how deep each parameter lies, from the order of the model's names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tzopt.diagnostics import Report, listing, quote
from tzopt.resolve.recipe import Recipe


def layer_factors(recipe: Recipe, names: Sequence[str], report: Report) -> dict[str, float]:
    """By name, for all of the model's parameters, given in its order."""
    if recipe.layer_decay is None:
        return {}
    decay, lists = recipe.layer_decay
    for index, wanted in enumerate(lists):
        if not any(_block_of(name, [wanted]) for name in names):
            known = {n[: dot.start()]: None for n in names for dot in re.finditer(r"\.\d+\.", n)}
            outermost = [name for name in known if not re.search(r"\.\d+\.", name)]
            report.abandon(
                "bad-value",
                recipe.at("dense_optimizer", "layer_decay", "layers", index=index),
                f"the model has no list of blocks {quote(wanted, 200)}",
                f"it has {listing(outermost, 8)}" if outermost else "it has none: remove this",
            )
    block_of = {name: _block_of(name, lists) for name in names}
    blocks = {block: i for i, block in enumerate(dict.fromkeys(filter(None, block_of.values())))}
    factors, passed = {}, 0
    for name, block in block_of.items():
        if block:
            passed = max(passed, blocks[block] + 1)
        # Outside the blocks, it goes with the next one; but before them all, it is one deeper.
        depth = blocks[block] if block else passed or -1
        factors[name] = decay ** (len(blocks) - depth)
    return factors


def _block_of(name: str, lists: Sequence[str]) -> str | None:
    for prefix in (f"{wanted}." for wanted in lists):
        index, dot, _ = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and dot and index.isdigit():
            return prefix + index
    return None
