"""The units that a run is counted in, and how one is read from another before the run."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast

from tzopt.catalog.schedule import Schedule
from tzopt.resolve.recipe import Recipe

Unit = Literal["token", "step", "update", "epoch"]


class Conversion(NamedTuple):
    """At `t` in one unit, the clock shows `(t * times + plus) // over` in another."""

    times: int = 1
    over: int = 1
    plus: int = 0
    most: int = 2**65

    def at(self, t: int) -> int:
        return min((t * self.times + self.plus) // self.over, self.most)

    def reaches(self, count: int) -> int:
        """The first `t` at which it shows this count."""
        return max(0, -((self.plus - count * self.over) // self.times))


def unit_of(counter: Schedule | Recipe) -> Unit:
    units = counter.units if isinstance(counter, Schedule) else counter.unit.lower()
    return cast(Unit, units.removesuffix("s"))


def length_in(recipe: Recipe, unit: Unit) -> int | None:
    length: int | None = getattr(recipe, f"{unit}s")
    return length


def option_for(unit: Unit) -> str:
    """The command-line option that gives the run's length in this unit."""
    return "--steps N" if unit == "update" else f"--{unit}s N"


def conversion(recipe: Recipe, axis: Unit, unit: Unit) -> Conversion | None:
    """None if it needs a length that is not known. All epochs and batches are taken as alike."""
    if axis == unit:
        return Conversion()
    window, whole, count = recipe.accumulation_steps, *(length_in(recipe, u) for u in (axis, unit))
    if (axis, unit) == ("step", "update") and not (recipe.flushes and whole and recipe.epochs):
        return Conversion(over=window)
    if not (whole and count):
        return None
    if axis == "update" and recipe.steps and not recipe.flushes:
        # A window may cross the end of an epoch, and its update comes with its last step.
        return Conversion(window * count, recipe.steps, (window - 1) * count, count - 1)
    return Conversion(count, whole)
