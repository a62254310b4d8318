"""Say what each rule will get: its optimizer, its schedule, its rates and how tables update.

With --model, also the parameters that each rule owns and the bytes of optimizer state. The model
is built on the meta device, so it takes no memory.
"""

from __future__ import annotations

import argparse
import json
import math
from typing import TYPE_CHECKING, Any

from tzopt.cli.options import add_recipe_options, load_recipe, sample, users_code
from tzopt.diagnostics import ConfigError, quote
from tzopt.plan.assignment import Assignment
from tzopt.plan.plan import Plan
from tzopt.plan.planner import plan_without_model
from tzopt.plan.render import render_plan, render_why
from tzopt.plan.summary import Summary, summarize_parameter, summarize_rule
from tzopt.plan.trace import RateTrace
from tzopt.resolve.name_index import NameIndex
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule
from tzopt.terminal import PIPE, Screen

if TYPE_CHECKING:
    from torch import nn

EXAMPLE = "tzopt explain train.config --model my_project.model:build --why head.weight"

_MOST_WRAPPED = 300  # rules; fitting one to a terminal takes milliseconds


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
    add_recipe_options(parser)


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
    plan = _plan(load_recipe(options.path, options), model, options.device)
    for rule in plan.rules:
        if rule.schedule and any(part.kind == "custom" for part in rule.schedule.parts()):
            sample(RateTrace.of(rule, plan.recipe))
    screen = Screen.of_stdout() if len(plan.rules) <= _MOST_WRAPPED else PIPE
    if model is not None and options.why is not None:
        summary = {"parameters": _why(options.why, model, plan)}
        text = "\n".join(render_why(summary["parameters"], screen))
    else:
        summary = plan.summary(has_model=model is not None)
        text = render_plan(summary, f"{options.path} on {options.device}", screen)
    answer = {"file": options.path, "device": options.device, **summary}
    print(json.dumps(_as_json(answer), indent=2) if options.format == "json" else text)
    return 0


def _plan(recipe: Recipe, model: nn.Module | None, device: str) -> Plan:
    try:
        if model is None:
            return plan_without_model(recipe, device)
        from tzopt.compiler import preview

        with users_code("cannot plan for this model"):
            return preview(recipe, model, device)
    except ConfigError as error:
        asked = (rule.written.update for rule in recipe.rules if rule.update == "IN_BACKWARD")
        places = {(span.source.path, span.line, span.column) for span in asked}
        refused = {(d.path, d.line, d.column) for d in error.diagnostics if d.code == "unsupported"}
        if device == "cpu" and places & refused:
            message = f"{error}. If it trains on a GPU, pass `--device cuda`"
            raise ConfigError(message, error.diagnostics) from error
        raise


def _why(name: str, model: nn.Module, plan: Plan) -> list[Summary]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    wanted = parameters.get(name)
    tied = {name} | {other for other, parameter in parameters.items() if parameter is wanted}
    found = [a for a in plan.assignments if not tied.isdisjoint((a.name, *a.aliases))]
    if not found and wanted is not None:
        idle = Rule("requires_grad=False", "dense", Origin.MODEL)
        found = [Assignment(name, (name,), tuple(wanted.shape), idle, "it needs no gradient")]
    if not found:
        names = NameIndex([*parameters, *(alias for a in plan.assignments for alias in a.aliases)])
        message = f"the model has no parameter or table {quote(name, 200)}"
        raise ConfigError(f"{message}: {names.near(name)}")
    return [summarize_parameter(a) | {"rule": summarize_rule(a.rule, plan.recipe)} for a in found]


def _as_json(value: Any) -> Any:
    """A plugin's `params` may be any literal, and a rate infinite. JSON has those as text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else repr(value)
