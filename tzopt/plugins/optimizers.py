"""The class of a dense optimizer, and holding a plugin's `params` against the plugin itself."""

from __future__ import annotations

import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from tzopt.catalog import registry
from tzopt.diagnostics import config_error, listing, nearest, quote
from tzopt.diagnostics.report import blaming
from tzopt.resolve.rule import Rule

OptimizerClass = type[torch.optim.Optimizer]


def dense_class(rule: Rule) -> OptimizerClass:
    written = rule.written.optimizer
    with blaming(written.at("type")):
        path, name = rule.spec.class_path, rule.custom_type or ""
        if rule.library:
            cls = registry.load_from_library(rule.library, name)
        else:
            cls = pkgutil.resolve_name(path) if path else registry.load("optimizer", name)
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        message = f"{quote(name)} is not a subclass of `torch.optim.Optimizer`"
        raise config_error("bad-plugin", message, "mend its entry point", written.at("type"))
    _, *arguments = inspect.signature(cls).parameters.values()
    if all(argument.kind is not argument.VAR_KEYWORD for argument in arguments):
        known = [argument.name for argument in arguments]
        for unknown in rule.dense_spec.arguments(rule.lr, rule.settings).keys() - known:
            near = nearest(unknown, known)
            help = f"did you mean `{near[0]}`?" if near else f"it takes {listing(known, 20)}"
            span = written.at(unknown if written.has(unknown) else "params")
            raise config_error(
                "bad-plugin", f"{quote(name)} has no argument {quote(unknown)}", help, span
            )
    return cls


def group_options(cls: OptimizerClass, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that no constructor of the class names. It may well want them in each group."""
    constructors = (vars(parent).get("__init__") for parent in cls.__mro__[:-1])
    named = {name for f in filter(None, constructors) for name in inspect.signature(f).parameters}
    if "use_muon" in arguments and "adamw_wd" not in arguments:
        named.discard("weight_decay")  # which pytorch_optimizer would give only to Muon's groups
    return {name: value for name, value in arguments.items() if name not in {*named, "lr"}}


def swallowed(optimizer: torch.optim.Optimizer, arguments: Mapping[str, Any]) -> list[str]:
    """Those that `**kwargs` took, and that its source never mentions, as when one is misspelt."""
    if not (unnamed := group_options(type(optimizer), arguments)):
        return []
    held = (optimizer, *vars(optimizer).values())
    classes = {c for o in held if isinstance(o, torch.optim.Optimizer) for c in type(o).__mro__}
    try:
        modules = {sys.modules[cls.__module__] for cls in classes - {object}}
        source = "".join(map(inspect.getsource, modules))
    except (KeyError, OSError, TypeError):  # it has no source
        return []
    return sorted(unnamed.keys() - re.findall(r"\w+", source))


def construct(
    rule: Rule, cls: OptimizerClass, params: ParamsT, arguments: Mapping[str, Any]
) -> torch.optim.Optimizer:
    try:
        return cls(params, **arguments)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        help = "check them against the class"
        if "parameter with" in str(error):
            help = "a rule can give those parameters another optimizer"
        elif "use_muon" in str(error):
            help = "add `use_muon=True` to `params`, and give AdamW's parameters a rule"
        message = f"`{cls.__name__}` refuses its settings: {error}"
        raise config_error(
            "bad-plugin", message, help, rule.written.optimizer.at("params")
        ) from error
