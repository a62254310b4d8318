"""A config compiler for PyTorch and TorchRec optimizers.

Names are imported when first used, so that reading and checking a config never loads torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from tzopt.catalog.registry import register_optimizer as register_optimizer
    from tzopt.checkpoint.api import import_checkpoint as import_checkpoint
    from tzopt.checkpoint.api import load_checkpoint as load_checkpoint
    from tzopt.checkpoint.api import save_checkpoint as save_checkpoint
    from tzopt.compiler import attach as attach
    from tzopt.compiler import build as build
    from tzopt.diagnostics import ConfigError as ConfigError
    from tzopt.diagnostics import ConfigWarning as ConfigWarning
    from tzopt.diagnostics import Diagnostic as Diagnostic
    from tzopt.dispatcher.optimizers import create_dense_optimizer as create_dense_optimizer
    from tzopt.dispatcher.optimizers import create_sparse_optimizer as create_sparse_optimizer
    from tzopt.dispatcher.schedulers import create_scheduler as create_scheduler
    from tzopt.hosts.lightning import LightningCallback as LightningCallback
    from tzopt.hosts.trainer import Trainer as Trainer
    from tzopt.hosts.trainer import TrainerMixin as TrainerMixin
    from tzopt.hosts.trainer_callback import TrainerCallback as TrainerCallback
    from tzopt.lr_scheduler import BaseLR as BaseLR
    from tzopt.optimizer import Optimizer as Optimizer
    from tzopt.plan.plan import Plan as Plan
    from tzopt.protos.train_pb2 import TrainConfig as TrainConfig
    from tzopt.resolve.read import check as check
    from tzopt.resolve.read import load as load
    from tzopt.resolve.read import loads as loads
    from tzopt.resolve.show import show as show
    from tzopt.snapshot import CheckpointError as CheckpointError
    from tzopt.tables.detach import detach as detach

_EXPORTS = {
    "catalog.registry": ("register_optimizer",),
    "checkpoint.api": ("import_checkpoint", "load_checkpoint", "save_checkpoint"),
    "compiler": ("attach", "build"),
    "diagnostics": ("ConfigError", "ConfigWarning", "Diagnostic"),
    "dispatcher.optimizers": ("create_dense_optimizer", "create_sparse_optimizer"),
    "dispatcher.schedulers": ("create_scheduler",),
    "lr_scheduler": ("BaseLR",),
    "optimizer": ("Optimizer",),
    "plan.plan": ("Plan",),
    "protos.train_pb2": ("TrainConfig",),
    "resolve.read": ("check", "load", "loads"),
    "resolve.show": ("show",),
    "snapshot": ("CheckpointError",),
    "tables.detach": ("detach",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)
# Not in __all__, since each needs its host installed.
_HOMES |= {"LightningCallback": "hosts.lightning", "TrainerCallback": "hosts.trainer_callback"}
_HOMES |= dict.fromkeys(("Trainer", "TrainerMixin"), "hosts.trainer")


def __getattr__(name: str) -> Any:
    if name in ("lr_scheduler", "optimizer_builder"):
        return importlib.import_module(f"tzopt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tzopt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tzopt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
