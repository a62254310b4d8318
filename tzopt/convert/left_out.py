"""Reporting the keys that nothing has read, where their names suggest an optimizer's setting.

Scripts add arguments of their own, such as `vit_lr`, so no list of keys could be complete.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tzopt.convert.keys import Keys
from tzopt.diagnostics import Span, quote
from tzopt.syntax.tree import Braces, Scalar, TreeEntry

# Whole words of a key's name, and the remedy. The first topic that matches counts.
_TOPICS = {
    r"(un)?(freez|frozen)\w*|trainable|lisa|spectrum": (
        "keep passing it to your trainer, or add a rule with `frozen: true`"
    ),
    r"warm_?up|cool_?down|sched(ule|uler)?|anneal\w*|(min|end|final)_(lr|learning_rate)"
    r"|(lr|learning_rate)_(min|end|decay)|decay_lr|num_cycles": (
        "set it in the result's schedule; `tzopt list` names them"
    ),
    r"lr[sd]?|learning_?rates?|llrd": (
        'for a rate of its own, add a rule such as `part_optimizers { module: "a" lr_scale: 0.1 }`'
    ),
    r"grad\w*_(clip\w*|norm)|clip\w*_(grad\w*|norm|val|value)|^(clip|max_norm)$": (
        "set the result's `grad_clipping`"
    ),
    r"acc?um\w*|grad_acc|(global|total|effective)(_train)?_batch_size": (
        "set the result's `gradient_accumulation_steps`"
    ),
    r"^((n|num|max|total|train|training)_)+(epochs?|iters|steps)$|^epochs$": (
        "set the result's `num_steps` or `num_epochs`, or pass the length to `build`"
    ),
    r"ema|swa|moving_average": "add `ema` to the result",
    r"^(defaults|base|base_config|extends|includes?|inherits?)$": (
        "if it names a file with such settings, merge that into this one"
    ),
    r"opt|optim|optimi[sz]ers?|decay|wd|momentum|nesterov|amsgrad|betas|beta_?[123]|^eps(ilon)?$"
    r"|\w*adam\w*|ada(factor|grad)|rmsprop|sgd|lion|lamb|lars|muon|dion|galore|grokfast|lora_?plus"
    r"|loss_scal(e|er|ing)|stochastic_round\w*": (
        "set it in the result's optimizer; `tzopt list` names them and their fields"
    ),
}
_PATTERNS = {re.compile(f"(?<![^_])({words})(?![^_])"): help for words, help in _TOPICS.items()}
_OTHER_MATTERS = re.compile(
    r"(?<![^_])(eval|profiler?|log|logging|save|load|offload|noise_sched\w*|multi_turn|adalora)(?![^_])"
    r"|^(galore|badam)_"  # options, which do nothing without `use_galore` or `use_badam`
)
_RATE = re.compile(r"((base|max|peak|init|initial)_)?(lr|learning_?rate)")
_LISTS_OF_NAMES = ("plugins", "callbacks")


class LeftOut(NamedTuple):
    path: str
    words: str
    entry: TreeEntry


def report_left_out(keys: Keys) -> None:
    # What YAML's `<<` merged into the top level is also still under its anchor.
    for key in _walk(keys.unread_entries(), "", keys.places(), stops_at_topics=True):
        if (help := _remedy(key)) and not _is_idle(key):
            message = f"{quote(key.path)} is left out, though it may bear on the optimizer"
            keys.report.add("inexact", key.entry.span, message, help)


def find_rate(keys: Keys) -> LeftOut | None:
    """What looks like the learning rate, under any name and at any depth."""
    found = _walk(keys.unread_entries(), "", set(), stops_at_topics=False)
    return next((key for key in found if _RATE.fullmatch(key.words) and not _is_idle(key)), None)


def _walk(
    entries: list[TreeEntry], prefix: str, merged: set[Span], stops_at_topics: bool
) -> Iterator[LeftOut]:
    for entry in entries:
        key = LeftOut(prefix + entry.name[:100], _words(entry.name), entry)
        inner = [e for block in entry.values if isinstance(block, Braces) for e in block.entries]
        if _OTHER_MATTERS.search(key.words) or any(e.span in merged for e in inner):
            continue
        yield key
        if inner and not (stops_at_topics and _remedy(key)):
            yield from _walk(inner, f"{key.path[:100]}.", merged, stops_at_topics)


def _words(name: str) -> str:
    """In lower case and joined by `_`, however the name joins them."""
    return "_".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name[:100])).lower()


def _remedy(key: LeftOut) -> str | None:
    names = [key.words]
    if key.words in _LISTS_OF_NAMES:
        names = [_words(value.text) for value in key.entry.values if isinstance(value, Scalar)]
    found = (help for name in names for pattern, help in _PATTERNS.items() if pattern.search(name))
    return next(found, None)


def _is_idle(key: LeftOut) -> bool:
    """Whether its value asks for nothing. A 0 does, and so does a `decay_lr: false`."""
    match key.entry.values:
        case [] | [Braces([])]:
            return True
        case [Scalar(_, "null" | "")]:
            return "clip" not in key.words  # which turns off what Trainer does by default
        case [Scalar(_, "false")]:
            return not re.search("decay|clip|sched|warm", key.words)
        case [Scalar(_, text)] if key.words == "epsilon":
            return bool(re.match(r"0?\.[1-9]", text))  # GRPO's range, and no optimizer's
    return False
