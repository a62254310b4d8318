"""What a rule selects: as written, as checked, and among a model's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tzopt.diagnostics import Report, Section, quote
from tzopt.resolve import patterns
from tzopt.resolve.name_index import NameIndex

# Comparing rules takes quadratic time. Past this many, `build` finds the hidden ones by name.
_MOST_COMPARED = 200


@dataclass(frozen=True)
class Selector:
    names: tuple[str, ...] = ()
    pattern: str | None = None
    by_module: bool = False
    """Whether each of `names` takes all that is under it, too."""
    parameters: tuple[str, ...] = ()
    """The members of a caller's group."""

    @classmethod
    def of(cls, rule: Section) -> Selector:
        field = names_field(rule)
        return cls(rule[field], None if rule[field] else rule["regex_pattern"], field == "module")

    @property
    def label(self) -> str:
        return self.pattern or "+".join(self.names)

    def select(self, index: NameIndex) -> list[str]:
        if self.pattern is not None:
            return index.matching(self.pattern)
        return [name for given in self.names for name in index.named(given, self.by_module)]


def names_field(rule: Section) -> str:
    return "module" if "module" in rule.defaults else "table"


def check_selectors(rules: Sequence[Section], report: Report) -> None:
    for rule in rules:
        _check_selector(rule, report)
    _check_hidden_rules(rules[:_MOST_COMPARED], report)


def _check_selector(rule: Section, report: Report) -> None:
    by_name = names_field(rule)
    if rule.lacks("regex_pattern", by_name):
        message = f"this rule has neither `regex_pattern` nor `{by_name}`"
        report.add("missing", rule.span, message, "add one, to say what it selects")
    elif rule.has("regex_pattern") and rule.has(by_name):
        message = f"this rule has both `regex_pattern` and `{by_name}`"
        report.add("conflict", rule.at(by_name), message, "keep one, or make two rules")
    check_patterns(rule, report)
    for index, name in enumerate(rule[by_name] if rule.has(by_name) else ()):
        if not name or "*" in name or name.endswith("."):
            help = "write a whole name, or use `regex_pattern`"
            message = f"`{by_name}` is {quote(name)}, which is not a name"
            report.add("bad-value", rule.at(by_name, index), message, help)


def check_patterns(section: Section, report: Report) -> None:
    if not section.has("regex_pattern"):
        return
    given = section["regex_pattern"]
    for index, pattern in enumerate([given] if isinstance(given, str) else given):
        if problem := patterns.regex_problem(pattern) if pattern else "it is empty":
            help = "write a Python regular expression that matches whole names"
            if pattern.startswith("*"):
                help = f"it is a regular expression, not a glob: try {quote('.' + pattern)}"
            span = section.at("regex_pattern", index)
            report.add("bad-regex", span, f"`regex_pattern` is not valid: {problem}", help)
            section.damaged.add("regex_pattern")


def _check_hidden_rules(rules: Sequence[Section], report: Report) -> None:
    earlier: list[tuple[Section, str]] = []
    for rule in rules:
        field = "regex_pattern" if rule.has("regex_pattern") else names_field(rule)
        if not rule.has(field):
            continue
        own = _as_patterns(rule, field)
        hiders = [next((r for r, p in earlier if patterns.covers(p, mine)), None) for mine in own]
        if all(hiders) and hiders[0]:
            message = f"an earlier rule takes all that `{field}` {quote(rule[field])} selects"
            help = (
                f"the first match wins, so put the narrower one before line {hiders[0].span.line}"
            )
            report.add("hidden-rule", rule.at(field), message, help)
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
