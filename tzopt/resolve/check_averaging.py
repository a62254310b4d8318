"""`ema`: its settings against each other, and against the length of the run."""

from __future__ import annotations

from tzopt.catalog.choices import AverageStart, Ramp
from tzopt.diagnostics import Report
from tzopt.resolve.recipe import Averaging

_FIELDS_OF_RAMPS = {"ramp_size": (Ramp.POWER, Ramp.EXPONENTIAL), "ramp_power": (Ramp.POWER,)}


def check_averaging(averaging: Averaging, updates: int | None, report: Report) -> None:
    written, decay, ramp = averaging.written, averaging.decay, averaging.ramp
    for field, ramps in _FIELDS_OF_RAMPS.items():
        if written.has(field) and ramp not in ramps and "ramp" not in written.damaged:
            message, help = f"`{field}` does nothing under the ramp {ramp}", f"use {ramps[0]}"
            report.add("no-effect", written.at(field), message, f"{help}, or remove it")
    if ramp is Ramp.EXPONENTIAL and written.lacks("ramp_size"):
        message = "an EXPONENTIAL `ramp` needs `ramp_size`"
        report.add("missing", written.at("ramp"), message, "add it, such as 2000")
    if averaging.start is AverageStart.INITIAL_WEIGHTS and ramp in (Ramp.POWER, Ramp.DEBIASED):
        message = f"`start` does nothing, since under {ramp} the first update copies the weights"
        report.add("no-effect", written.at("start"), message, "remove it")
    if ramp is not Ramp.NONE or averaging.varying_decay:
        return
    if decay == 1:
        message = "with `decay: 1` the average never moves from the first update's weights"
        report.add("no-effect", written.at("decay"), message, "use such as 0.999")
    elif updates and updates > 1 and (stale := decay ** (updates - 1)) > 0.5:
        message = f"after all {updates} updates, {stale:.0%} of the average is still the first one"
        help = f"lower `decay`; {1 - min(10 / updates, 0.5):.6g} averages the end of this run"
        report.add("run-length", written.at("decay"), message, help)
