"""Which rule owns which parameter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tzopt.diagnostics import Report, listing, nearest, quote
from tzopt.diagnostics.report import blaming
from tzopt.resolve.name_index import NameIndex, Traits
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule, Side
from tzopt.resolve.selector import names_field

_NOUNS = {"dense": "parameter", "sparse": "table"}
_IS_A_TABLE = "it selects only tables, whose rules are `table_optimizers` in `sparse_optimizer`"


class Owner(NamedTuple):
    rule: Rule
    why: str


def match(
    recipe: Recipe,
    side: Side,
    aliases: Sequence[tuple[str, ...]],
    report: Report,
    untrainable: Iterable[str] = (),
    tables: Iterable[str] = (),
    paths: Sequence[tuple[str, ...]] = (),
    traits: Mapping[str, Traits] | None = None,
) -> list[Owner]:
    """The owner of each parameter, given by its names.

    `untrainable` and `tables` are names that no rule here can own; they explain one that is idle.
    `paths` are each table's further names, which tell apart those that have one name.
    """
    rules = [rule for rule in recipe.rules_of(side) if rule.origin is Origin.RULE]
    names = NameIndex((name for own in aliases for name in own), traits=traits)
    block = recipe.block(side)
    matches: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        with blaming(rule.written.rule.at("regex_pattern")):
            selected = rule.selector.select(names)
        for name in dict.fromkeys(selected):
            matches[name].append(rule)
    rest = block and Owner(block, "no rule selects it, so it follows the block")
    own_matches: list[Mapping[str, list[Rule]]] = [matches] * len(aliases)
    if paths:
        pairs = zip(aliases, paths, strict=True)
        own_matches = [_with_paths(matches, own[0], more, rules) for own, more in pairs]
        names = NameIndex((name for own in aliases for name in own), chain(*paths))
    owners = [_owner(*pair, report) or rest for pair in zip(aliases, own_matches, strict=True)]

    owning, elsewhere = {o.rule.name for o in owners if o}, (untrainable, tables)
    indexes = (names, *(NameIndex(others, traits=traits) for others in elsewhere))
    with report.as_severity("error" if side in recipe.strict_sides else None):
        for rule in rules:
            _check_selects(rule, rule.name in owning, report, *indexes)
    if side in recipe.strict_sides:
        every = (pair for own in own_matches[: len(paths) or 1] for pair in own.items())
        contested = {name: found for name, found in every if len(found) > 1}
        for name, found in list(contested.items())[:8]:
            message = f"{quote(name, 200)} matches {listing(rule.name for rule in found)}"
            help = "under `strict_matching` only one rule may: narrow the others"
            report.add("conflict", found[1].written.rule.span, message, help)
    if orphans := [own[0] for own, owner in zip(aliases, owners, strict=True) if not owner]:
        report.abandon(
            "untrained",
            recipe.at(f"{side}_optimizer"),
            f"nothing trains the {_NOUNS[side]}s {listing(orphans)}",
            f"select them with a rule, name an optimizer in `{side}_optimizer`, or set "
            "`requires_grad=False` on them",
        )
    return [owner for owner in owners if owner]


def match_groups(rules: list[Rule], names: Sequence[str], report: Report) -> list[Owner]:
    """The owner of each parameter, where the caller has grouped them."""
    owners = {
        name: Owner(rule, f"it is in group {index} of `params`")
        for index, rule in enumerate(rules)
        for name in rule.selector.parameters
    }
    if left_out := [name for name in names if name not in owners]:
        message = f"`params` leaves out the trainable parameters {listing(left_out)}"
        help = "add them, or set `requires_grad=False` on them"
        report.abandon("untrained", rules[0].written.rule.span, message, help)
    return [owners[name] for name in names]


def _with_paths(
    matches: Mapping[str, list[Rule]], name: str, paths: tuple[str, ...], rules: list[Rule]
) -> Mapping[str, list[Rule]]:
    """For one table: what selects it by a path counts as selecting it by its name."""
    if not (
        by_path := {rule.name for rule in rules if not set(paths).isdisjoint(rule.selector.names)}
    ):
        return matches
    selecting = by_path | {rule.name for rule in matches.get(name, ())}
    return {**matches, name: [rule for rule in rules if rule.name in selecting]}


def _owner(
    aliases: tuple[str, ...], matches: Mapping[str, list[Rule]], report: Report
) -> Owner | None:
    claims = [(name, matches[name][0]) for name in aliases if name in matches]
    if not claims:
        return None
    name, rule = claims[0]
    if name != aliases[0] and any(other is not rule for _, other in claims):
        written = rule.written.rule
        report.abandon(
            "tied-weight",
            written.span,
            f"{listing(name for name, _ in claims)} are one tied weight, but the rules "
            f"{listing({r.name: None for _, r in claims})} each select it",
            "say how it trains with a rule for its first name: "
            f'{written.name} {{ {names_field(written)}: "{aliases[0]}" ... }}',
        )
    why = f"`{rule.name}` is the first rule that selects "
    why += "it" if name == aliases[0] else f"`{name}`, to which it is tied"
    losers = {r.name: None for n in aliases for r in matches.get(n, ()) if r is not rule}
    return Owner(rule, f"{why}, ahead of {listing(losers)}" if losers else why)


def _check_selects(
    rule: Rule,
    owns_any: bool,
    report: Report,
    names: NameIndex,
    untrainable: NameIndex,
    tables: NameIndex,
) -> None:
    selector, written, noun = rule.selector, rule.written.rule, _NOUNS[rule.side]
    by_module, has_slip = selector.by_module, False
    for index, name in enumerate(selector.names):
        if not (names.named(name, by_module) or untrainable.named(name, by_module)):
            is_table, has_slip = tables.named(name, by_module), True
            help = _IS_A_TABLE if is_table else names.near(name, modules=by_module)
            message = f"{quote(name, 200)} in rule `{rule.name}` matches no {noun}"
            report.add("no-match", written.at(names_field(written), index), message, help)
    for index, name in enumerate(selector.module_types):
        if name not in (
            known := {cls for own in names.traits.values() for cls in own.module_types}
        ):
            near, has_slip = nearest(name, known, most=3, cutoff=0.4) or sorted(known), True
            message = f"no module of class {quote(name)} holds a parameter itself"
            help = f"the nearest that do are {listing(near, 3)}"
            report.add("no-match", written.at("module_type", index), message, help)
    if has_slip or owns_any:
        return
    span, subject = written.at("regex_pattern"), f"rule `{rule.name}`"
    if selector.select(names):
        message = f"{subject} does nothing: other rules take all that it selects"
        report.add("hidden-rule", span, message, "the first match wins, so put it before them")
    elif not selector.select(untrainable):
        is_table = selector.select(tables)
        help = "none meets all of its conditions: loosen one"
        if is_table or not selector.asks_traits:
            help = _IS_A_TABLE if is_table else names.near(selector.label, is_pattern=True)
        report.add("no-match", span, f"{subject} matches no {noun}", help)
    elif not rule.frozen:
        message = f"{subject} matches only what has `requires_grad=False`"
        report.add("no-match", span, message, "remove the rule, unless you turn that on later")
