"""What trains the tables of one kernel or module."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from tzopt.catalog.optimizer import Settings
from tzopt.diagnostics import listing
from tzopt.model.hooks import Hook
from tzopt.resolve.rule import Rule
from tzopt.tables.detach import RETIRE
from tzopt.tables.row_gradient import AnyRowGradient
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Shard, Table


class Updater:
    """Its tables have one rule. `matrices` are the rows that `step()` updates, if there are any."""

    scaler_proxy: Tensor | None = None
    """Stands in for gradients that are in no `.grad`, where an outside `GradScaler` can see it."""

    def __init__(self, rule: Rule, tables: list[Table], matrices: Sequence[RowMatrix] = ()) -> None:
        self.rule, self.spec = rule, rule.sparse_spec
        self.tables, self.matrices = list(dict.fromkeys(tables)), matrices
        self.label = listing(table.name for table in self.tables)
        self.steps = dict.fromkeys(self.tables, 0)
        self.is_superseded = False
        self.has_stale_state = False
        """Whether its state is still that of an earlier build, which a load may yet read."""
        self._hooks: list[RemovableHandle] = []
        for table in tables:
            for module in table.modules:
                self._take_over(module)

    def _take_over(self, module: nn.Module) -> None:
        if retire_earlier := vars(module).pop(RETIRE, None):
            retire_earlier(self)

    def _hook_lookups(self, module: nn.Module) -> None:
        """In place of an earlier build's hooks, and until a later build takes over."""
        self._take_over(module)
        vars(module)[RETIRE] = Hook(self.retire)
        self._hooks += [
            module.register_forward_pre_hook(Hook(self._before_lookup), with_kwargs=True),
            module.register_forward_hook(Hook(self._after_lookup), with_kwargs=True),
        ]

    def _before_lookup(self, module: Any, args: Any, lookup: dict[str, Any]) -> Any:
        if lookup.get("vbe_output") is not None:
            raise NotImplementedError(
                "TorchRec merges variable-batch lookups across a collection's kernels, which only "
                "IN_BACKWARD on a GPU can follow. Each rule and each pooling has a kernel of its "
                "own: put their tables in collections of their own"
            )

    def _after_lookup(self, module: Any, args: Any, lookup: dict[str, Any], output: Tensor) -> Any:
        pass

    def retire(self, successor: Updater | None) -> None:
        if successor is None:
            self.zero_grad()
        self.is_superseded = True
        for hook in self._hooks:
            hook.remove()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no working hooks, so it must not pass for one that has."""
        return vars(self) | {"_hooks": [], "is_superseded": self.is_superseded or bool(self._hooks)}

    def _take(self) -> Iterator[tuple[RowMatrix, AnyRowGradient]]:
        """What backward passes have left since the last `gather`."""
        return iter(())

    def zero_grad(self) -> None:
        """Forget what `_take` would give."""

    def gather(self, unscale: float) -> None:
        """Add what `_take` gives, times `unscale`, to the next update."""
        for matrix, gradient in self._take():
            matrix.add(gradient, unscale)
        self.zero_grad()

    def gradients(self) -> list[Tensor]:
        """The summed row gradients of the next update, to be changed in place."""
        return [gradient.values for matrix in self.matrices if (gradient := matrix.gradient())]

    def witnesses(self) -> list[Tensor]:
        """Tensors that are finite if the gradients are, and cost no summing by row."""
        pending = (gradient for matrix in self.matrices for gradient in matrix.pending)
        return [tensor for gradient in pending for tensor in gradient.witnesses]

    def average_over(self, ranks: ProcessGroup) -> None:
        """Make the gathered gradients the mean over these ranks, where DDP has not."""
        for matrix in self.matrices:
            matrix.average_over(ranks)

    def update(self, options: Settings, seed: int | None) -> None:
        """Apply the gathered gradients. With a `seed`, half precision is rounded at random."""
        self.steps = {table: step + 1 for table, step in self.steps.items()}
        for matrix in self.matrices:
            matrix.update(options, self.steps, seed)

    def discard(self) -> None:
        """Drop the gathered gradients."""
        for matrix in self.matrices:
            matrix.pending = []

    def shards(self) -> Iterator[Shard]:
        return (shard for matrix in self.matrices for shard in matrix.shards())

    def set_steps(self, steps: dict[Table, int]) -> None:
        self.steps |= steps

    def reset(self, tables: Collection[Table]) -> None:
        """Give these tables the state that a run starts with."""
        self.has_stale_state = False
        self.steps |= dict.fromkeys(tables, 0)
        for tensor, start in self._state_of(set(tables)):
            tensor.fill_(start)

    def settle(self) -> None:
        """Call before the state is used or saved."""
        if self.has_stale_state:
            self.reset(self.tables)

    def evict(self, table: Table, rows: Tensor) -> None:
        """These rows of this rank's shard have gone to other ids."""
        for tensor, start in self._state_of([table]):
            tensor.index_fill_(0, rows.to(tensor.device), start)
        for matrix in self.matrices:
            kept = (matrix.without(gradient, [table], rows) for gradient in matrix.pending)
            matrix.pending = [gradient for gradient in kept if len(gradient.ids)]

    def _state_of(self, tables: Collection[Table]) -> Iterator[tuple[Tensor, float]]:
        """Each tensor, with the value that it starts from."""
        for shard in self.shards():
            if shard.table in tables:
                for name, tensor in shard.state.items():
                    yield tensor, self.spec.start_of(name, self.rule.settings)
