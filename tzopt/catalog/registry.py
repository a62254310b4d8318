"""The names that a `custom_optimizer` or `custom_learning_rate` may use.

Listing them imports nothing; only `load` does.
"""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, TypeVar

from tzopt.diagnostics import Report, Section, config_error, listing, nearest, quote, respell
from tzopt.literals import parse_params

Kind = Literal["optimizer", "schedule"]
_Class = TypeVar("_Class", bound=type)

_OWN_FIELD = {"optimizer": "lr", "schedule": "by_epoch"}
_HOW_TO_ADD = {
    "optimizer": "given to `@tzopt.register_optimizer` or in the entry points `tzopt.optimizers`",
    "schedule": "defined as a `tzopt.BaseLR` subclass or in the entry points `tzopt.schedules`",
}
# Spelt out so that `check` knows them without importing torch.
TORCH_OPTIMIZERS = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "Muon"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)

# For each `library`: the module that has its optimizers, and its name for pip.
LIBRARIES = {
    "bitsandbytes": ("bitsandbytes.optim", "bitsandbytes"),
    "optimi": ("optimi", "torch-optimi"),
    "pytorch_optimizer": ("pytorch_optimizer", "pytorch_optimizer"),
    "schedulefree": ("schedulefree", "schedulefree"),
    "timm": ("timm.optim", "timm"),
    "torchao": ("torchao.optim", "torchao"),
}

_registered: dict[Kind, dict[str, type]] = {"optimizer": {}, "schedule": {}}


def register_optimizer(name: str) -> Callable[[_Class], _Class]:
    """A class decorator that lets configs say `custom_optimizer { type: "name" }`."""
    if not isinstance(name, str):
        raise TypeError('register_optimizer takes the name first: @register_optimizer("Lion")')

    def decorate(cls: _Class) -> _Class:
        optim = importlib.import_module("torch.optim")
        if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
            raise TypeError(f"{cls!r} is not a subclass of torch.optim.Optimizer")
        if name in TORCH_OPTIMIZERS or hasattr(optim, name):
            raise ValueError(f"the name {name!r} is taken by torch.optim; choose another")
        register("optimizer", name, cls)
        return cls

    return decorate


def register(kind: Kind, name: str, cls: type) -> None:
    # The same class may come again: a reloaded module, or a notebook cell run twice.
    if (rival := _registered[kind].get(name)) and _origin(rival) != _origin(cls):
        raise ValueError(f"the {kind} name {name!r} is taken by {_origin(rival)}; choose another")
    point = _entry_points(kind).get(name) if kind == "optimizer" else None
    if point and point.module.partition(".")[0] != cls.__module__.partition(".")[0]:
        raise ValueError(f"the {kind} name {name!r} is taken by {point.value}; choose another")
    _registered[kind][name] = cls


def names(kind: Kind) -> list[str]:
    built_in = TORCH_OPTIMIZERS if kind == "optimizer" else ()
    return sorted({*built_in, *_registered[kind], *_entry_points(kind)})


def check_plugin(written: Section, kind: Kind, report: Report) -> None:
    """A custom optimizer or schedule, as far as it can be seen without importing it."""
    name, own_field = written["type"], _OWN_FIELD[kind]
    try:
        if own_field in parse_params(written["params"] or ""):
            help = f"write `{own_field}: ...` beside `type`"
            report.add("conflict", written.at("params"), f"`params` sets `{own_field}`", help)
    except ValueError as error:
        help = 'write Python literals only, such as "betas=(0.8, 0.95), eps=1e-6"'
        report.add("bad-params", written.at("params"), f"`params` {error}", help)
        written.damaged.add("params")
    is_torchs = kind == "optimizer" and name in TORCH_OPTIMIZERS
    if not written.has("type"):
        return
    if not written.lacks("library"):
        if not name.isidentifier():
            message = f"`type` is {quote(name)}, which is not the name of a class"
            report.add("bad-value", written.at("type"), message, "write that name alone")
    elif not is_torchs and name not in names(kind):
        message = f"no {kind} of `type` {quote(name)} is in sight"
        fixes = respell(written.at("type"), _nearest_names(kind, name))
        report.add("unseen-plugin", written.at("type"), message, _advise(kind, name), fixes)


def load(kind: Kind, name: str) -> Any:
    """The class of that name, imported if need be."""
    try:
        cls = _find(kind, name)
    except Exception as error:  # a plugin's module may raise anything
        message = f"the {kind} {quote(name)} does not load: {error}"
        raise config_error("bad-plugin", message, "mend or reinstall its package") from error
    if cls is None:
        raise config_error(
            "bad-plugin", f"no {kind} has the `type` {quote(name)}", _advise(kind, name)
        )
    return cls


def load_from_library(library: str, name: str) -> Any:
    path, package = LIBRARIES[library]
    try:
        module = importlib.import_module(path)
    except Exception as error:  # a library may raise anything
        message = f"`{library}` does not load: {error}"
        raise config_error("bad-plugin", message, f"run `pip install {package}`") from error
    base = importlib.import_module("torch.optim").Optimizer
    known = {n: c for n, c in vars(module).items() if isinstance(c, type) and issubclass(c, base)}
    if name not in known:
        near = nearest(name, known, most=3, cutoff=0.5)
        help = f"the nearest are {listing(near)}" if near else f"it has {listing(known, 20)}"
        raise config_error("bad-plugin", f"`{library}` has no optimizer {quote(name)}", help)
    return known[name]


def _nearest_names(kind: Kind, name: str) -> list[str]:
    return nearest(name.rpartition(".")[2], names(kind), most=3, cutoff=0.6)


def _advise(kind: Kind, name: str) -> str:
    how = f"yours must be {_HOW_TO_ADD[kind]} before the build"
    if kind == "optimizer":
        how += f", or add `library`: {listing(LIBRARIES)}"
    if "." in name or ":" in name:
        how = f"`type` is a name, never an import path; {how}"
    if near := _nearest_names(kind, name):
        return f"the nearest are {listing(near)}; {how}"
    return f"known are {listing(names(kind), 30)}; {how}"


def _find(kind: Kind, name: str) -> Any:
    if name in _registered[kind]:
        return _registered[kind][name]
    point = _entry_points(kind).get(name)
    if kind == "optimizer":
        optim = importlib.import_module("torch.optim")
        if name in optim.__all__ and name not in ("Optimizer", "lr_scheduler", "swa_utils"):
            if point:
                raise ValueError(f"both torch.optim and {point.value} claim the name {name!r}")
            return getattr(optim, name)
    return point.load() if point else None


def _entry_points(kind: Kind) -> dict[str, Any]:
    """Each rule with a plugin asks, so the installed packages are read at most once a second."""
    return _read_entry_points(kind, tuple(sys.path), int(time.monotonic()))


@lru_cache(maxsize=2)
def _read_entry_points(kind: Kind, path: tuple[str, ...], second: int) -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow, and needed only for a custom block

    return {point.name: point for point in entry_points(group=f"tzopt.{kind}s")}


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
