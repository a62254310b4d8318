"""The settings of one optimizer, against each other."""

from __future__ import annotations

from tzopt.config.bind import Node
from tzopt.config.checks.custom import check_custom
from tzopt.config.diagnostics import Report


def check_optimizer(node: Node, report: Report) -> None:
    def idle(field: str, without: str, help: str) -> None:
        report.add("no-effect", node.at(field), f"`{field}` does nothing without {without}", help)

    if node.name == "custom_optimizer":
        check_custom(node, "optimizer", report)
    if node.has("max_gradient") and _is_off(node, "gradient_clipping"):
        idle("max_gradient", "`gradient_clipping`", "add `gradient_clipping: true`, or remove it")
    if node["dampening"] and _is_off(node, "momentum"):
        idle("dampening", "`momentum`", "set `momentum` above 0, or remove it")
    if node.has("eps2") and _is_off(node, "scale_parameter"):
        idle("eps2", "`scale_parameter`", "add `scale_parameter: true`, or remove it")
    if node["nesterov"] and _is_off(node, "momentum"):
        message = "`nesterov` needs `momentum` above 0"
        report.add("conflict", node.at("momentum"), message, "raise it, or remove `nesterov`")
    if node["nesterov"] and node["dampening"]:
        report.add("conflict", node.at("dampening"), "`nesterov` excludes `dampening`", "keep one")
    if node["warmup_init"] and _is_off(node, "relative_step"):
        message = "`warmup_init` needs `relative_step: true`"
        help = "add that, or warm up with a schedule's `warmup_size`"
        report.add("conflict", node.at("warmup_init"), message, help)
    if node.name == "adafactor_optimizer" and node.has("beta1") and node["beta1"] == 0:
        message = "`beta1: 0` keeps a momentum as large as the model, and never uses it"
        report.add("wasted-state", node.at("beta1"), message, "leave it out, for the same result")


def check_weight_decay(owner: Node, optimizer: Node, report: Report) -> None:
    """The `weight_decay` that `owner` gives `optimizer`; one node, unless a rule sets it."""
    if not owner.has("weight_decay"):
        return
    span = owner.at("weight_decay")
    if optimizer["weight_decay"] is None and optimizer.name != "custom_optimizer":
        message = f"the inherited `{optimizer.name}` has no `weight_decay`"
        report.add("conflict", span, message, "give the rule an optimizer that has, or remove it")
    elif owner["weight_decay"] and _is_off(optimizer, "weight_decay_mode"):
        message = "`weight_decay` does nothing while `weight_decay_mode` is NONE"
        report.add("no-effect", span, message, "add `weight_decay_mode: L2` or `DECOUPLE`")


def _is_off(node: Node, field: str) -> bool:
    return node[field] is not None and not node[field] and field not in node.damaged
