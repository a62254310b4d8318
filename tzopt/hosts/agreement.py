"""What the hosts share: finding our optimizers, and holding the host against the config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from tzopt.diagnostics import Report, config_error, listing
from tzopt.diagnostics.places import MODEL
from tzopt.optimizer import Optimizer
from tzopt.resolve.recipe import Recipe
from tzopt.step.accumulate_once import refuse_counting_steps
from tzopt.step.run import Run


class Setting(NamedTuple):
    name: str
    value: float | None


def unwrapped(optimizer: Any) -> Any:
    """Out of accelerate's and Lightning's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def ours_among(optimizers: Iterable[object]) -> list[Optimizer]:
    return [found for found in map(unwrapped, optimizers) if isinstance(found, Optimizer)]


def require_ours(optimizers: Iterable[object]) -> list[Optimizer]:
    if not (found := ours_among(optimizers)):
        message = "this callback needs an optimizer from `tzopt.build`, and there is none"
        help = "give the host that optimizer, or remove the callback"
        raise config_error("missing", message, help)
    return found


def weights_for_use(optimizer: Optimizer) -> AbstractContextManager[None]:
    """A context in which the model has the weights to evaluate or export."""
    optimizer.eval()
    return optimizer.averaged_weights() if optimizer.plan.recipe.averaging else nullcontext()


def feed_plateaus(optimizer: Optimizer, metrics: Mapping[str, Any], prefix: str) -> None:
    """The host may have put `prefix`, such as `eval_`, before the name of the config's metric."""
    recipe = optimizer.plan.recipe
    if not recipe.plateaus:
        return
    names = [recipe.metric, prefix + recipe.metric] if recipe.metric else [f"{prefix}loss"]
    if found := [name for name in names if name in metrics]:
        optimizer.report(metrics[found[0]])
    else:
        message = f"the plateau gets nothing from this evaluation, which has no `{names[0]}`"
        recipe.warn("undriven", message, f"set its `metric` to one of {listing(metrics, 8)}")


def refuse_scaling(recipe: Recipe, report: Report) -> None:
    if recipe.loss_scaling:
        message = "the host calls `backward()` itself, so `grad_scaler` cannot scale the loss"
        help = "remove it, and use the host's fp16 setting"
        report.add("conflict", recipe.at("grad_scaler"), message, help)


def check_host(run: Run, accumulation: Setting, clipping: Setting, steps: float | None) -> None:
    """Refuse what would be done twice, and warn of a run that the schedules were not fitted to."""
    recipe, report = run.recipe, run.recipe.new_report()
    refuse_scaling(recipe, report)
    if recipe.accumulates and (accumulation.value or 1) > 1:
        message = f"both the config and the host's `{accumulation.name}` accumulate"
        report.add("conflict", recipe.at("gradient_accumulation_steps"), message, "keep one")
    elif (accumulation.value or 1) > 1:
        refuse_counting_steps(recipe, report, accumulation.name, accumulation.value)
    if clipping.value and recipe.clipping:
        message = f"the host clips at {clipping.value} before the config's `grad_clipping` gets to"
        help = f"set `{clipping.name}=0`, or remove `grad_clipping`"
        report.add("conflict", recipe.at("grad_clipping"), message, help)
    elif clipping.value and (recipe.accumulates or run.frozen):
        how = "by a norm that counts frozen weights"
        if recipe.accumulates:
            how = "each micro-batch on its own"
        help = f"set `{clipping.name}=0`, and use the config's `grad_clipping`"
        report.add("changes-result", MODEL, f"the host clips {how}", help)
    if steps and steps != recipe.steps and recipe.is_fitted_to_steps:
        message = (
            f"the schedules are fitted to `num_steps` {recipe.steps}, but the host takes {steps}"
        )
        help = f"pass `num_steps={steps}` to `tzopt.build`"
        report.add("run-length", recipe.at("num_steps"), message, help)
    report.conclude()
