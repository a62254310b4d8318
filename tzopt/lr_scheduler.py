"""Schedules as torch `LRScheduler`s, with TorchEasyRec's names and arguments.

`build` has no need of these. They serve `create_scheduler`, and `BaseLR` is the base of plugins.
Each schedule has a class with its message's name, such as `LinearDecayLR`.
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

# TorchEasyRec's arguments, in its order.
_WARMUP = ("warmup_learning_rate", "warmup_size")
_POSITIONAL = {
    "ExponentialDecayLR": (
        *("decay_size", "decay_factor", "staircase"),
        *(*_WARMUP, "min_learning_rate", "by_epoch"),
    ),
    "ManualStepLR": ("schedule_sizes", "learning_rates", "warmup", "by_epoch"),
    "CosineAnnealingLR": ("T_max", "min_learning_rate", *_WARMUP, "by_epoch"),
    "CosineAnnealingWarmRestartsLR": ("T_0", "T_mult", "min_learning_rate", *_WARMUP, "by_epoch"),
}


class _SchemaLR(CurveLR):
    """A built-in schedule. Its arguments are the fields of the message that has its name.

    TorchEasyRec's fields may be given by position. `num_steps` is the number of times that the
    scheduler will be stepped; `warmup_ratio` and a left-out span need it.
    """

    _field: ClassVar[schema.Field]

    def __init__(
        self, optimizer: Optimizer, *args: Any, num_steps: int | None = None, **fields: Any
    ) -> None:
        kind = self._field.message_type
        positional = _POSITIONAL.get(kind.name, ())
        others = [field.name for field in kind.fields if field.name not in positional]
        signature = Signature(
            [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in positional]
            + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in others]
        )
        given = signature.bind(*args, **fields).arguments
        message: Any = {key: value for key, value in given.items() if value is not None}
        phase = Phase(**{self._field.name: message})
        super().__init__(optimizer, checked_schedule(phase, num_steps))


class ConstantLR(_SchemaLR):
    """Keeps the rate, after an optional warmup."""

    _field = _FIELDS["ConstantLR"]

    def __init__(self, optimizer: Optimizer, *, num_steps: int | None = None, **fields: Any):
        # With nothing to do, TorchEasyRec's asks to be stepped only once an epoch.
        super().__init__(optimizer, num_steps=num_steps, **(fields or {"by_epoch": True}))


globals().update(
    (name, type(name, (_SchemaLR,), {"_field": field, "__doc__": comment(field.full_name)}))
    for name, field in _FIELDS.items()
    if name != "ConstantLR"
)

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[_SchemaLR]: ...
