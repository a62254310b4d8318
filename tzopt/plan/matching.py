"""Which rule owns which parameter."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tzopt.config.diagnostics import ConfigError, listing, nearest, quote
from tzopt.plan.rules import Rule

# The plain text that a pattern starts with, perhaps after `.*`.
_LITERAL_START = re.compile(r"(?P<anywhere>\.[*+])?(?P<text>(?:(?:\w|\\\.)(?![*?{]))*)")
_IS_A_TABLE = "it selects only tables, whose rules are `table_optimizers` in `sparse_optimizer`"


class Names:
    """A model's names, sorted so that a rule need only look at those that start as it does."""

    def __init__(self, names: Iterable[str]) -> None:
        self._sorted = sorted(set(names))

    def matching(self, pattern: str) -> list[str]:
        candidates = self._sorted
        if "|" not in pattern and (start := _LITERAL_START.match(pattern)):
            text = start["text"].replace("\\", "")
            if start["anywhere"]:
                candidates = [name for name in candidates if text in name]
            else:
                candidates = self._starting(text)
        return list(filter(re.compile(pattern).fullmatch, candidates))

    def selected_by(self, rule: Rule) -> list[str]:
        if rule.pattern is not None:
            return self.matching(rule.pattern)
        ends = ("", ".") if rule.side == "dense" else ("",)
        return [
            name
            for given in rule.names
            for name in self._starting(given)
            if name[len(given) : len(given) + 1] in ends
        ]

    def has(self, rule: Rule, given: str) -> bool:
        return bool(self.selected_by(Rule(rule.name, rule.side, (given,))))

    def near(self, wanted: str, is_pattern: bool = False, modules: bool = False) -> str:
        """Advice for a name or pattern that matches nothing."""
        names = self._sorted
        if is_pattern and (inside := list(filter(re.compile(wanted).search, names))):
            return f"a pattern must match the whole name; it is found inside {listing(inside, 3)}"
        if modules:
            names = sorted({n[: dot.start()] for n in names for dot in re.finditer(r"\.|$", n)})
        plain = re.sub(r"\.[*+]|[\\^$()]", "", wanted) if is_pattern else wanted
        related = [n for n in names if n.endswith(f".{plain}") or plain.endswith(f".{n}")]
        found = related[:3] or nearest(plain, names, most=3, cutoff=0.3) or names[:3]
        return f"the nearest names are {listing(found)}" if found else "the model has none"

    def _starting(self, prefix: str) -> list[str]:
        first = bisect_left(self._sorted, prefix)
        return self._sorted[first : bisect_left(self._sorted, prefix + "\U0010ffff")]


def match(
    rules: Sequence[Rule],
    aliases: Sequence[tuple[str, ...]],
    strict: bool,
    warnings: list[str],
    untrainable: Iterable[str] = (),
    tables: Iterable[str] = (),
) -> list[tuple[Rule | None, str]]:
    """For each parameter, given by its names: the rule that owns it, and why.

    `untrainable` and `tables` are names that no rule here can own; they explain one that is idle.
    """
    selecting = [rule for rule in rules if rule.names or rule.pattern is not None]
    rest = next((rule for rule in rules if rule.name == rule.side), None)
    names = Names(name for own in aliases for name in own)
    matches: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in selecting:
        for name in dict.fromkeys(names.selected_by(rule)):
            matches[name].append(rule)
    owners = [_owner(own, matches, rest) for own in aliases]

    problems = _idle_rules(selecting, names, Names(untrainable), Names(tables), owners)
    if strict:
        shared = [(name, found) for name, found in matches.items() if len(found) > 1]
        problems += [f"{quote(n, 200)} matches {listing(r.name for r in f)}" for n, f in shared[:8]]
        if problems:
            raise ConfigError("under `strict_matching`: " + "; ".join(problems))
    warnings += problems
    return owners


def _owner(
    aliases: tuple[str, ...], matches: dict[str, list[Rule]], rest: Rule | None
) -> tuple[Rule | None, str]:
    claims = [(name, matches[name][0]) for name in aliases if name in matches]
    if not claims:
        return rest, "no rule selects it, so it follows the block"
    name, rule = claims[0]
    if name != aliases[0] and any(other is not rule for _, other in claims):
        block, field = ("part", "module") if rule.side == "dense" else ("table", "table")
        raise ConfigError(
            f"{listing(name for name, _ in claims)} are one tied weight, but the rules "
            f"{listing({r.name: None for _, r in claims})} each select it. Say how it trains with "
            f'a rule for its first name: {block}_optimizers {{ {field}: "{aliases[0]}" ... }}'
        )
    why = f"`{rule.name}` is the first rule that selects "
    why += "it" if name == aliases[0] else f"`{name}`, to which it is tied"
    losers = {r.name: None for n in aliases for r in matches.get(n, ()) if r is not rule}
    return rule, f"{why}, ahead of {listing(losers)}" if losers else why


def _idle_rules(
    rules: list[Rule],
    names: Names,
    untrainable: Names,
    tables: Names,
    owners: list[tuple[Rule | None, str]],
) -> list[str]:
    problems = []
    owning = {owner.name for owner, _ in owners if owner}
    for rule in rules:
        noun = "parameter" if rule.side == "dense" else "table"
        absent = [n for n in rule.names if not names.has(rule, n) and not untrainable.has(rule, n)]
        for name in absent:
            is_table = tables.has(rule, name)
            advice = _IS_A_TABLE if is_table else names.near(name, modules=rule.side == "dense")
            problems.append(f"{quote(name, 200)} in rule `{rule.name}` matches no {noun}: {advice}")
        if absent or rule.name in owning:
            continue
        if names.selected_by(rule):
            problems.append(
                f"rule `{rule.name}` does nothing: other rules take all that it selects"
            )
        elif not untrainable.selected_by(rule):
            is_table = bool(tables.selected_by(rule))
            advice = _IS_A_TABLE if is_table else names.near(rule.pattern or "", is_pattern=True)
            problems.append(f"rule `{rule.name}` matches no {noun}: {advice}")
        elif not rule.frozen:
            problems.append(f"rule `{rule.name}` matches only what has `requires_grad=False`")
    return problems
