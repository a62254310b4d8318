"""Schedules as torch `LRScheduler`s, with TorchEasyRec's names and arguments.

`build` has no need of these. They serve `create_scheduler`, and `BaseLR` is the base of plugins.
Each schedule has a class with its message's name, such as `LinearDecayLR`. Only TorchEasyRec's
are written out, for the order of their arguments.
"""

from __future__ import annotations

from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, ClassVar

from torch.optim import Optimizer

from tzopt.plugins.schedules import BaseLR as BaseLR
from tzopt.plugins.schedules import CurveLR
from tzopt.protos.schedule_pb2 import Phase
from tzopt.resolve.messages import checked_schedule
from tzopt.resolve.reference import comment
from tzopt.syntax import schema

# By the name of the message. A plugin has its own class, and a plateau needs `build`'s reports.
_FIELDS: dict[str, schema.Field] = {
    field.message_type.name: field
    for field in Phase.DESCRIPTOR.oneofs_by_name["learning_rate"].fields
    if field.message_type and field.message_type.name not in ("CustomLR", "PlateauLR")
}


class _SchemaLR(CurveLR):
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
        cls._field = _FIELDS[cls.__name__]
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
        phase = Phase(**{self._field.name: message})
        super().__init__(optimizer, checked_schedule(phase, num_steps))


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


def _scheduler_class(name: str) -> type:
    return type(name, (_SchemaLR,), {"__doc__": comment(_FIELDS[name].full_name)})


globals().update({name: _scheduler_class(name) for name in _FIELDS if name not in globals()})

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[_SchemaLR]: ...
