"""What the optimizer asks of anything that trains tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from tzopt.catalog.optimizer import Settings
from tzopt.model.hooks import Hook
from tzopt.resolve.rule import Rule
from tzopt.tables.detach import RETIRE
from tzopt.tables.table import Shard, Table


def refuse_merged_lookups(kernel: nn.Module) -> RemovableHandle:
    return kernel.register_forward_pre_hook(Hook(_refuse_merged), with_kwargs=True)


def _refuse_merged(kernel: nn.Module, _: Any, lookup: dict[str, Any]) -> None:
    if lookup.get("vbe_output") is not None:
        raise NotImplementedError(
            "TorchRec merges variable-batch lookups across a collection's kernels, which only "
            "IN_BACKWARD on a GPU can follow. Each rule and each pooling has a kernel of its own: "
            "put their tables in collections of their own"
        )


class Updater:
    """Trains the tables of one kernel or module, all under one rule. This base does nothing."""

    scaler_proxy: Tensor | None = None
    """Stands in for gradients that are in no `.grad`, where an outside `GradScaler` can see it."""

    def __init__(self, rule: Rule, tables: list[Table]) -> None:
        self.rule, self.tables = rule, list(dict.fromkeys(tables))
        self.spec = rule.sparse_spec
        self.is_superseded = False
        self.has_stale_state = False
        """Whether its state is still that of an earlier build, which a load may yet read."""
        self._hooks: list[RemovableHandle] = []
        for table in tables:
            for module in table.modules:
                self._take_over(module)

    def _take_over(self, module: nn.Module) -> bool:
        """Remove the hooks of an earlier build from `module`. Returns whether there was one."""
        retire = vars(module).pop(RETIRE, None)
        if retire:
            retire(self)
        return retire is not None

    def retire(self, successor: Updater | None) -> None:
        if successor is None:
            self.zero_grad()
        if successor is not self:
            self.is_superseded = True
            for hook in self._hooks:
                hook.remove()

    def _keep_hook(self, module: nn.Module, hook: RemovableHandle) -> None:
        """Keep a hook on `module`, until a later build takes over."""
        self._take_over(module)
        vars(module)[RETIRE] = Hook(self.retire)
        self._hooks.append(hook)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no working hooks, so it must not pass for one that has."""
        return vars(self) | {"_hooks": [], "is_superseded": self.is_superseded or bool(self._hooks)}

    def settle(self) -> None:
        """Call before the state is used or saved."""
        if self.has_stale_state:
            self.has_stale_state = False
            self.reset(self.tables)

    def zero_grad(self) -> None:
        """Forget what backward passes have left since the last `gather`."""

    def gather(self, unscale: float) -> None:
        """Add what backward passes have left, times `unscale`, to the next update."""
        self.zero_grad()

    def gradients(self) -> list[Tensor]:
        """The summed row gradients of the next update, to be changed in place."""
        return []

    def witnesses(self) -> list[Tensor]:
        """Tensors that are finite if the gradients are, and cost no summing by row."""
        return []

    def average_over(self, ranks: ProcessGroup) -> None:
        """Make the gathered gradients the mean over these ranks, where DDP has not."""

    def update(self, options: Settings, seed: int | None) -> None:
        """Apply the gathered gradients, with `lr` and the rest as its group has them now.

        With a `seed`, half-precision rows are rounded at random.
        """

    def discard(self) -> None:
        """Drop the gathered gradients."""

    def evict(self, table: Table, rows: Tensor) -> None:
        """These rows of this rank's shard have gone to other ids."""
        for shard in (shard for shard in self.shards() if shard.table is table):
            for name, tensor in shard.state.items():
                start = self.spec.start_of(name, self.rule.settings)
                tensor.index_fill_(0, rows.to(tensor.device), start)

    def shards(self) -> Iterator[Shard]:
        return iter(())

    def steps(self) -> dict[Table, int]:
        return {}

    def set_steps(self, steps: dict[Table, int]) -> None:
        pass

    def reset(self, tables: Collection[Table]) -> None:
        """Give these tables the state that a run starts with."""
        settings, wanted = self.rule.settings, set(tables)
        for shard in self.shards():
            if shard.table in wanted:
                for name, tensor in shard.state.items():
                    tensor.fill_(self.spec.start_of(name, settings))
        self.set_steps({table: 0 for table in self.tables if table in wanted})
