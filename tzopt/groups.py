"""A planned group, together with its dict in the optimizer's `param_groups`."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from torch import Tensor

from tzopt.model.param_groups import ParamGroup, options_of
from tzopt.plan.assignment import Group


@dataclass(eq=False)
class LiveGroup:
    """It lasts for the whole run, while parameters may come and go."""

    planned: Group
    options: ParamGroup
    """The very dict that the user and the optimizer inside see, so that a write takes effect."""
    parameters: list[Tensor]
    configured: ParamGroup | None = None
    """Its options as the config gave them, before any curve or scheduler wrote to them."""

    def note_configured(self) -> None:
        """Only the first call counts."""
        if self.configured is None:
            self.configured = copy.deepcopy(options_of(self.options))
