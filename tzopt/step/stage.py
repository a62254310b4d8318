"""What a stage of the step can do, and what the stages pass to each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from tzopt.dense.gradients import Correction
from tzopt.diagnostics import Report
from tzopt.distributed.norms import Norm, Share
from tzopt.inventory import Successors
from tzopt.snapshot import Snapshot
from tzopt.step.run import Run


@dataclass
class MicroBatch:
    """One call to `step()`, with what an outside `GradScaler` has said about it."""

    has_outside_scaler: bool = False
    unscale: float = 1.0
    overflowed: bool = False


class Skip(Enum):
    EMPTY = auto()
    """Its losses had no weight at all."""
    NONFINITE = auto()
    SPIKE = auto()


@dataclass
class Update:
    """It lives for one update."""

    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    """Those of dense parameters."""
    are_in_place: bool = True
    """Whether each is its parameter's `.grad`."""
    tables: list[Share] = field(default_factory=list)
    """The gradients of tables, if their norm is wanted."""
    unaveraged: list[tuple[ProcessGroup, set[Tensor]]] = field(default_factory=list)
    """The parameters whose gradients DDP has not averaged over these ranks."""
    divisor: float = 1.0
    """How many times too large all gradients are. They are divided once, as they are clipped."""
    clipped_dense: Correction | None = None
    clipped_tables: Correction | None = None
    """These two include `divisor`, and take its place."""
    norm: Norm | None = None
    norms_by_tensor: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)
    """For `per_tensor` clipping: some parameters, with a vector of their gradients' norms."""
    overflowed: bool = False
    """Whether a loss scale that is too high may be the cause of a skip."""
    skip: Skip | None = None
    tokens: int = 0
    masters: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The fp32 copy of each weight that has one."""
    closure: Callable[[], Any] | None = None
    """For an optimizer that computes its own gradients."""
    loss: Any = None
    """What that returns."""


class Stage:
    """One part of a step, with its state, its metrics and its part of a checkpoint.

    It overrides only what it needs. The runner calls each method on the stages in their order.
    """

    closure_obstacle: str | None = None
    """Its setting, if an optimizer that computes its own gradients would bypass it."""
    needs_all_masters = False
    """Under state sharding, `update.masters` has only this rank's share unless a stage asks."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.hooks: list[RemovableHandle] = []
        """Those that it has put on the model for a while. A copy of the stage has none."""

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hooks": []}

    @classmethod
    def is_needed(cls, run: Run) -> bool:
        """Asked at the build, at the first step, and after each change of the model."""
        return True

    def follow_model(self, successors: Successors) -> None:
        """Once it is made, and after each change of the model or of the Plan."""

    def review(self, report: Report) -> None:
        """After all stages have followed the model: add any mistakes and warnings."""

    # Each call of the training loop.

    def zero_grad(self) -> None:
        """Forget what backward passes have left since the last `step()`."""

    def check_step(self, batch: MicroBatch) -> None:
        """Raise or warn if the loop is wrong. Nothing has changed yet."""

    def check_flush(self) -> None:
        """The same, before an update from a window that is not full."""

    def collect(self, batch: MicroBatch) -> None:
        """Take what this micro-batch has left."""

    # Each update.

    def gather(self, update: Update) -> None:
        """Put what was collected into the update. A save calls it too, and must lose nothing."""

    def prepare(self, update: Update) -> None:
        """Change no weight. If it sets `update.skip`, the next call to any stage is `finish`."""

    def apply(self, update: Update) -> None:
        """Change the weights, or what follows them."""

    def finish(self, update: Update) -> None:
        """After the clock has counted the update, or the skip."""

    def clear_window(self) -> None:
        """Drop what was collected: after `finish`, after an exception, and before a load."""

    def abandon(self) -> None:
        """After an exception and before a load, drop what else is left of the window."""

    # At any time.

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {}

    def state_of(self, parameter: Tensor) -> Iterable[MutableMapping[str, Any]]:
        """Its parts of the parameter's entry in `optimizer.state`."""
        return ()

    def save(self, snapshot: Snapshot) -> None:
        """Add its state, and warn of what that will not bring back."""

    def find_missing(self, snapshot: Snapshot) -> Iterable[str]:
        """The names of what `load` needs, but is absent or cut short. It changes nothing."""
        return ()

    def load(self, snapshot: Snapshot) -> None:
        """Take its state from a snapshot that has passed every check."""
