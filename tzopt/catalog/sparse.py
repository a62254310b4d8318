"""The optimizers for tables. A test holds this table and the schema together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tzopt.catalog.optimizer import ANYWHERE, OptimizerSpec, Settings, Shape
from tzopt.diagnostics import Report, Section

# These shape the gradient or the first state, and never reach the formula.
_FIXED_AT_BUILD = ("gradient_clipping", "max_gradient", "initial_accumulator_value")


def is_row_state(name: str) -> bool:
    """Whether this state has a value for each row, not for each weight."""
    return name.startswith("row_")


class SparseSpec(OptimizerSpec):
    """Its update is the function of its name in `algorithms.rows`."""

    switches: Mapping[str, str] = {"max_gradient": "gradient_clipping"}
    counts_steps = False
    has_trust_ratio = False
    fuses_variable_batches = False
    """Whether its kernel takes a batch size for each feature."""

    def __init__(self, class_path: str | None, *state: str, **traits: Any) -> None:
        super().__init__(class_path, **traits)
        self.state = state
        """In FBGEMM's order."""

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


class _Adam(SparseSpec):
    fused_on = ("cuda",)
    counts_steps = True
    decouples_decay = True


class _LAMB(SparseSpec):
    fused_on = ("cuda",)
    counts_steps = True
    has_trust_ratio = True

    def check(self, written: Section, report: Report) -> None:
        super().check(written, report)
        cancels = _BY_ROW in self.state and written.is_off("weight_decay")
        for name in ("beta2", "eps"):
            if cancels and written[name] != written.defaults[name]:
                message = f"without `weight_decay`, each row's trust ratio cancels `{name}`"
                report.add("no-effect", written.at(name), message, "remove it")


_TORCHREC = "torchrec.optim.optimizers"
_BY_ROW = "row_exp_avg_sq_by_column_shard"

SPARSE = {
    "sgd": SparseSpec(f"{_TORCHREC}.SGD", fused_on=ANYWHERE, fuses_variable_batches=True),
    "adagrad": SparseSpec(f"{_TORCHREC}.Adagrad", "sum", fused_on=ANYWHERE),
    "rowwise_adagrad": _RowWiseAdagrad(
        "torchrec.optim.rowwise_adagrad.RowWiseAdagrad",
        "row_sum_by_column_shard",
        fused_on=ANYWHERE,
        fuses_variable_batches=True,
    ),
    "adam": _Adam(f"{_TORCHREC}.Adam", "exp_avg", "exp_avg_sq", fuses_variable_batches=True),
    "partial_rowwise_adam": _Adam(f"{_TORCHREC}.PartialRowWiseAdam", "exp_avg", _BY_ROW),
    "lamb": _LAMB(f"{_TORCHREC}.LAMB", "exp_avg", "exp_avg_sq"),
    "partial_rowwise_lamb": _LAMB(f"{_TORCHREC}.PartialRowWiseLAMB", "exp_avg", _BY_ROW),
    # FBGEMM has a kernel for it, but TorchRec fails on its state while sharding.
    "lars_sgd": SparseSpec(f"{_TORCHREC}.LarsSGD", "momentum_buffer", has_trust_ratio=True),
    "adadelta": SparseSpec(None, "square_avg", "acc_delta"),
    "rmsprop": SparseSpec(None, "square_avg"),
    "ftrl": SparseSpec(None, "sum", "linear"),
}
