"""Schedules as torch `LRScheduler`s, with TorchEasyRec's names and arguments.

`build` has no need of these. They serve `create_scheduler`, and `BaseLR` is the base of plugins.
"""

from __future__ import annotations

from inspect import Parameter, Signature
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tzopt import registry
from tzopt.config import schema
from tzopt.config.checks.schedules import Run, check_schedule
from tzopt.config.diagnostics import ConfigError
from tzopt.config.read import recheck_part
from tzopt.plan.schedule import Curve, fit_schedule, load_plugin
from tzopt.protos.schedule_pb2 import Phase


class BaseLR(LRScheduler):
    """A scheduler that configs can name. A subclass is registered by being defined.

    >>> class HalvingLR(BaseLR):
    ...     def _get_lr(self):
    ...         return [lr / 2**self.last_epoch for lr in self.base_lrs]
    >>> BaseLR.create_class("HalvingLR") is HalvingLR
    True
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__name__.startswith("_"):
            registry.register("schedule", cls.__name__, cls)

    def __init__(self, optimizer: Optimizer, by_epoch: bool = False) -> None:
        self._by_epoch = by_epoch
        super().__init__(optimizer)

    @classmethod
    def create_class(cls, name: str) -> type[BaseLR]:
        """The subclass of that name."""
        found: type[BaseLR] = load_plugin("schedule", name)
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
        if len(state_dict["base_lrs"]) != len(self.optimizer.param_groups):
            raise ValueError("the saved scheduler had another number of parameter groups")
        super().load_state_dict(state_dict)
        self._write_rates()

    def _write_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    @classmethod
    def _from_params(cls, optimizer: Optimizer, by_epoch: bool, params: dict[str, Any]) -> BaseLR:
        try:
            return cls(optimizer, **params, **({"by_epoch": True} if by_epoch else {}))
        except (TypeError, ValueError) as error:
            message = f"the schedule `{cls.__name__}` refuses its `params`: {error}"
            raise ConfigError(message) from error

    @classmethod
    def _as_curve(cls, lr: float, by_epoch: bool, params: dict[str, Any]) -> Curve:
        stand_in = torch.optim.SGD([torch.zeros(())], lr=lr)
        return _PluginCurve(cls._from_params(stand_in, by_epoch, params))


class _PluginCurve:
    """A plugin's scheduler as a function of the step, so that another clock can drive it."""

    def __init__(self, scheduler: BaseLR) -> None:
        self._scheduler, self.by_epoch = scheduler, scheduler.by_epoch

    def __call__(self, t: int) -> float:
        if t != self._scheduler.last_epoch:
            self._scheduler.set_step(t)
        return float(self._scheduler.get_last_lr()[0])


class _SchemaLR(BaseLR):
    """A built-in schedule. Its arguments are the fields of the message that has its name.

    TorchEasyRec's fields may be given by position. `num_steps` is the number of times that the
    scheduler will be stepped; `warmup_ratio` and a left-out span need it.
    """

    _positional: ClassVar[tuple[str, ...]] = ()
    _field: ClassVar[schema.Field]
    _arguments: ClassVar[Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "_field"):  # a user's subclass of a built-in one
            return
        fields: Any = Phase.DESCRIPTOR.oneofs_by_name["learning_rate"].fields
        cls._field = next(field for field in fields if field.message_type.name == cls.__name__)
        names = [field.name for field in cls._field.message_type.fields]
        cls._arguments = Signature(
            [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=None) for n in cls._positional]
            + [
                Parameter(name, Parameter.KEYWORD_ONLY, default=None)
                for name in names
                if name not in cls._positional
            ]
        )

    def __init__(
        self, optimizer: Optimizer, *args: Any, num_steps: int | None = None, **fields: Any
    ) -> None:
        given = self._arguments.bind(*args, **fields).arguments
        message: Any = {key: value for key, value in given.items() if value is not None}
        owner = recheck_part(
            Phase(**{self._field.name: message}),
            Phase(),
            lambda node, report: check_schedule(
                node.children["learning_rate"][0], None, Run(), report
            ),
        )
        schedule = fit_schedule(owner, num_steps, num_steps)
        assert schedule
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


_WARMUP = ("warmup_learning_rate", "warmup_size")


class ConstantLR(_SchemaLR):
    """Keeps the rate, after an optional warmup."""

    def __init__(self, optimizer: Optimizer, *, num_steps: int | None = None, **fields: Any):
        # With nothing to do, TorchEasyRec's asks to be stepped only once an epoch.
        super().__init__(optimizer, num_steps=num_steps, **(fields or {"by_epoch": True}))


class ExponentialDecayLR(_SchemaLR):
    """Multiplies the rate by `decay_factor` in each `decay_size`."""

    _positional = (
        "decay_size",
        "decay_factor",
        "staircase",
        *_WARMUP,
        "min_learning_rate",
        "by_epoch",
    )


class ManualStepLR(_SchemaLR):
    """Changes to each of `learning_rates` after each of `schedule_sizes`."""

    _positional = ("schedule_sizes", "learning_rates", "warmup", "by_epoch")


class CosineAnnealingLR(_SchemaLR):
    """Falls along half a cosine in `T_max`."""

    _positional = ("T_max", "min_learning_rate", *_WARMUP, "by_epoch")


class CosineAnnealingWarmRestartsLR(_SchemaLR):
    """Falls along half a cosine in each period."""

    _positional = ("T_0", "T_mult", "min_learning_rate", *_WARMUP, "by_epoch")


class LinearDecayLR(_SchemaLR):
    """Falls along a straight line in `decay_size`."""


class PolynomialDecayLR(_SchemaLR):
    """Falls along a polynomial in `decay_size`."""


class InverseSqrtLR(_SchemaLR):
    """Falls with the square root of the step, after a warmup."""


class PiecewiseConstantLR(_SchemaLR):
    """Changes the rate at each of `boundaries`."""


class JoinedLR(_SchemaLR):
    """Runs `phases` in turn."""
