"""What `tzopt explain` found, for people to read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tzopt.cli.terminal import print_heading, print_table
from tzopt.config.values import spell
from tzopt.plan.plan import format_bytes

if TYPE_CHECKING:
    from tzopt.cli.explain import Facts

_RATES = ("first", "peak", "last")
_FEWEST_FOLDED = 4


def print_plan(plan: Facts, /) -> None:
    has_model = "weights" in plan
    summary = [f"{plan[unit]:,} {unit}" for unit in ("updates", "epochs") if plan[unit]]
    if has_model:
        summary += [f"{plan['weights']:,} weights", f"state {_bytes(plan)}"]
    print_heading(", ".join([f"{plan['file']} on {plan['device']}", *summary]))
    numbers = [f"{which} lr" for which in _RATES] + ["tensors", "weights", "state"] * has_model
    print_table(map(_summary_row, plan["rules"]), ["rule", *numbers], numbers)
    for rule in plan["rules"]:
        print()
        print_heading(rule["name"])
        rows = list(_training(rule))
        rows += [("tables", f"{way['update']}: {way['reason']}") for way in rule["table_updates"]]
        if has_model:
            owned = list(_folded(rule["parameters"])) or ["nothing"]
            rows += [("" if index else "owns", line) for index, line in enumerate(owned)]
        print_table(rows)
    options = dict.fromkeys(rule["needs"] for rule in plan["rules"] if rule["needs"])
    if notes := plan["notes"] + [_ask_for(option) for option in options]:
        print()
        print_heading("Notes")
        print_table([note] for note in notes)


def print_why(answer: Facts, /) -> None:
    for parameter in answer["parameters"]:
        rule = parameter["rule"]
        print_heading(f"{parameter['name']} {spell(parameter['shape'])}")
        rows = [("also called", alias) for alias in _other_names(parameter)]
        rows += [("rule", rule["name"]), ("because", parameter["why"]), *_training(rule)]
        if not rule["frozen"]:
            rates = (f"{which} {rate}" for which, rate in zip(_RATES, _rates(rule), strict=True))
            rows += [("lr", ", ".join(rates)), ("state", _bytes(parameter))]
        if parameter["no_decay"]:
            rows.append(("decay", "none, since `no_decay` takes it"))
        if parameter["update"]:
            rows.append(("update", f"{parameter['update']}: {parameter['update_reason']}"))
        if rule["needs"]:
            rows.append(("note", _ask_for(rule["needs"])))
        print_table(rows)


def _ask_for(option: str) -> str:
    return f"`?` depends on the length of the run: pass `{option}`"


def _summary_row(rule: Facts) -> list[str]:
    row = [rule["name"], *(["frozen"] * len(_RATES) if rule["frozen"] else _rates(rule))]
    if "weights" in rule:
        row += [f"{len(rule['parameters']):,}", f"{rule['weights']:,}", _bytes(rule)]
    return row


def _rates(rule: Facts) -> list[str]:
    rates = (rule[f"{which}_lr"] for which in _RATES)
    return ["?" if rate is None else f"{rate:.4g}" for rate in rates]


def _bytes(owner: Facts) -> str:
    return "unknown" if owner["state_bytes"] is None else format_bytes(owner["state_bytes"])


def _training(rule: Facts) -> Iterator[tuple[str, str]]:
    if rule["frozen"]:
        yield "optimizer", "none: frozen"
        return
    yield "optimizer", rule["optimizer"]
    if rule["settings"]:
        yield "settings", ", ".join(f"{k}={spell(v)}" for k, v in rule["settings"].items())
    scale = "" if rule["lr_scale"] == 1 else f", all times {rule['lr_scale']:g}"
    yield "schedule", rule["schedule"] + scale


def _other_names(parameter: Facts) -> list[str]:
    return [alias for alias in parameter["aliases"] if alias != parameter["name"]]


def _folded(parameters: list[Facts]) -> Iterator[str]:
    """A line for each parameter, but only one for its like in a stack of layers."""
    alike = defaultdict(list)
    for parameter in parameters:
        remarks = [f"also {alias}" for alias in _other_names(parameter)]
        remarks += filter(None, [parameter["no_decay"] and "no decay", parameter["update"]])
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", parameter["name"])
        alike[pattern, ", ".join([spell(parameter["shape"]), *remarks])].append(parameter["name"])
    for (pattern, details), names in alike.items():
        if len(names) >= _FEWEST_FOLDED:
            yield f"{pattern} {len(names)} x {details}"
        else:
            yield from (f"{name} {details}" for name in names)
