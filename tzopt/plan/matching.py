"""Which rule owns which parameter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

from tzopt.diagnostics import Report, listing, nearest, quote
from tzopt.diagnostics.report import blaming
from tzopt.resolve.name_index import NameIndex, Traits
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule, Side
from tzopt.resolve.selector import names_field

_NOUNS = {"dense": "parameter", "sparse": "table"}
_IS_A_TABLE = "it selects only tables, whose rules are `table_optimizers` in `sparse_optimizer`"

_Claims = dict[str, list[Rule]]
"""For each name of a parameter that is selected, the rules that select it, in order."""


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
    names = NameIndex(chain(*aliases), chain(*paths), traits)
    places: defaultdict[str, set[int]] = defaultdict(set)
    for place, rule in enumerate(rules):
        with blaming(rule.written.rule.at("regex_pattern")):
            for name in rule.selector.select(names):
                places[name].add(place)

    def claims_on(own: tuple[str, ...], further: tuple[str, ...]) -> _Claims:
        found = {name: places.get(name, set()) for name in own}
        found[own[0]] = found[own[0]].union(*(places.get(path, ()) for path in further))
        return {
            name: [rules[place] for place in sorted(found[name])] for name in own if found[name]
        }

    block, owners, contested = recipe.block(side), [], _Claims()
    rest = block and Owner(block, "no rule selects it, so it follows the block")
    for own, further in zip(aliases, paths or repeat(()), strict=False):
        claims = claims_on(own, further)
        owners.append(_owner(own[0], claims, report) if claims else rest)
        contested |= {name: found for name, found in claims.items() if len(found) > 1}

    owning = {owner.rule.name for owner in owners if owner}
    indexes = names, NameIndex(untrainable, traits=traits), NameIndex(tables, traits=traits)
    with report.as_severity("error" if side in recipe.strict_sides else None):
        for rule in rules:
            _check_selects(rule, rule.name in owning, report, *indexes)
    if side in recipe.strict_sides:
        for name, found in islice(contested.items(), 8):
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


def _owner(first_name: str, claims: _Claims, report: Report) -> Owner:
    name, (rule, *_) = next(iter(claims.items()))
    winners = {rules[0].name: None for rules in claims.values()}
    if name != first_name and len(winners) > 1:
        written = rule.written.rule
        report.abandon(
            "tied-weight",
            written.span,
            f"{listing(claims)} are one tied weight, but the rules {listing(winners)} each "
            "select it",
            "say how it trains with a rule for its first name: "
            f'{written.name} {{ {names_field(written)}: "{first_name}" ... }}',
        )
    why = f"`{rule.name}` is the first rule that selects "
    why += "it" if name == first_name else f"`{name}`, to which it is tied"
    losers = {other.name: None for other in chain(*claims.values()) if other is not rule}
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
        known = {cls for traits in names.traits.values() for cls in traits.module_types}
        if name not in known:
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
        message = f"{subject} matches only what has `requires_grad=False`, or is in an added group"
        report.add("no-match", span, message, "remove the rule, unless you turn that on later")
