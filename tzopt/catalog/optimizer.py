"""What dense and sparse optimizers have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section

Shape = tuple[int, ...]
Settings = Mapping[str, Any]
"""By the schema's names, and without `lr`."""

ANYWHERE = ("cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """All that is particular to one optimizer. One with quirks overrides methods."""

    class_path: str | None
    fused_on: tuple[str, ...] = ()
    """The devices that have a fused kernel for it."""
    switches: Mapping[str, str] = field(default_factory=dict)
    """Settings that do nothing while another is off, and so must not be written then."""
    is_plugin: bool = False
    decouples_decay: bool = False
    """Whether an update shrinks each weight by `lr * weight_decay`, whatever the gradient."""

    def settings(self, written: Section) -> dict[str, Any]:
        return {name: value for name, value in written.settings().items() if name != "lr"}

    def options(self, settings: Settings) -> dict[str, Any]:
        """The same, as its parameter groups hold them."""
        return dict(settings)

    def decay_per_rate(self, settings: Settings) -> float:
        """The share of a weight that an update takes away, over the rate; 0 if that varies."""
        return float(settings["weight_decay"]) if self.decouples_decay else 0.0

    def switch_of(self, setting: str) -> str | None:
        return self.switches.get(setting)

    def keeps_state_for(self, setting: str) -> bool:
        """Whether its state depends on this setting being above 0."""
        return False

    def own_schedule(self, settings: Settings) -> Schedule | None:
        """With these settings, what takes the place of both `lr` and the config's schedule."""
        return None

    def check(self, written: Section, report: Report) -> None:
        """Hold its settings against each other."""
        for name, switch in self.switches.items():
            if written.has(name) and written.is_off(switch):
                message = f"`{name}` does nothing without `{switch}`"
                help = f"add `{switch}: true`, or remove it"
                report.add("no-effect", written.at(name), message, help)

    def check_schedule(self, written: Section, schedule: Schedule, report: Report) -> None:
        """Hold it against the schedule that the config gives it."""
