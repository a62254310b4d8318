"""The optimizers for tables. A test holds this table and the schema together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tzopt.catalog.optimizer import ANYWHERE, OptimizerSpec, Settings, Shape
from tzopt.diagnostics import Report, Section

# These shape the gradient or the first state, and never reach the formula.
_FIXED_AT_BUILD = ("gradient_clipping", "max_gradient", "initial_accumulator_value")


def is_row_state(name: str) -> bool:
    """Whether this state has a value for each row, not for each weight."""
    return name.startswith("row_")


@dataclass(frozen=True, kw_only=True)
class SparseSpec(OptimizerSpec):
    """Its update is the function of its name in `algorithms.rows`."""

    state: tuple[str, ...] = ()
    """In FBGEMM's order."""
    fused_on: tuple[str, ...] = ("cuda",)
    switches: Mapping[str, str] = field(
        default_factory=lambda: {"max_gradient": "gradient_clipping"}
    )
    counts_steps: bool = False
    has_trust_ratio: bool = False
    fuses_variable_batches: bool = False
    """Whether its kernel takes a batch size for each feature."""

    @property
    def is_row_wise(self) -> bool:
        """Whether one weight's update depends on the rest of its row."""
        return self.has_trust_ratio or any(map(is_row_state, self.state))

    def options(self, settings: Settings) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in _FIXED_AT_BUILD}

    def state_bytes(self, shape: Shape, itemsize: int, column_shards: int) -> int:
        rows, dim = shape
        widths = (column_shards if is_row_state(name) else dim for name in self.state)
        return rows * sum(widths) * max(itemsize, 4)

    def start_of(self, state: str, settings: Settings) -> float:
        return float(settings.get("initial_accumulator_value", 0)) if state == "sum" else 0.0

    def kernel_fault(self, settings: Settings, device: str) -> str | None:
        """What FBGEMM's kernel would get wrong."""
        return None


class _RowWiseAdagrad(SparseSpec):
    def kernel_fault(self, settings: Settings, device: str) -> str | None:
        decays = settings["weight_decay_mode"] != "NONE" and settings["weight_decay"]
        return "FBGEMM's CPU kernel drops `weight_decay`" if decays and device == "cpu" else None

    def switch_of(self, setting: str) -> str | None:
        return "weight_decay_mode" if setting == "weight_decay" else super().switch_of(setting)

    def decay_per_rate(self, settings: Settings) -> float:
        return settings["weight_decay"] if settings["weight_decay_mode"] == "DECOUPLE" else 0.0

    def check(self, written: Section, report: Report) -> None:
        super().check(written, report)
        if written["weight_decay"] and written.is_off("weight_decay_mode"):
            message = "`weight_decay` does nothing while `weight_decay_mode` is NONE"
            help = "add `weight_decay_mode: L2` or `DECOUPLE`"
            report.add("no-effect", written.at("weight_decay"), message, help)


class _LikeAdam(SparseSpec):
    def check(self, written: Section, report: Report) -> None:
        super().check(written, report)
        cancels = self.has_trust_ratio and _BY_ROW in self.state and written.is_off("weight_decay")
        for name in ("beta2", "eps"):
            if cancels and written[name] != written.defaults[name]:
                message = f"without `weight_decay`, each row's trust ratio cancels `{name}`"
                report.add("no-effect", written.at(name), message, "remove it")


def _like_adam(name: str, second_moment: str, has_trust_ratio: bool = False) -> SparseSpec:
    return _LikeAdam(
        class_path=f"{_TORCHREC}.{name}",
        state=("exp_avg", second_moment),
        counts_steps=True,
        has_trust_ratio=has_trust_ratio,
        decouples_decay=not has_trust_ratio,
        fuses_variable_batches=not has_trust_ratio and not is_row_state(second_moment),
    )


_TORCHREC = "torchrec.optim.optimizers"
_BY_ROW = "row_exp_avg_sq_by_column_shard"

SPARSE = {
    "sgd": SparseSpec(
        class_path=f"{_TORCHREC}.SGD", fused_on=ANYWHERE, fuses_variable_batches=True
    ),
    "adagrad": SparseSpec(class_path=f"{_TORCHREC}.Adagrad", state=("sum",), fused_on=ANYWHERE),
    "rowwise_adagrad": _RowWiseAdagrad(
        class_path="torchrec.optim.rowwise_adagrad.RowWiseAdagrad",
        state=("row_sum_by_column_shard",),
        fused_on=ANYWHERE,
        fuses_variable_batches=True,
    ),
    "adam": _like_adam("Adam", "exp_avg_sq"),
    "partial_rowwise_adam": _like_adam("PartialRowWiseAdam", _BY_ROW),
    "lamb": _like_adam("LAMB", "exp_avg_sq", has_trust_ratio=True),
    "partial_rowwise_lamb": _like_adam("PartialRowWiseLAMB", _BY_ROW, has_trust_ratio=True),
    "lars_sgd": SparseSpec(
        class_path=f"{_TORCHREC}.LarsSGD",
        state=("momentum_buffer",),
        fused_on=(),  # FBGEMM has a kernel, but TorchRec fails on its state while sharding
        has_trust_ratio=True,
    ),
    "adadelta": SparseSpec(class_path=None, state=("square_avg", "acc_delta"), fused_on=()),
    "rmsprop": SparseSpec(class_path=None, state=("square_avg",), fused_on=()),
    "ftrl": SparseSpec(class_path=None, state=("sum", "linear"), fused_on=()),
}
