"""What the last update used and measured, kept on its device until someone asks."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from tzopt.runtime.norms import Norms


@dataclass
class LastUpdate:
    settings: dict[str, float | Tensor] = field(default_factory=dict)
    """Such as `lr/dense`."""
    grad_norm: Tensor | None = None
    norms: Norms | None = None

    def measured(self) -> dict[str, float]:
        found = {} if self.grad_norm is None else {"grad_norm": float(self.grad_norm)}
        by_rule = self.norms.by_owner() if self.norms else {}
        return found | {f"grad_norm/{rule}": norm for rule, norm in by_rule.items()}
