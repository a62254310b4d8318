"""`BaseLR`, which custom schedules subclass, and the ways between a scheduler and a curve."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tzopt.catalog import registry
from tzopt.catalog.curves import Curve
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import config_error, quote
from tzopt.diagnostics.report import blaming
from tzopt.literals import parse_params
from tzopt.model.param_groups import set_option


class BaseLR(LRScheduler):
    """A scheduler that configs can name. A subclass is registered by being defined.

    >>> class HalvingLR(BaseLR):
    ...     def _get_lr(self):
    ...         return [lr / 2**self.last_epoch for lr in self.base_lrs]
    >>> BaseLR.create_class("HalvingLR") is HalvingLR
    True
    """

    __slots__ = ("_restore_options",)  # and so no part of `state_dict()`
    _restore_options: Callable[[Optimizer], None]
    """Set by `tzopt.create_scheduler`, under which the config's settings outlast a load."""

    def __init_subclass__(cls, is_abstract: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not (is_abstract or cls.__name__.startswith("_")):
            registry.register("schedule", cls.__name__, cls)

    def __init__(self, optimizer: Optimizer, by_epoch: bool = False) -> None:
        self._by_epoch = by_epoch
        super().__init__(optimizer)

    @classmethod
    def create_class(cls, name: str) -> type[BaseLR]:
        """The subclass of that name."""
        found: type[BaseLR] = registry.load("schedule", name)
        return found

    @property
    def by_epoch(self) -> bool:
        """Whether to step it after each epoch, rather than after each update."""
        return self._by_epoch

    def _get_lr(self) -> list[float]:
        """Each group's rate, from `self.base_lrs` and the step, `self.last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must implement _get_lr()")

    def get_lr(self) -> list[Any]:
        """A group whose rate was 0 is frozen, and stays so."""
        rates = zip(self.base_lrs, self._get_lr(), strict=True)
        return [rate if base else base for base, rate in rates]

    def set_step(self, step: int) -> None:
        """Move to where `step` calls of `step()` would have led."""
        self.last_epoch, self._step_count = step, step + 1
        self._last_lr = self.get_lr()
        self._write_rates()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this gives the optimizer its rates too, so the next update is right."""
        if len(state_dict.get("base_lrs", self.base_lrs)) != len(self.optimizer.param_groups):
            raise ValueError("the saved scheduler had another number of parameter groups")
        if hasattr(self, "_restore_options"):
            configured = {"base_lrs": self.base_lrs, "_by_epoch": self._by_epoch}
            super().load_state_dict(state_dict | configured)
            self._restore_options(self.optimizer)
            self.set_step(self.last_epoch)
        else:
            super().load_state_dict(state_dict)
            self._write_rates()

    def _write_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            set_option(group, "lr", rate)


def plugin_scheduler(name: str, params: str, optimizer: Optimizer, by_epoch: bool) -> BaseLR:
    cls = BaseLR.create_class(name)
    if not (isinstance(cls, type) and issubclass(cls, BaseLR)):
        message = f"the schedule {quote(name)} is not a subclass of `tzopt.BaseLR`"
        raise config_error("bad-plugin", message, "mend its entry point")
    try:
        return cls(optimizer, **parse_params(params), **({"by_epoch": True} if by_epoch else {}))
    except (TypeError, ValueError) as error:
        message = f"the schedule `{cls.__name__}` refuses its `params`: {error}"
        raise config_error("bad-plugin", message, "check them against the class") from error


class PluginCurve:
    """A plugin's scheduler as a function of the step, so that another clock can drive it."""

    def __init__(self, name: str, params: str, lr: float, by_epoch: bool) -> None:
        scratch = torch.optim.SGD([torch.zeros(())], lr=lr)
        self._scheduler = plugin_scheduler(name, params, scratch, by_epoch)
        self.by_epoch = self._scheduler.by_epoch

    def __call__(self, t: int) -> float:
        if t != self._scheduler.last_epoch:
            self._scheduler.set_step(t)
        return float(self._scheduler.get_last_lr()[0])


class CurveLR(BaseLR, is_abstract=True):
    """A built-in schedule as a scheduler: each group follows the curve from its own rate."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        self._schedule = schedule
        self._curves: dict[float, Curve] = {}
        super().__init__(optimizer, schedule.by_epoch)

    def _get_lr(self) -> list[float]:
        rates = [float(lr) for lr in self.base_lrs]
        for lr in set(rates) - self._curves.keys():
            self._curves[lr] = self._schedule.curve(lr)
        return [self._curves[lr](self.last_epoch) for lr in rates]

    def state_dict(self) -> dict[str, Any]:
        """Only plain values: the step and the rates. The settings are the config's to give."""
        left_out = ("_schedule", "_curves", "_by_epoch")
        return {key: value for key, value in super().state_dict().items() if key not in left_out}


def scheduler_for(schedule: Schedule, optimizer: Optimizer) -> BaseLR:
    """A plugin's own scheduler, or for such as `linear_decay` a `LinearDecayLR`."""
    written = schedule.written
    if written.has("type"):
        with blaming(written.span):
            params = written["params"] or ""
            return plugin_scheduler(written["type"], params, optimizer, schedule.by_epoch)
    cls = registry.load("schedule", f"{schedule.kind.title().replace('_', '')}LR")
    scheduler: CurveLR = cls.__new__(cls)  # its constructor takes fields, and checks them again
    CurveLR.__init__(scheduler, optimizer, schedule)
    return scheduler
