"""`layer_decay`: how deep each parameter lies, from the order of the model's names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from tzopt.diagnostics import Report, listing, quote
from tzopt.plan.facts import StageFacts
from tzopt.resolve.recipe import Recipe


def layer_factors(recipe: Recipe, stages: Sequence[StageFacts], report: Report) -> dict[str, float]:
    """By name, for all parameters of this rank's stages."""
    if recipe.layer_decay is None:
        return {}
    decay, lists = recipe.layer_decay
    # A list may have the name that its author gave it, or the one that it has under PEFT.
    named = [
        {n: n if _block_of(n, lists) else t.as_written for n, t in s.traits.items()} for s in stages
    ]
    names = [name for of_stage in named for name in of_stage.values()]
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
    # Two stages may each number their blocks from 0.
    block_of = {
        (place, name): (block := _block_of(as_listed, lists)) and (place, block)
        for place in _in_order(named, lists)
        for name, as_listed in named[place].items()
    }
    blocks = {block: i for i, block in enumerate(dict.fromkeys(filter(None, block_of.values())))}
    factors, passed = {}, 0
    for (place, name), found in block_of.items():
        if found:
            passed = max(passed, blocks[found] + 1)
        # Outside the blocks, it goes with the next one; but before them all, it is one deeper.
        depth = blocks[found] if found else passed or -1
        if stages[place].is_here:
            factors[name] = decay ** (len(blocks) - depth)
    return factors


def _in_order(stages: Sequence[Mapping[str, str]], lists: Sequence[str]) -> list[int]:
    """By their first blocks, since a schedule may give stages to ranks in any order."""

    def start(place: int) -> tuple[float, ...]:
        blocks = filter(None, (_block_of(name, lists) for name in stages[place].values()))
        pairs = (block.rpartition(".") for block in blocks)
        outside = (math.inf if place else -1,)  # such as the head, or the embedding
        return min(((lists.index(name), int(index)) for name, _, index in pairs), default=outside)

    return sorted(range(len(stages)), key=start)


def _block_of(name: str, lists: Sequence[str]) -> str | None:
    for prefix in (f"{wanted}." for wanted in lists):
        index, dot, _ = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and dot and index.isdigit():
            return prefix + index
    return None
