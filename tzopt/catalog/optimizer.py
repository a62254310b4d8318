"""What dense and sparse optimizers have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import Report, Section

Shape = tuple[int, ...]
Settings = Mapping[str, Any]
"""By the schema's names, and without `lr`."""

ANYWHERE = ("cpu", "cuda")


class OptimizerSpec:
    """All that is particular to one optimizer. One with quirks is a subclass.

    Specs are not dataclasses, since each of those adds a millisecond to the start of `tzopt check`.
    """

    fused_on: tuple[str, ...] = ()
    """The devices that have a fused kernel for it."""
    switches: Mapping[str, str] = {}
    """Settings that do nothing while another is off, and so must not be written then."""
    extras: tuple[str, ...] = ()
    """Settings that torch's class or TorchEasyRec lacks. They are left out while they are off."""
    is_plugin = False
    decouples_decay = False
    """Whether an update shrinks each weight by `lr * weight_decay`, whatever the gradient."""

    def __init__(self, class_path: str | None, **traits: Any) -> None:
        """`traits` replace the attributes of the class."""
        assert all(hasattr(self, name) for name in traits), traits
        self.class_path = class_path
        vars(self).update(traits)

    def settings(self, written: Section) -> dict[str, Any]:
        off = [n for n in self.extras if not written[n] or written[n] == written.defaults[n]]
        return {name: v for name, v in written.settings().items() if name not in ("lr", *off)}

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
