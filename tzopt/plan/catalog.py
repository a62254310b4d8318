"""Every built-in optimizer, as data. A test holds this table and the schema together."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

Shape = tuple[int, ...]
Settings = Mapping[str, Any]
StateShapes = Callable[[Settings, Shape], dict[str, Shape]]


@dataclass(frozen=True)
class Dense:
    """An optimizer for dense parameters."""

    class_path: str
    state: StateShapes
    """The tensors that it keeps for one parameter, other than the step count."""
    step_bytes: int = 4
    state_is_fp32: bool = False
    """Whether half-precision weights get fp32 state."""
    fused_on: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sparse:
    """An optimizer for rows. Its update is the function of its name in `algorithms.rows`."""

    class_path: str | None
    state: tuple[str, ...] = ()
    """In FBGEMM's order. One that starts with `row_` has a value for each row, not each weight."""
    fused_on: tuple[str, ...] = ("cuda",)
    counts_steps: bool = False
    has_trust_ratio: bool = False

    @property
    def is_row_wise(self) -> bool:
        """Whether one weight's update depends on the rest of its row."""
        return self.has_trust_ratio or any(map(is_row_state, self.state))


def is_row_state(name: str) -> bool:
    return name.startswith("row_")


def _like_weight(*names: str, **if_set: str) -> StateShapes:
    """State of the weight's shape: `names` always, the others where the given setting is on."""
    return partial(_shaped, names, if_set)


def _shaped(
    names: tuple[str, ...], if_set: dict[str, str], settings: Settings, shape: Shape
) -> dict[str, Shape]:
    return dict.fromkeys(
        [*names, *(n for n, setting in if_set.items() if settings[setting])], shape
    )


def _adafactor_state(settings: Settings, shape: Shape) -> dict[str, Shape]:
    state = {"exp_avg": shape} if "beta1" in settings else {}
    if len(shape) < 2:
        return state | {"exp_avg_sq": shape}
    return state | {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}


_ANYWHERE = ("cpu", "cuda")
_ADAM_STATE = _like_weight("exp_avg", "exp_avg_sq", max_exp_avg_sq="amsgrad")

DENSE = {
    "sgd": Dense(
        "torch.optim.SGD", _like_weight(momentum_buffer="momentum"), 0, fused_on=_ANYWHERE
    ),
    "adagrad": Dense("torch.optim.Adagrad", _like_weight("sum"), fused_on=("cpu",)),
    "adam": Dense("torch.optim.Adam", _ADAM_STATE, fused_on=_ANYWHERE),
    "adamw": Dense("torch.optim.AdamW", _ADAM_STATE, fused_on=_ANYWHERE),
    "adadelta": Dense("torch.optim.Adadelta", _like_weight("square_avg", "acc_delta")),
    "rmsprop": Dense("torch.optim.RMSprop", _like_weight("square_avg")),
    "adabelief": Dense(
        "tzopt.algorithms.adabelief.AdaBelief", _like_weight("exp_avg", "exp_avg_var"), 8, True
    ),
    "adafactor": Dense("tzopt.algorithms.adafactor.Adafactor", _adafactor_state, 8, True),
}

_TORCHREC = "torchrec.optim.optimizers"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ROW_MOMENTS = ("exp_avg", "row_exp_avg_sq_by_column_shard")

SPARSE = {
    "sgd": Sparse(f"{_TORCHREC}.SGD", fused_on=_ANYWHERE),
    "adagrad": Sparse(f"{_TORCHREC}.Adagrad", ("sum",), _ANYWHERE),
    "rowwise_adagrad": Sparse(
        "torchrec.optim.rowwise_adagrad.RowWiseAdagrad", ("row_sum_by_column_shard",), _ANYWHERE
    ),
    "adam": Sparse(f"{_TORCHREC}.Adam", _MOMENTS, counts_steps=True),
    "partial_rowwise_adam": Sparse(
        f"{_TORCHREC}.PartialRowWiseAdam", _ROW_MOMENTS, counts_steps=True
    ),
    "lamb": Sparse(f"{_TORCHREC}.LAMB", _MOMENTS, counts_steps=True, has_trust_ratio=True),
    "partial_rowwise_lamb": Sparse(
        f"{_TORCHREC}.PartialRowWiseLAMB", _ROW_MOMENTS, counts_steps=True, has_trust_ratio=True
    ),
    # FBGEMM has a LARS kernel, but TorchRec fails on its state while sharding.
    "lars_sgd": Sparse(f"{_TORCHREC}.LarsSGD", ("momentum_buffer",), (), has_trust_ratio=True),
    "adadelta": Sparse(None, ("square_avg", "acc_delta"), ()),
    "rmsprop": Sparse(None, ("square_avg",), ()),
}


def dense_state_bytes(name: str, settings: Settings, shape: Shape, itemsize: int) -> int:
    entry = DENSE[name]
    values = sum(map(math.prod, entry.state(settings, shape).values()))
    return entry.step_bytes + values * (max(itemsize, 4) if entry.state_is_fp32 else itemsize)


def sparse_state_bytes(name: str, shape: Shape, itemsize: int, column_shards: int) -> int:
    rows, dim = shape
    widths = (column_shards if is_row_state(state) else dim for state in SPARSE[name].state)
    return rows * sum(widths) * max(itemsize, 4)
