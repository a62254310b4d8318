"""The optimizers for dense parameters. A test holds this table and the schema together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tzopt.catalog import registry
from tzopt.catalog.choices import HalfPrecision
from tzopt.catalog.curves import ScheduleSpec
from tzopt.catalog.matrices import neurons_shape
from tzopt.catalog.optimizer import ANYWHERE, OptimizerSpec, Settings, Shape
from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section
from tzopt.literals import parse_params

Formula = Literal["elementwise", "whole tensors"]

HALVES = ("torch.bfloat16", "torch.float16")
MUON_EXTRAS = (
    *("row_blocks", "full_precision", "equalize_rows", "polar_express", "renormalize"),
    *("neuron_beta2", "cautious_decay", "adjust_decay"),
)
"""The settings that torch's Muon lacks."""


class DenseSpec(OptimizerSpec):
    moments: tuple[str, ...] = ()
    """Its state, each of the weight's shape."""
    optional_moments: Mapping[str, str] = {}
    """More of them, each with the setting that turns it on."""
    state_settings: tuple[str, ...] = ()
    """Other settings that change what state it keeps."""
    step_bytes = 4
    fuses_dtensors = False
    takes_only_matrices = False
    takes_complex = True
    formula: Formula | None = None
    """What its update looks at, if that is one of ours, which `compile` applies to."""

    def for_values(self, values: Sequence[tuple[str, Any]]) -> DenseSpec:
        """The spec under these settings, where one of them chooses another class."""
        return self

    def keeps_state_for(self, setting: str) -> bool:
        return setting in (*self.state_settings, *self.optional_moments.values())

    def options(self, settings: Settings) -> dict[str, Any]:
        options = dict(settings)
        if {"beta1", "beta2"} <= options.keys():
            return {"betas": (options.pop("beta1"), options.pop("beta2")), **options}
        return options

    def from_options(self, options: Mapping[str, Any], known: Settings) -> dict[str, Any]:
        """The options of a caller's group, by the schema's names."""
        settings = dict(options)
        if "betas" in settings and "beta2" in known:
            settings["beta1"], settings["beta2"] = settings.pop("betas")
        return settings

    def arguments(self, lr: float, settings: Settings) -> dict[str, Any]:
        """For its class, in a trainer that sets the rate itself."""
        return {"lr": lr, **self.options(settings)}

    def state(self, settings: Settings, shape: Shape) -> dict[str, Shape]:
        """The tensors that it keeps for one parameter, other than the step count."""
        optional = [name for name, switch in self.optional_moments.items() if settings.get(switch)]
        return dict.fromkeys([*self.moments, *optional], shape)

    def state_keys(self, settings: Settings, shape: Shape) -> list[str]:
        """What decides whether another run's state fits."""
        return sorted(self.state(settings, shape))

    def state_dtype(self, weights: str, half_precision: HalfPrecision) -> str:
        """Our own formulas keep fp32 state for half-precision weights."""
        is_widened = half_precision is HalfPrecision.MASTER_WEIGHTS or bool(self.formula)
        if half_precision is HalfPrecision.STOCHASTIC and weights == "torch.float16":
            is_widened = True  # squared gradients are out of its range
        return "torch.float32" if is_widened and weights in HALVES else weights

    def state_bytes(self, settings: Settings, shape: Shape, itemsize: int) -> int:
        values = sum(map(math.prod, self.state(settings, shape).values()))
        return self.step_bytes + values * itemsize

    def starts_lazily(self, settings: Settings) -> bool:
        """Whether only the class's own first step can make its state."""
        return self.is_plugin

    def may_fuse(self, settings: Settings) -> bool:
        return True


class _Ours(DenseSpec):
    """One of `tzopt.algorithms`."""

    formula: Formula = "elementwise"
    step_bytes = 8

    def __init__(self, path: str, *moments: str, **traits: Any) -> None:
        super().__init__(f"tzopt.algorithms.{path}", moments=moments, **traits)


class _SGD(DenseSpec):
    optional_moments: Mapping[str, str] = {"momentum_buffer": "momentum"}
    state_settings = ("dampening",)
    step_bytes = 0

    def starts_lazily(self, settings: Settings) -> bool:
        # A dampened momentum does not start from zeros, and a scheduler may turn a momentum on.
        return bool(settings["dampening"] or not settings["momentum"])

    def may_fuse(self, settings: Settings) -> bool:
        # The kernel wants a momentum for every parameter or for none, which a lazy start breaks.
        return not settings["dampening"]

    def decay_per_rate(self, settings: Settings) -> float:
        momentum = settings["momentum"]
        return float(settings["weight_decay"] / (1 - momentum)) if momentum < 1 else 0.0

    def check(self, written: Section, report: Report) -> None:
        if written["dampening"] and written.is_off("momentum"):
            message = "`dampening` does nothing without `momentum`"
            help = "set `momentum` above 0, or remove it"
            report.add("no-effect", written.at("dampening"), message, help)
        if written["nesterov"] and written.is_off("momentum"):
            message, help = "`nesterov` needs `momentum` above 0", "raise it, or remove `nesterov`"
            report.add("conflict", written.at("momentum"), message, help)
        if written["nesterov"] and written["dampening"]:
            message = "`nesterov` excludes `dampening`"
            report.add("conflict", written.at("dampening"), message, "keep one")


class _Adam(DenseSpec):
    moments = ("exp_avg", "exp_avg_sq")
    optional_moments: Mapping[str, str] = {"max_exp_avg_sq": "amsgrad"}
    extras = ("eps_style",)

    def options(self, settings: Settings) -> dict[str, Any]:
        left_out = ("eps_style", "fused") if "eps_style" in settings else ()
        return super().options({name: v for name, v in settings.items() if name not in left_out})

    def check(self, written: Section, report: Report) -> None:
        if written["eps_style"] == "TENSORFLOW" and written["fused"]:
            message = "torch's fused kernel has only the `eps_style` TORCH"
            report.add("conflict", written.at("fused"), message, "remove `fused`")


class _TorchAdam(_Adam):
    def __init__(self, name: str, **traits: Any) -> None:
        super().__init__(f"torch.optim.{name}", fused_on=ANYWHERE, fuses_dtensors=True, **traits)
        path = f"tzopt.algorithms.tensorflow_adam.TensorFlow{name}"
        self._tensorflows = _Adam(path, formula="elementwise", step_bytes=8, **traits)

    def for_values(self, values: Sequence[tuple[str, Any]]) -> DenseSpec:
        return self._tensorflows if ("eps_style", "TENSORFLOW") in values else self


class _LARS(_Ours):
    def check(self, written: Section, report: Report) -> None:
        is_plain = written.is_off("weight_decay") and written.is_off("always_adapt")
        if is_plain and written.lacks("weight_decay") and written["eta"] != written.defaults["eta"]:
            message = "`eta` does nothing, since without `weight_decay` there is no trust ratio"
            report.add("no-effect", written.at("eta"), message, "add that, or `always_adapt: true`")


class _Muon(_Ours):
    formula = "whole tensors"
    extras = MUON_EXTRAS
    state_settings = ("neuron_beta2",)
    decouples_decay = True
    takes_only_matrices = True
    takes_complex = False

    def state(self, settings: Settings, shape: Shape) -> dict[str, Shape]:
        state = super().state(settings, shape)
        if settings.get("neuron_beta2") is not None and len(shape) >= 2:
            state["neuron_avg_sq"] = neurons_shape(shape, settings)
        return state

    def state_keys(self, settings: Settings, shape: Shape) -> list[str]:
        keys, blocks = super().state_keys(settings, shape), list(settings.get("row_blocks", ()))
        return [*keys, f"by row_blocks {blocks}"] if blocks and "neuron_avg_sq" in keys else keys

    def check(self, written: Section, report: Report) -> None:
        if written.has("row_blocks") and len(written["row_blocks"]) == 1:
            message = "one block is the whole matrix"
            help = "give each block's share, as `[2, 1, 1]`"
            report.add("no-effect", written.at("row_blocks"), message, help)
        if written["polar_express"] and written["ns_steps"] > 5:
            message = "`polar_express` has coefficients for only 5 iterations"
            report.add("conflict", written.at("ns_steps"), message, "lower `ns_steps`")
        for name in ("cautious_decay", "adjust_decay"):
            if written[name] and written.lacks("weight_decay"):
                message = f"`{name}` does nothing without `weight_decay`"
                report.add("no-effect", written.at(name), message, "add that, or remove it")


class RelativeStep(ScheduleSpec, kind="relative_step"):
    """Adafactor's own rate."""

    def rate(self, t: float, lr: float, warmup_init: bool) -> float:
        step = t + 1
        return min(1e-6 * step if warmup_init else 1e-2, 1 / math.sqrt(step))

    def own_rates(self, fields: Mapping[str, Any]) -> Sequence[float]:
        return ()


class _Adafactor(_Ours):
    formula = "whole tensors"
    switches: Mapping[str, str] = {"eps2": "scale_parameter"}
    state_settings = ("beta1",)
    decouples_decay = True
    takes_complex = False

    def own_schedule(self, settings: Settings) -> Schedule | None:
        if not settings["relative_step"]:
            return None
        return Schedule("relative_step", (("warmup_init", settings["warmup_init"]),))

    def options(self, settings: Settings) -> dict[str, Any]:
        # The clock gives the relative step as `lr`. The class would count for each parameter.
        return {**settings, "relative_step": False, "warmup_init": False}

    def arguments(self, lr: float, settings: Settings) -> dict[str, Any]:
        return dict(settings) if settings["relative_step"] else {"lr": lr, **settings}

    def state(self, settings: Settings, shape: Shape) -> dict[str, Shape]:
        state = {} if settings.get("beta1") is None else {"exp_avg": shape}
        if len(shape) < 2:
            return state | {"exp_avg_sq": shape}
        return state | {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}

    def check(self, written: Section, report: Report) -> None:
        super().check(written, report)
        if written["relative_step"] and written.has("lr"):
            message = "`relative_step` sets the rate itself, so `lr` would be ignored"
            report.add("conflict", written.at("lr"), message, "keep one; `lr_scale` scales a curve")
        if written["warmup_init"] and written.is_off("relative_step"):
            message = "`warmup_init` needs `relative_step: true`"
            help = "add that, or warm up with a schedule's `warmup_size`"
            report.add("conflict", written.at("warmup_init"), message, help)
        if written.has("beta1") and written["beta1"] == 0:
            message = "`beta1: 0` keeps a momentum as large as the model, and never uses it"
            help = "leave it out, for the same result"
            report.add("wasted-state", written.at("beta1"), message, help)

    def check_schedule(self, written: Section, schedule: Schedule, report: Report) -> None:
        if written["relative_step"]:
            name = schedule.written.name
            message = f"`relative_step` sets the rate itself, so `{name}` would be ignored"
            help = "keep one, or move the schedule into the rules that it is for"
            report.add("conflict", schedule.written.span, message, help)


class _Plugin(DenseSpec):
    def settings(self, written: Section) -> dict[str, Any]:
        try:
            params = parse_params(written["params"] or "")
        except ValueError:  # `check` reports it
            params = {}
        own = {name: v for name, v in written.values.items() if name not in written.defaults}
        return params | own

    def options(self, settings: Settings) -> dict[str, Any]:
        return dict(settings)

    def from_options(self, options: Mapping[str, Any], known: Settings) -> dict[str, Any]:
        return dict(options)

    def check(self, written: Section, report: Report) -> None:
        registry.check_plugin(written, "optimizer", report)

    def check_schedule(self, written: Section, schedule: Schedule, report: Report) -> None:
        if written["type"] == "Rprop" and not schedule.is_flat:
            name = schedule.written.name
            message = f"Rprop reads its rate only at the first update, so `{name}` is lost"
            report.add("no-effect", schedule.written.span, message, "remove the schedule")


DENSE = {
    "sgd": _SGD("torch.optim.SGD", fused_on=ANYWHERE),
    "adagrad": DenseSpec("torch.optim.Adagrad", moments=("sum",), fused_on=ANYWHERE),
    "adam": _TorchAdam("Adam"),
    "adamw": _TorchAdam("AdamW", decouples_decay=True),
    "adadelta": DenseSpec("torch.optim.Adadelta", moments=("square_avg", "acc_delta")),
    "rmsprop": DenseSpec(
        "torch.optim.RMSprop",
        moments=("square_avg",),
        optional_moments={"momentum_buffer": "momentum", "grad_avg": "centered"},
        extras=("momentum", "centered"),
    ),
    "adabelief": _Ours("adabelief.AdaBelief", "exp_avg", "exp_avg_var", decouples_decay=True),
    "adafactor": _Adafactor("adafactor.Adafactor"),
    "muon": _Muon("muon.Muon", "momentum_buffer"),
    "lion": _Ours("lion.Lion", "exp_avg", decouples_decay=True),
    "lamb": _Ours("layerwise.LAMB", "exp_avg", "exp_avg_sq", formula="whole tensors"),
    "lars": _LARS("layerwise.LARS", "velocity", formula="whole tensors"),
    "ftrl": _Ours("ftrl.FTRL", "sum", "linear"),
    "custom": _Plugin(None, is_plugin=True),
}
