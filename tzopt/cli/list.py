"""List the optimizers and schedules, plugins too.

With a name, print its fields, their defaults and ranges, and a config to paste.
"""

from __future__ import annotations

import argparse
import re

from tzopt.catalog import registry
from tzopt.cli.options import add_imports, import_user_module
from tzopt.diagnostics import ConfigError, listing, nearest, quote
from tzopt.resolve import reference
from tzopt.resolve.reference import Choice
from tzopt.terminal import Screen

EXAMPLE = "tzopt list cosine_annealing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an optimizer or a schedule")
    add_imports(parser)


def run(options: argparse.Namespace) -> int:
    for module in options.imports:
        import_user_module(module)
    if options.name is None:
        _print_all()
        return 0
    for index, choice in enumerate(_find(options.name)):
        print(end="\n" if index else "")
        _print_one(choice)
    return 0


def _print_all() -> None:
    screen = Screen.of_stdout()
    for heading, group in reference.choices().items():
        rows = [(choice.name, reference.comment(choice.field.full_name)) for choice in group]
        print(screen.heading(heading))
        print(screen.table(rows), end="\n\n")
    kinds = {kind: list[str]() for kind in ("torch.optim", "plugin optimizers", "plugin schedules")}
    for plugin in reference.plugins():
        kinds["torch.optim" if _is_torchs(plugin) else f"plugin {plugin.kind}s"].append(plugin.name)
    print(screen.heading("Types for custom_optimizer and custom_learning_rate"))
    print(screen.table((origin, ", ".join(names) or "none") for origin, names in kinds.items()))
    print("\n`tzopt list NAME` gives the fields of one, and a config to paste.")


def _is_torchs(choice: Choice) -> bool:
    return choice.kind == "optimizer" and choice.plugin in registry.TORCH_OPTIMIZERS


def _find(name: str) -> list[Choice]:
    """By the short name, the field's or the message's, in any letter case."""
    wanted = name.lower()
    built_in = [choice for group in reference.choices().values() for choice in group]
    found = [
        choice
        for choice in built_in
        if wanted in (choice.name, choice.field.name, choice.field.message_type.name.lower())
    ]
    plugins = [plugin for plugin in reference.plugins() if not (found and _is_torchs(plugin))]
    if found := found + [plugin for plugin in plugins if plugin.name.lower() == wanted]:
        return found
    # Of names that differ only in case, `nearest` keeps the last.
    names = list(dict.fromkeys(choice.name for choice in plugins + built_in))
    stem = re.sub(r"_(optimi[sz]er|learning_rate|lr)$", "", wanted)
    near = sorted((known for known in names if stem in known.lower()), key=str.swapcase)
    near = near or nearest(stem, names, 3, 0.6)
    advice = f"the nearest are {listing(near, 4)}" if near else "`tzopt list` gives them all"
    raise ConfigError(f"no optimizer or schedule is called {quote(name)}: {advice}")


def _print_one(choice: Choice) -> None:
    message, screen = choice.field.message_type, Screen.of_stdout()
    place = f"in {choice.block}" if choice.kind == "optimizer" else "in either block"
    of_type = f' of type "{choice.plugin}"' if choice.plugin else ""
    print(screen.heading(f"{choice.field.name}{of_type}, {place} or one of its rules"))
    print(reference.comment(message.full_name), end="\n\n")
    print(screen.table(map(reference.describe, message.fields), reference.FieldFacts._fields))
    for field in message.fields:
        if inner := field.message_type:
            schedule = " may name a schedule, and" if inner.oneofs else ""
            print(f"\nEach of `{field.name}`{schedule} has:")
            own = [reference.describe(f) for f in inner.fields if not f.containing_oneof]
            print(screen.table(own, reference.FieldFacts._fields))
    print(f"\n{choice.example()}", end="")
