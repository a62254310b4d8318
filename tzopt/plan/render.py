"""A Plan for people to read, from `print(plan)` and `tzopt explain` alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from tzopt.diagnostics import spell
from tzopt.plan.summary import Summary
from tzopt.terminal import PIPE, Screen

_RATES = ("first", "peak", "last")
_FEWEST_FOLDED = 4


def render_plan(plan: Summary, title: str, screen: Screen = PIPE) -> str:
    units = dict.fromkeys([plan["schedule_unit"].lower(), "updates", "epochs"])
    headline = [title, *(f"{plan[unit]:,} {unit}" for unit in units if plan[unit])]
    numbers, has_model = [f"{which} lr" for which in _RATES], "weights" in plan
    if has_model:
        headline += [f"{plan['weights']:,} weights", f"state {_bytes(plan['state_bytes'])}"]
        for kind, size in plan["bytes_by_kind"].items():
            if kind == "master_weights":
                headline[-1] += f" ({_bytes(size)} of it master weights)"
            elif kind != "moments":
                headline.append(f"{kind} {_bytes(size)}")
        numbers += ["tensors", "weights", "state"]
    overview = screen.table(map(_summary_row, plan["rules"]), ["rule", *numbers], numbers)
    parts = {", ".join(headline): overview}
    for rule in plan["rules"]:
        rows = list(_training(rule))
        rows += [("tables", f"{way['update']}: {way['reason']}") for way in rule["table_updates"]]
        if has_model:
            owned = list(_folded(rule["parameters"])) or ["nothing"]
            rows += [("" if index else "owns", line) for index, line in enumerate(owned)]
        parts[rule["name"]] = screen.table(rows)
    options = dict.fromkeys(rule["needs"] for rule in plan["rules"] if rule["needs"])
    if notes := plan["notes"] + [_ask_for(option) for option in options]:
        parts["Notes"] = screen.table([note] for note in notes)
    return "\n\n".join(f"{screen.heading(heading)}\n{body}" for heading, body in parts.items())


def render_why(parameters: list[Summary], screen: Screen) -> Iterator[str]:
    for parameter in parameters:
        rule = parameter["rule"]
        yield screen.heading(f"{parameter['name']} {spell(parameter['shape'])}")
        rows = [("also called", alias) for alias in _other_names(parameter)]
        rows += [("rule", rule["name"]), ("because", parameter["why"]), *_training(rule)]
        if not rule["frozen"]:
            rates = (f"{which} {rate}" for which, rate in zip(_RATES, _rates(rule), strict=True))
            rows += [("lr", ", ".join(rates)), ("state", _bytes(parameter["state_bytes"]))]
        if parameter["lr_factor"] != 1:
            rows.append(("layer", f"all those rates times {parameter['lr_factor']:.4g}"))
        if parameter["no_decay"]:
            rows.append(("decay", "none, since `no_decay` exempts it"))
        if parameter["update"]:
            rows.append(("update", f"{parameter['update']}: {parameter['update_reason']}"))
        if rule["needs"]:
            rows.append(("note", _ask_for(rule["needs"])))
        yield screen.table(rows)


def _ask_for(option: str) -> str:
    return f"`?` depends on the length of the run: set it in the config, or pass `{option}`"


def _summary_row(rule: Summary) -> list[str]:
    row = [rule["name"], *(["frozen"] * len(_RATES) if rule["frozen"] else _rates(rule))]
    if "weights" in rule:
        row += [f"{len(rule['parameters']):,}", f"{rule['weights']:,}", _bytes(rule["state_bytes"])]
    return row


def _rates(rule: Summary) -> list[str]:
    rates = (rule[f"{which}_lr"] for which in _RATES)
    return ["?" if rate is None else f"{rate:.4g}" for rate in rates]


def _bytes(count: float | None) -> str:
    if count is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _training(rule: Summary) -> Iterator[tuple[str, str]]:
    if rule["frozen"]:
        yield "optimizer", "none: frozen"
        return
    settings = rule["settings"] if rule["lr"] is None else {"lr": rule["lr"], **rule["settings"]}
    arguments = ", ".join(f"{name}={spell(value)}" for name, value in settings.items())
    yield "optimizer", f"{rule['optimizer']}({arguments})"
    scale = "" if rule["lr_scale"] == 1 else f", all times {rule['lr_scale']:g}"
    yield "schedule", rule["schedule"] + scale
    yield from rule["varying"].items()
    for unit in ("updates", "epochs"):
        if rule[f"frozen_{unit}"]:
            yield "frozen", f"for the first {rule[f'frozen_{unit}']:,} of the {unit}"
    if rule["clamp"]:
        bounds = rule["clamp"].items()
        yield "clamp", ", ".join(f"{end} {value:g}" for end, value in bounds if value is not None)


def _other_names(parameter: Summary) -> list[str]:
    return [alias for alias in parameter["aliases"] if alias != parameter["name"]]


def _folded(parameters: list[Summary]) -> Iterator[str]:
    """A line for each parameter, but only one for its like in a stack of layers."""
    alike = defaultdict(list)
    for parameter in parameters:
        remarks = [f"also {alias}" for alias in _other_names(parameter)]
        remarks += filter(None, [parameter["no_decay"] and "no decay", parameter["update"]])
        if parameter["lr_factor"] != 1:
            remarks.append(f"rate times {parameter['lr_factor']:.4g}")
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", parameter["name"])
        alike[pattern, ", ".join([spell(parameter["shape"]), *remarks])].append(parameter["name"])
    for (pattern, details), names in alike.items():
        if len(names) >= _FEWEST_FOLDED:
            yield f"{pattern} {len(names)} x {details}"
        else:
            yield from (f"{name} {details}" for name in names)
