"""A whole config: the run, clipping, and what they mean for each block."""

from __future__ import annotations

from tzopt.config.bind import Node
from tzopt.config.checks.blocks import check_block, rules_of
from tzopt.config.checks.schedules import Run, is_flat
from tzopt.config.diagnostics import Report
from tzopt.protos import optimizer_pb2

BLOCKS = ("sparse_optimizer", "dense_optimizer")


def check_train(root: Node, report: Report, *, is_pipeline: bool) -> None:
    if root.lacks(*BLOCKS):
        message = "there is neither a `dense_optimizer` nor a `sparse_optimizer`"
        help = "start with `dense_optimizer { adam_optimizer { lr: 0.001 } }`"
        report.add("missing", root.span, message, help)
    window = max(1, root["gradient_accumulation_steps"])
    if 0 < root["num_steps"] < window:
        message = f"`num_steps` is below `gradient_accumulation_steps` ({window}): nothing trains"
        report.add("run-length", root.at("num_steps"), message, "count every call to `step()`")
    run = Run(root["num_steps"] // window or None, root["num_epochs"] or None)
    for block in filter(None, map(root.child, BLOCKS)):
        check_block(block, run, report)
        if is_pipeline and window > 1:
            _warn_of_slower_schedules(block, window, report)
    if clipping := root.child("grad_clipping"):
        _check_clipping(clipping, root, report)
    sparse = root.child("sparse_optimizer")
    if sparse and sparse["update"] == optimizer_pb2.IN_BACKWARD:
        _check_in_backward(sparse, root, window, report)


def _warn_of_slower_schedules(block: Node, window: int, report: Report) -> None:
    for owner in (block, *rules_of(block)):
        schedule = owner.child("learning_rate")
        if schedule and not schedule["by_epoch"] and not is_flat(schedule):
            message = f"`{schedule.name}` counts updates, where TorchEasyRec counts batches"
            help = f"if written for it, divide the sizes by `gradient_accumulation_steps`, {window}"
            report.add("changed-meaning", schedule.span, message, help)


def _check_clipping(node: Node, root: Node, report: Report) -> None:
    if node.damaged:
        return
    kind = node["clipping_type"].lower()
    if kind == "none":
        if list(node.spans) != ["clipping_type"]:
            message = '`grad_clipping` does nothing while `clipping_type` is "none"'
            report.add("no-effect", node.span, message, 'add `clipping_type: "norm"` or "value"')
        return
    if kind == "value" and node["norm_type"] != type(node.message)().norm_type:
        message = '`norm_type` does nothing while `clipping_type` is "value"'
        report.add("no-effect", node.at("norm_type"), message, 'remove it, or clip by "norm"')
    if node["include_tables"] and root.lacks("sparse_optimizer"):
        message = "`include_tables` does nothing without a `sparse_optimizer`"
        report.add("no-effect", node.at("include_tables"), message, "remove it")
    if not node["include_tables"] and root.lacks("dense_optimizer"):
        message = "`grad_clipping` does nothing without a `dense_optimizer`"
        report.add("no-effect", node.span, message, "add `include_tables: true` to clip tables")


def _check_in_backward(sparse: Node, root: Node, window: int, report: Report) -> None:
    span, help = sparse.at("update"), "remove `update`, and AUTO will choose AT_STEP"
    clipping = root.child("grad_clipping")
    if root.has("grad_scaler"):
        message = "`update: IN_BACKWARD` would apply gradients still scaled by `grad_scaler`"
        report.add("conflict", span, message, help)
    if clipping and clipping["include_tables"] and clipping["clipping_type"].lower() != "none":
        message = "`update: IN_BACKWARD` changes tables before `include_tables` can clip them"
        report.add("conflict", span, message, help)
    if window > 1:
        message = "`update: IN_BACKWARD` updates tables on every micro-batch, with no accumulation"
        report.add("changed-meaning", span, message, help)
