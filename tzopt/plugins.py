"""Optimizer classes by name, and holding a plugin's `params` against the plugin itself."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

import torch

from tzopt.config.bind import Node
from tzopt.config.diagnostics import ConfigError, Report, listing, nearest, quote
from tzopt.config.literals import parse_params
from tzopt.plan import catalog
from tzopt.plan.schedule import load_plugin

OptimizerClass = type[torch.optim.Optimizer]


def dense_class_and_kwargs(
    name: str, custom_type: str | None, lr: float, settings: dict[str, Any]
) -> tuple[OptimizerClass, dict[str, Any]]:
    """What to construct for a dense optimizer, given its settings by the schema's names."""
    kwargs = {"lr": lr, **settings}
    if custom_type:
        return _custom_class(custom_type, kwargs), kwargs
    if "beta2" in kwargs:
        kwargs = {"betas": (kwargs.pop("beta1"), kwargs.pop("beta2")), **kwargs}
    if kwargs.get("relative_step"):
        del kwargs["lr"]
    return pkgutil.resolve_name(catalog.DENSE[name].class_path), kwargs


def _custom_class(name: str, kwargs: dict[str, Any]) -> OptimizerClass:
    cls = load_plugin("optimizer", name)
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise ConfigError(f"{quote(name)} is not a subclass of `torch.optim.Optimizer`")
    _, *arguments = inspect.signature(cls).parameters.values()
    if all(argument.kind is not argument.VAR_KEYWORD for argument in arguments):
        known = [argument.name for argument in arguments]
        for unknown in kwargs.keys() - known:
            near = nearest(unknown, known)
            advice = f"did you mean `{near[0]}`?" if near else f"it takes {listing(known, 20)}"
            raise ConfigError(f"{quote(name)} has no argument {quote(unknown)}: {advice}")
    return cls


def construct(cls: Any, params: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return cls(params, **kwargs)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        advice = ". A rule can give those another optimizer" * ("parameter with" in str(error))
        raise ConfigError(f"`{cls.__name__}` refuses its settings: {error}{advice}") from error


def check_plugins(node: Node, report: Report) -> None:
    """The check behind `tzopt check --deep`: construct each custom optimizer and schedule."""
    if node.name in ("custom_optimizer", "custom_learning_rate") and not node.damaged:
        field = "type"
        try:
            cls = load_plugin("optimizer" if node["lr"] is not None else "schedule", node["type"])
            field, params = "params", parse_params(node["params"])
            if node.name == "custom_optimizer":
                cls, kwargs = dense_class_and_kwargs("custom", node["type"], node["lr"], params)
                construct(cls, [torch.nn.Parameter(torch.zeros(2, 2))], kwargs)
            else:
                cls._as_curve(1.0, node["by_epoch"], params)(1)
        except Exception as error:  # a plugin may raise anything
            message, _, help = str(error)[:500].partition(": ")
            report.withdraw("unseen-plugin", node.at("type"))
            report.add("bad-plugin", node.at(field), message, help or "check `type` and `params`")
    for name, children in node.children.items():
        if name in node.message.DESCRIPTOR.fields_by_name:  # not again under its oneof's name
            for child in children:
                check_plugins(child, report)
