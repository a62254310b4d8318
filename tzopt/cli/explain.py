"""Say what each rule will get: its optimizer, its schedule, its rates and how tables update.

With --model, also the parameters that each rule owns and the bytes of optimizer state. The model
is built on the meta device, so it takes no memory.
"""

from __future__ import annotations

import argparse
import json
import math
from typing import TYPE_CHECKING, Any

from tzopt.cli import explain_text
from tzopt.cli.options import add_imports, add_overrides, add_run_length, load_run, users_code
from tzopt.cli.outline import Outline, outline
from tzopt.config.diagnostics import ConfigError, quote
from tzopt.plan import updates
from tzopt.plan.facts import TableFacts
from tzopt.plan.matching import Names
from tzopt.plan.plan import Assignment, Plan
from tzopt.plan.rules import Rule
from tzopt.protos import optimizer_pb2

if TYPE_CHECKING:
    from torch import nn

EXAMPLE = "tzopt explain train.config --model my_project.model:build --why head.weight"

Facts = dict[str, Any]
"""What `--format json` prints, and the text is made from."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="a config, or a TorchEasyRec pipeline")
    parser.add_argument(
        "--model",
        type=_factory,
        metavar="MODULE:FACTORY",
        help="a function or class that builds the model when called with no arguments",
    )
    parser.add_argument("--why", metavar="NAME", help="explain only this parameter or table")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="where it will train (cpu)"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="how to print")
    add_run_length(parser)
    add_imports(parser)
    add_overrides(parser)


def _factory(text: str) -> str:
    module, _, name = text.partition(":")
    if not (module and name) or module.endswith(".py") or "/" in module:
        raise argparse.ArgumentTypeError(f"write package.module:factory, not {text!r}")
    return text


def run(options: argparse.Namespace) -> int:
    if options.why is not None and not options.model:
        options.parser.error("--why needs --model")
    model = None
    if options.model:  # first, since its module may register plugins
        from tzopt.cli.meta_model import build_on_meta

        model = build_on_meta(options.model)
    planned = outline(load_run(options.path, options))
    plan = _plan(planned, model, options.device)
    if model is not None and options.why is not None:
        facts, print_text = _why(options.why, model, plan, planned), explain_text.print_why
    else:
        facts, print_text = _plan_facts(plan, planned, model is not None), explain_text.print_plan
    facts = {"file": options.path, "device": options.device, **facts}
    if options.format == "json":
        print(json.dumps(_as_json(facts), indent=2))
    else:
        print_text(facts)
    return 0


def _plan(planned: Outline, model: nn.Module | None, device: str) -> Plan:
    try:
        if model is None:
            return _with_made_up_tables(planned, device)
        from tzopt.runtime.build import preview

        with users_code("cannot plan for this model"):
            return preview(planned.config, model, device)
    except ConfigError as error:
        is_forced = planned.config.sparse_optimizer.update == optimizer_pb2.IN_BACKWARD
        if is_forced and device == "cpu" and "IN_BACKWARD" in str(error):
            raise ConfigError(f"{error}. If it trains on a GPU, pass `--device cuda`") from error
        raise


def _with_made_up_tables(planned: Outline, device: str) -> Plan:
    """The plan if each sparse rule owned one sharded table."""
    tables, notes = [], list(planned.plan.notes)
    for rule in planned.plan.rules:
        if rule.side == "sparse" and not rule.frozen:
            name = rule.pattern or ", ".join(rule.names) or "*"
            table = TableFacts((name,), name, (0, 0), device=device, placement="sharded")
            update, reason = updates.choose_update(planned.config, rule, table)
            tables.append(Assignment(name, (), (), rule, "", update=update, update_reason=reason))
            notes += updates.exceptions(rule, table, update)
    if any(table.update == "IN_BACKWARD" for table in tables):
        notes.append("a table that is not sharded, or is data-parallel, cannot be IN_BACKWARD")
    return Plan(planned.plan.rules, tuple(tables), notes=tuple(dict.fromkeys(notes)))


def _plan_facts(plan: Plan, planned: Outline, has_model: bool) -> Facts:
    rules, owned = [], plan.by_rule()
    for rule in plan.rules:
        own = owned[rule.name]
        ways = dict.fromkeys((a.update, a.update_reason) for a in own if a.update)
        facts = _rule_facts(rule, planned)
        facts["table_updates"] = [{"update": update, "reason": reason} for update, reason in ways]
        if has_model:
            facts |= _totals(own) | {"parameters": [_parameter_facts(a) for a in own]}
        rules.append(facts)
    totals = _totals(list(plan.assignments)) if has_model else {}
    length = {"updates": planned.updates, "epochs": planned.epochs}
    return {**length, **totals, "rules": rules, "notes": list(plan.notes)}


def _totals(assignments: list[Assignment]) -> Facts:
    sizes = [assignment.state_bytes for assignment in assignments]
    return {
        "weights": sum(math.prod(assignment.shape) for assignment in assignments),
        "state_bytes": None if None in sizes else sum(filter(None, sizes)),
    }


def _rule_facts(rule: Rule, planned: Outline) -> Facts:
    course = planned.course(rule)
    schedule = planned.unfitted.get(rule.name) or str(rule.schedule or "constant")
    return {
        "name": rule.name,
        "frozen": rule.frozen,
        "optimizer": None if rule.frozen else rule.optimizer_class,
        "settings": rule.settings,
        "lr_scale": rule.lr_scale,
        "schedule": None if rule.frozen else schedule,
        "unit": course.unit,
        "first_lr": course.first,
        "peak_lr": course.peak,
        "last_lr": course.last,
        "needs": course.option if course.last is None else None,
    }


def _parameter_facts(assignment: Assignment) -> Facts:
    return {
        "name": assignment.name,
        "aliases": assignment.aliases,
        "shape": assignment.shape,
        "state_bytes": assignment.state_bytes,
        "no_decay": assignment.no_decay,
        "update": assignment.update,
        "update_reason": assignment.update_reason,
        "why": assignment.why,
    }


def _why(name: str, model: nn.Module, plan: Plan, planned: Outline) -> Facts:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    wanted = parameters.get(name)
    tied = {name} | {other for other, parameter in parameters.items() if parameter is wanted}
    found = [
        _parameter_facts(assignment) | {"rule": _rule_facts(assignment.rule, planned)}
        for assignment in plan.assignments
        if not tied.isdisjoint((assignment.name, *assignment.aliases))
    ]
    if found:
        return {"parameters": found}
    if wanted is not None:
        idle = Rule("requires_grad=False", "dense")
        left_out = Assignment(name, (name,), tuple(wanted.shape), idle, "it needs no gradient")
        return {"parameters": [_parameter_facts(left_out) | {"rule": _rule_facts(idle, planned)}]}
    names = Names([*parameters, *(alias for a in plan.assignments for alias in a.aliases)])
    raise ConfigError(f"the model has no parameter or table {quote(name, 200)}: {names.near(name)}")


def _as_json(value: Any) -> Any:
    """A plugin's `params` may be any literal, and a rate infinite. JSON has those as text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else repr(value)
