"""What a rule selects: as written, as checked, and among a model's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from tzopt.diagnostics import Report, Section, listing, quote
from tzopt.resolve import patterns
from tzopt.resolve.name_index import NameIndex, Traits

# Comparing rules takes quadratic time. Past this many, `build` finds the hidden ones by name.
_MOST_COMPARED = 200
_TRAITS = ("module_type", "min_ndim", "max_ndim")


@dataclass(frozen=True)
class Selector:
    names: tuple[str, ...] = ()
    pattern: str | None = None
    by_module: bool = False
    """Whether each of `names` takes all that is under it, too."""
    parameters: tuple[str, ...] = ()
    """The members of a caller's group."""
    module_types: tuple[str, ...] = ()
    min_ndim: int | None = None
    max_ndim: int | None = None

    @classmethod
    def of(cls, rule: Section) -> Selector:
        field = names_field(rule)
        pattern = None if rule[field] else rule["regex_pattern"]
        traits = rule["module_type"] or (), rule["min_ndim"], rule["max_ndim"]
        return cls(rule[field], pattern, field == "module", (), *traits)

    @property
    def label(self) -> str:
        parts = [self.pattern or "+".join(self.names), "+".join(self.module_types)]
        if self.min_ndim is not None and self.min_ndim == self.max_ndim:
            parts.append(f"ndim={self.min_ndim}")
        else:
            bounds = {">=": self.min_ndim, "<=": self.max_ndim}
            parts += (f"ndim{sign}{bound}" for sign, bound in bounds.items() if bound is not None)
        return ",".join(filter(None, parts))

    @property
    def asks_traits(self) -> bool:
        return bool(self.module_types) or (self.min_ndim, self.max_ndim) != (None, None)

    def select(self, index: NameIndex) -> list[str]:
        if self.pattern is not None:
            found = index.matching(self.pattern)
        elif self.names or not self.asks_traits:
            found = [name for given in self.names for name in index.named(given, self.by_module)]
        else:
            found = list(index)
        return [n for n in found if self._fits(index.traits.get(n))] if self.asks_traits else found

    def _fits(self, traits: Traits | None) -> bool:
        if traits is None or traits.ndim < (self.min_ndim or 0):
            return False
        if self.max_ndim is not None and traits.ndim > self.max_ndim:
            return False
        return not (self.module_types and traits.module_types.isdisjoint(self.module_types))


def names_field(rule: Section) -> str:
    return "module" if "module" in rule.defaults else "table"


def check_selectors(rules: Sequence[Section], report: Report) -> None:
    for rule in rules:
        _check_selector(rule, report)
    _check_hidden_rules(rules[:_MOST_COMPARED], report)


def _check_selector(rule: Section, report: Report) -> None:
    by_name = names_field(rule)
    if rule.lacks("regex_pattern", by_name, *_TRAITS):
        message = f"this rule has neither `regex_pattern` nor `{by_name}`"
        report.add("missing", rule.span, message, "add one, to say what it selects")
    elif rule.has("regex_pattern") and rule.has(by_name):
        message = f"this rule has both `regex_pattern` and `{by_name}`"
        report.add("conflict", rule.at(by_name), message, "keep one, or make two rules")
    check_patterns(rule, report)
    if rule.has("min_ndim") and rule.has("max_ndim") and rule["min_ndim"] > rule["max_ndim"]:
        message = "`max_ndim` is below `min_ndim`, so this rule selects nothing"
        report.add("conflict", rule.at("max_ndim"), message, "swap them")
    for index, name in enumerate(rule["module_type"] if rule.has("module_type") else ()):
        if not name.isidentifier():
            message = f"`module_type` is {quote(name)}, which is not a class's name"
            help = 'write it without its package, such as "LayerNorm"'
            report.add("bad-value", rule.at("module_type", index), message, help)
    for index, name in enumerate(rule[by_name] if rule.has(by_name) else ()):
        if not name or "*" in name or name.endswith("."):
            help = "write a whole name, or use `regex_pattern`"
            message = f"`{by_name}` is {quote(name)}, which is not a name"
            report.add("bad-value", rule.at(by_name, index), message, help)


def check_size_of_patterns(blocks: list[Section], report: Report) -> None:
    """Before any is compiled, since that is what takes the time."""
    sections = [s for block in blocks for group in block.children.values() for s in group]
    cost = 0
    for section, field in product(sections, ("regex_pattern", "also")):
        given = section[field] or ()
        cost += sum(map(patterns.cost, [given] if isinstance(given, str) else given))
        if cost > patterns.MAX_COST:
            message = "the patterns of this config would take too long to compile"
            help = "use fewer or shorter ones, and no wide ranges of characters"
            report.abandon("bad-regex", section.at(field), message, help)


def check_patterns(section: Section, report: Report, field: str = "regex_pattern") -> None:
    if not section.has(field):
        return
    given = section[field]
    for index, pattern in enumerate([given] if isinstance(given, str) else given):
        if problem := patterns.regex_problem(pattern) if pattern else "it is empty":
            help = "write a Python regular expression that matches whole names"
            if pattern.startswith("*"):
                help = f"it is a regular expression, not a glob: try {quote('.' + pattern)}"
            message = f"`{field}` is not valid: {problem}"
            report.add("bad-regex", section.at(field, index), message, help)
            section.damaged.add(field)


def _check_hidden_rules(rules: Sequence[Section], report: Report) -> None:
    earlier: list[tuple[Section, str]] = []
    compared = 0
    for rule in rules:
        field = "regex_pattern" if rule.has("regex_pattern") else names_field(rule)
        if not rule.has(field):
            continue
        own = _as_patterns(rule, field)
        if (compared := compared + len(own)) > 5 * _MOST_COMPARED:
            return
        hiders = [next((r for r, p in earlier if patterns.covers(p, mine)), None) for mine in own]
        if all(hiders) and hiders[0]:
            given = quote(rule[field]) if field == "regex_pattern" else listing(rule[field])
            message = f"an earlier rule takes all that `{field}` {given} selects"
            hider = hiders[0].span.seen_from(rule.span)
            help = f"the first match wins, so put the narrower one before {hider}"
            report.add("hidden-rule", rule.at(field), message, help)
        if not rule.lacks(*_TRAITS):  # it leaves some of those names to later rules
            continue
        earlier += [(rule, pattern) for pattern in _as_patterns(rule, field, as_earlier=True)]
        del earlier[_MOST_COMPARED:]


def _as_patterns(rule: Section, field: str, as_earlier: bool = False) -> list[str]:
    if field == "regex_pattern":
        return [rule[field]]
    names = [name.replace(".", "\\.") for name in rule[field][:_MOST_COMPARED]]
    if field == "table":
        return names
    under = [f"{name}\\..*" for name in names]
    return under + names if as_earlier else under
