"""A schedule: its own consistency, and its fit to the rate and the run."""

from __future__ import annotations

from typing import NamedTuple

from tzopt.config.bind import Node
from tzopt.config.checks.custom import check_custom
from tzopt.config.diagnostics import Report


class Run(NamedTuple):
    """How long a schedule has, as far as is known."""

    updates: int | None = None
    epochs: int | None = None
    noun: str = "run"


def check_schedule(
    node: Node, lr: float | None, run: Run, report: Report, by_epoch: bool | None = None
) -> None:
    """`lr` is None where it is unknown. `by_epoch` is the enclosing joined schedule's."""
    if by_epoch is None:
        by_epoch = node["by_epoch"]
    elif node.has("by_epoch") and node["by_epoch"] != by_epoch:
        message = "a phase's `by_epoch` differs from that of `joined_learning_rate`"
        report.add("conflict", node.at("by_epoch"), message, "set it there only")
    _check_warmup(node, report)
    if by_epoch:
        _check_first_epoch_trains(node, report)
    _check_lists(node, report)
    for field in ("min_learning_rate", "warmup_learning_rate"):
        if lr and node.has(field) and node[field] > lr:
            message = f"`{field}` ({node[field]:g}) is above `lr` ({lr:g})"
            report.add("above-lr", node.at(field), message, "lower it, or raise `lr`")
    length = run.epochs if by_epoch else run.updates
    if length and not node.damaged:
        whole = f"the {run.noun} has {length} {'epochs' if by_epoch else 'updates'}"
        _check_fit(node, length, whole, report)
    if node.name == "joined_learning_rate":
        _check_phases(node, lr, length, by_epoch, report)
    elif node.name == "custom_learning_rate":
        check_custom(node, "schedule", report)


def is_flat(node: Node) -> bool:
    return node.name == "constant_learning_rate" and not (
        node["warmup_size"] or node["warmup_ratio"]
    )


def own_rates(node: Node | None) -> list[float] | None:
    """The rates of a schedule that never looks at `lr`; None for one that does."""
    if node is None:
        return None
    if node.name == "piecewise_constant_learning_rate" and not node.lacks("learning_rates"):
        return list(node["learning_rates"])
    if node.name != "joined_learning_rate":
        return None
    rates: list[float] = []
    for phase in node.children.get("phases", []):
        own = own_rates(phase.child("learning_rate")) if phase.lacks("lr") else [phase["lr"]]
        if own is None:
            return None
        rates += own
    return rates


def _check_warmup(node: Node, report: Report) -> None:
    if node["warmup_size"] and node["warmup_ratio"]:
        message = "`warmup_ratio` and `warmup_size` both set the warmup's length"
        report.add("conflict", node.at("warmup_ratio"), message, "keep one of them")
    if node["warmup_size"] or node["warmup_ratio"] or node.damaged:
        return
    help = "add `warmup_size` or `warmup_ratio`"
    if node.name == "inverse_sqrt_learning_rate":
        report.add("missing", node.span, f"`{node.name}` needs a warmup above 0", help)
    elif node["warmup_learning_rate"]:
        message = "`warmup_learning_rate` does nothing without a warmup"
        report.add("no-effect", node.at("warmup_learning_rate"), message, help)


def _check_first_epoch_trains(node: Node, report: Report) -> None:
    warmup = next((field for field in ("warmup_size", "warmup_ratio") if node[field]), None)
    if warmup and node.lacks("warmup_learning_rate"):
        message = f"with `by_epoch`, `{warmup}` holds the rate at 0 for a whole epoch"
        help = "set `warmup_learning_rate`, to 0 if you mean that; or remove `by_epoch`"
        report.add("no-effect", node.at(warmup), message, help)


def _check_lists(node: Node, report: Report) -> None:
    is_piecewise = node.name == "piecewise_constant_learning_rate"
    steps = "boundaries" if is_piecewise else "schedule_sizes"
    if is_piecewise and node.lacks("learning_rates", "factors"):
        message = f"`{node.name}` needs `learning_rates` or `factors`"
        report.add("missing", node.span, message, "add one of them")
    if node.has("learning_rates") and node.has("factors"):
        message = "`factors` and `learning_rates` both set the rates"
        report.add("conflict", node.at("factors"), message, "keep one of them")
    if not node.has(steps):
        return
    sizes = node[steps]
    for index in range(1, len(sizes)):
        if sizes[index] <= sizes[index - 1]:
            message = f"`{steps}` must rise, but {sizes[index]} follows {sizes[index - 1]}"
            help = "count each from the start of the run, with no thousands separator"
            report.add("bad-list", node.at(steps, index), message, help)
            break
    for field, extra in (("learning_rates", int(is_piecewise)), ("factors", 0)):
        if node.has(field) and len(node[field]) != len(sizes) + extra:
            message = f"`{field}` has {len(node[field])} items for {len(sizes)} `{steps}`"
            first = "one for the start" if extra else "`lr` is the rate at the start"
            help = f"give {len(sizes) + extra}: one for each of `{steps}`, and {first}"
            report.add("bad-list", node.at(field), message, help)
    if node["warmup"] and sizes[0] == 0:
        message = "the first of `schedule_sizes` is 0, which leaves no room for `warmup`"
        report.add("conflict", node.at(steps), message, "make it the warmup's length")


def _check_fit(node: Node, length: int, whole: str, report: Report) -> None:
    def misfit(field: str, problem: str, help: str, index: int = 0) -> None:
        report.add("run-length", node.at(field, index), f"`{field}` {problem}: {whole}", help)

    shorten = "shorten it, and check that it is in the right unit"
    warmup = node["warmup_size"] or (node["warmup_ratio"] or 0) * length
    start = warmup + (node["hold_size"] or 0)
    if node["warmup_size"] and warmup >= length + (node.name == "constant_learning_rate"):
        misfit("warmup_size", f"is {warmup}, so the warmup never ends", shorten)
        return
    if node["hold_size"] and start >= length:
        misfit("hold_size", f"lasts until {start:g}, so the decay never begins", shorten)
        return
    # A manual step takes effect one later than a boundary.
    for field, delay in (("boundaries", 0), ("schedule_sizes", 1)):
        for index, step in enumerate(node[field] or ()):
            if step + delay >= length and not (index == 0 and node["warmup"] and step <= length):
                misfit(field, f"has {step}, which is never passed", "lower or remove it", index)
                break
    span = next((field for field in ("decay_size", "T_max", "T_0") if node.has(field)), None)
    if span is None:
        return
    end = start + node[span]
    fit = f"{max(1, round(length - start))} fits exactly, since the warmup and hold come first"
    if node.name == "exponential_decay_learning_rate":
        if end >= length if node["staircase"] else node[span] > 10 * length:
            misfit(span, f"is {node[span]}, so the rate does not get to decay", shorten)
    elif end > length + 1:
        misfit(span, f"ends the decay at {end:g}, too late", fit)
    elif end < length - 1 and span != "T_0" and not node["min_learning_rate"]:
        help = f"{fit}; or set `min_learning_rate`"
        misfit(span, f"brings the rate to 0 at {end:g}, and nothing trains after that", help)


def _check_phases(
    node: Node, lr: float | None, length: int | None, by_epoch: bool, report: Report
) -> None:
    phases, start = node.children.get("phases", []), 0
    for phase in phases:
        if phase is phases[-1] and phase.has("size"):
            message = "the last phase takes the rest of the run, so it has no `size`"
            report.add("conflict", phase.at("size"), message, "remove it, or add a phase")
        elif phase is not phases[-1] and phase.lacks("size"):
            report.add("missing", phase.span, "this phase needs a `size`", "only the last has none")
        if length and start >= length:
            message = f"`phases` has one that begins at {start}, but the run ends at {length}"
            report.add("run-length", phase.span, message, "shorten the phases before it")
        size = phase["size"] or (max(0, length - start) if length else None)
        if schedule := phase.child("learning_rate"):
            rate = phase["lr"] if phase.has("lr") else lr
            check_schedule(schedule, rate, Run(size, size, "phase"), report, by_epoch)
            if phase.has("lr"):
                check_lr_is_used(phase, schedule, report)
        start += phase["size"]


def check_inherited_rates(owner: Node, schedule: Node, report: Report) -> None:
    """Warn where a rule's own `lr` lasts only until its block's schedule sets a higher one."""
    if schedule.name != "manual_step_learning_rate" or schedule.damaged or schedule["warmup"]:
        return
    if 0 < owner["lr"] < (peak := max(schedule["learning_rates"], default=0)):
        message = f"`lr` is {owner['lr']:g}, but the block's `{schedule.name}` takes it to {peak:g}"
        help = "give this rule a schedule of its own, or scale the block's curve with `lr_scale`"
        report.add("above-lr", owner.at("lr"), message, help)


def check_lr_is_used(owner: Node, schedule: Node, report: Report) -> None:
    """Warn where `schedule` and the `lr` that `owner` sets cancel each other."""
    lr, rates = owner["lr"], own_rates(schedule)
    if lr == 0 and not is_flat(schedule):
        message = f"`lr` is 0, which stays 0 under `{schedule.name}`"
        help = "set it above 0; to freeze parameters, use a rule with `frozen: true`"
        report.add("no-effect", owner.at("lr"), message, help)
    elif rates and lr not in rates:
        message = f"`lr` does nothing, since `{schedule.name}` has rates of its own"
        report.add("no-effect", owner.at("lr"), message, "remove it; `lr_scale` scales a curve")
