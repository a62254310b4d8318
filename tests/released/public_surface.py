"""Prints what programs and configs may rely on, one fact a line.

`public_surface.txt` is this output for the last release. Write it again only when releasing.
"""

import argparse
import dataclasses
import importlib
import inspect

import torch
from google.protobuf import text_format

import tzopt
from tzopt import lr_scheduler, optimizer_builder
from tzopt.protos import constraints_pb2, optimizer_pb2, schedule_pb2, train_pb2

COMMANDS = ("check", "explain", "plot", "show", "list", "doctor")
MADE_BY_BUILD = ("Optimizer", "Plan")


def signature_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    is_variadic = {p: p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters}
    needed = [p.name for p in parameters if p.default is p.empty and not is_variadic[p]]
    yield f"{name} needs ({', '.join(needed)})"
    for position, parameter in enumerate(parameters):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name} takes {parameter.replace(annotation=parameter.empty)}{place}"


def class_facts(name, cls):
    yield f"{name} is a class"
    for base in cls.__mro__[1:-1]:
        if not base.__module__.startswith("tzopt."):
            yield f"{name} is a {base.__name__}"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tzopt.")]
    for member in sorted({member for base in ours for member in vars(base)}):
        value = getattr(cls, member)
        if member == "__init__" and cls.__name__ not in MADE_BY_BUILD:
            yield from signature_facts(name, value)
        elif not member.startswith("_") and callable(value):
            yield from signature_facts(f"{name}.{member}", value)
        elif not member.startswith("_"):
            yield f"{name} has {member}"
    if hasattr(cls, "_fields"):
        yield f"{name} unpacks as ({', '.join(cls._fields)})"


def python_facts():
    found = {f"tzopt.{name}": getattr(tzopt, name) for name in tzopt.__all__}
    found |= {f"tzopt.{n}": getattr(tzopt, n) for n in ("TrainerCallback", "LightningCallback")}
    for module in (optimizer_builder, lr_scheduler):
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__ or name == "BaseLR"
            if is_own and not name.startswith("_"):
                found[f"{module.__name__}.{name}"] = value
    del found["tzopt.TrainConfig"]
    for name, value in found.items():
        yield from (
            class_facts(name, value) if inspect.isclass(value) else signature_facts(name, value)
        )


def plan_facts():
    text = "dense_optimizer { sgd_optimizer { lr: 1 } constant_learning_rate {} }"
    plan = tzopt.build(tzopt.loads(text), torch.nn.Linear(1, 1)).plan
    parts = {"plan": plan, "rule": plan.rules[0], "assignment": plan.assignments[0]}
    for name, part in (parts | {"schedule": plan.rules[0].schedule}).items():
        assert dataclasses.is_dataclass(part)
        yield from (f"a {name} has {member}" for member in dir(part) if not member.startswith("_"))


def command_facts():
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"tzopt.cli.{command}").add_arguments(parser)
        yield f"tzopt {command}"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                form = (
                    f"nargs {action.nargs}, default {action.default!r}, required {action.required}"
                )
                yield f"tzopt {command} {flag}: {form}"
                yield from (f"tzopt {command} {flag} {choice}" for choice in action.choices or ())


def limit_facts():
    """buf holds the rest of the schema, but does not read our options."""
    for module in (train_pb2, optimizer_pb2, schedule_pb2):
        for message in module.DESCRIPTOR.message_types_by_name.values():
            for field in message.fields:
                limits = field.GetOptions().Extensions[constraints_pb2.limits]
                if not field.message_type:
                    words = text_format.MessageToString(limits, as_one_line=True)
                    yield f"{message.name}.{field.name} has limits {{{words}}}"


def facts(errors, warnings):
    codes = [f"error {code}" for code in errors] + [f"warning {code}" for code in warnings]
    return sorted({*python_facts(), *plan_facts(), *command_facts(), *limit_facts(), *codes})
