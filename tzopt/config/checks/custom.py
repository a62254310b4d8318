"""A `custom_optimizer` or `custom_learning_rate`, as far as it can be seen without importing."""

from __future__ import annotations

from tzopt import registry
from tzopt.config.bind import Node
from tzopt.config.diagnostics import Report, listing, nearest, quote

_OWN_FIELD = {"optimizer": "lr", "schedule": "by_epoch"}


def check_custom(node: Node, kind: registry.Kind, report: Report) -> None:
    from tzopt.config.literals import parse_params  # `ast` is slow to import

    try:
        params = parse_params(node["params"])
    except ValueError as error:
        help = 'write Python literals only, such as "betas=(0.8, 0.95), eps=1e-6"'
        report.add("bad-params", node.at("params"), f"`params` {error}", help)
        node.damaged.add("params")
    else:
        if (field := _OWN_FIELD[kind]) in params:
            help = f"write `{field}: ...` beside `type`"
            report.add("conflict", node.at("params"), f"`params` sets `{field}`", help)
    if node.has("type") and not registry.knows(kind, node["type"]):
        message = f"no {kind} of `type` {quote(node['type'])} is in sight"
        report.add("unseen-plugin", node.at("type"), message, advise_on_type(kind, node["type"]))


def advise_on_type(kind: registry.Kind, name: str) -> str:
    how = f"yours must be {registry.HOW_TO_ADD[kind]} before the build"
    if "." in name or ":" in name:
        how = f"`type` is a name, never an import path; {how}"
    known = registry.names(kind)
    if near := nearest(name.rpartition(".")[2], known, most=3, cutoff=0.6):
        return f"the nearest are {listing(near)}; {how}"
    return f"known are {listing(known, 30)}; {how}"
