"""AT_STEP for tables whose gradient arrives in `.grad`: unsharded and data-parallel ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzopt.model.batches import batches, wide_dtype
from tzopt.model.hooks import Hook, hook_gradient
from tzopt.model.tensors import stored_values
from tzopt.resolve.rule import Rule
from tzopt.tables.kernel_rows import KernelRows, Lookup
from tzopt.tables.row_gradient import RowGradient, sum_each_by_row
from tzopt.tables.row_matrix import RowMatrix
from tzopt.tables.table import Kernel, Table
from tzopt.tables.updater import Updater
from tzopt.torch_internals import active_ddp

GradientScale = Callable[[], float]
"""How many times too large a backward pass's gradient is: by loss scaling and accumulation."""

_SORTED_TOGETHER = 2**22
"""Values of gradients. It bounds the copy that joins them."""


def _clip_in_backward(output: Tensor, table: Table, rule: Rule, scale: GradientScale) -> None:
    """`gradient_clipping`, on the gradient that one batch on one rank would have had."""
    # TorchRec divides a shard's gradient by the number of ranks first; DDP does so afterwards.
    ranks = 1 if table.pieces else table.world_size
    if rule.settings["gradient_clipping"]:
        output.register_hook(lambda gradient: _clipped(gradient, rule, scale() * ranks))


def _clipped(gradient: Tensor, rule: Rule, scale: float) -> Tensor:
    limit = min(rule.settings["max_gradient"] * scale, torch.finfo(gradient.dtype).max)
    # An overflow must stay visible, so that its update is skipped.
    return torch.where(gradient.isinf(), gradient, gradient.clamp(-limit, limit))


class _LookedUp:
    """The rows that were looked up. A dense `.grad` cannot tell, since it may be zero for them."""

    def __init__(self, table: Table, weight: Tensor, rows: int) -> None:
        self._table, self._weight, self._rows = table, weight, rows
        self._in_this_pass: list[Tensor] = []
        self.ids: list[Tensor] = []

    def note_in_backward(self, output: Tensor, ids: Tensor) -> None:
        output.register_hook(lambda _: self._in_this_pass.append(ids.flatten()))

    def end_pass(self, _: Tensor) -> None:
        """A hook on the weight. No gradient, or zeros, means `model.zero_grad()` was called."""
        so_far = self._weight.grad
        earlier = (
            self.ids if self.ids and so_far is not None and stored_values(so_far).any() else []
        )
        self.ids, self._in_this_pass = earlier + self._in_this_pass, []

    def on_any_rank(self) -> Tensor:
        marks = torch.zeros(self._rows, dtype=torch.uint8, device=self._weight.device)
        for ids in self.ids:
            marks.index_fill_(0, ids.long(), 1)
        if self._table.world_size > 1:
            dist.all_reduce(marks, dist.ReduceOp.MAX, self._table.ranks)
        return marks.bool()


class ModuleTable(Updater):
    """A table that torch's own `Embedding` or `EmbeddingBag` looks up.

    A collection's modules have `sparse=False`. Where it can, it makes them sparse for each lookup.
    """

    def __init__(
        self, rule: Rule, table: Table, gradient_scale: GradientScale, model: nn.Module
    ) -> None:
        self._table, self._weight, self._gradient_scale = table, table.parameter, gradient_scale
        super().__init__(rule, [table], [RowMatrix(rule, [(table, (0, 0), self._weight)])])
        self._is_dense = not all(module.sparse for module in table.modules)
        self._looked_up = _LookedUp(table, self._weight, table.facts.shape[0])
        if self._is_dense or rule.settings["gradient_clipping"]:
            for module in table.modules:
                self._hook_lookups(module)
        if self._is_dense:
            self._hooks += hook_gradient(self._weight, self._looked_up.end_pass)
            # Also a rank that skips the lookup must learn of DDP, or the others would wait for it.
            self._hooks.append(model.register_forward_pre_hook(Hook(self._notice_ddp)))

    def go_on_from(self, earlier: ModuleTable) -> None:
        """Take the state and the gathered gradients of a table that this one has replaced."""
        (ours,), (theirs,) = self.matrices, earlier.matrices
        for key, tensor in ours.state.items():
            tensor.copy_(theirs.state[key])
        ours.pending = theirs.pending
        self.steps[self._table] = earlier.steps[earlier._table]
        earlier.retire(self)

    def clip_earlier_gradient(self) -> None:
        """A thaw shows only after a backward pass, whose lookups had no hooks yet."""
        if self.rule.settings["gradient_clipping"] and (gradient := self._weight.grad) is not None:
            values = stored_values(gradient)
            values.copy_(_clipped(values, self.rule, self._gradient_scale()))

    def _notice_ddp(self, *_: Any) -> None:
        if self._table.ranks is None and (wrapper := active_ddp()) is not None:
            self._table.ranks = wrapper.process_group

    def _before_lookup(self, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._notice_ddp()
        if not (self._is_dense and torch.is_grad_enabled()):
            return None
        module.sparse = self._may_be_sparse
        # We need the ids until `step()`, and the loop may refill their buffer before that.
        if args:
            return (args[0].clone(), *args[1:]), kwargs
        return args, kwargs | {"input": kwargs["input"].clone()}

    @property
    def _may_be_sparse(self) -> bool:
        """DDP expects the gradient that a module declares; a CPU cannot add sparse halves."""
        is_half_on_cpu = self._weight.element_size() < 4 and self._weight.is_cpu
        return self._table.ranks is None and not is_half_on_cpu

    def _after_lookup(self, module: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        if self._is_dense:
            module.sparse = False
        if output.requires_grad:
            _clip_in_backward(output, self._table, self.rule, self._gradient_scale)
            if self._is_dense:
                self._looked_up.note_in_backward(output, args[0] if args else kwargs["input"])

    def _take(self) -> Iterator[tuple[RowMatrix, RowGradient]]:
        """A dense gradient. `gather_together` has taken a sparse one."""
        needs_marks = self._is_dense and not self._may_be_sparse
        marks = self._looked_up.on_any_rank() if needs_marks else False
        if (gradient := self._weight.grad) is not None:
            # A weight that is tied to a dense layer, or penalised, is touched by that too.
            ids = (gradient.any(dim=1) | marks).nonzero().flatten()
            yield self.matrices[0], RowGradient(ids, gradient[ids].to(wide_dtype(gradient)))

    def evict(self, table: Table, rows: Tensor) -> None:
        super().evict(table, rows)
        self._looked_up.ids = [ids[~torch.isin(ids, rows)] for ids in self._looked_up.ids]
        if (gradient := self._weight.grad) is not None and gradient.is_sparse:
            ids, values = gradient._indices(), gradient._values()
            kept = ~torch.isin(ids[0], rows)
            self._weight.grad = torch.sparse_coo_tensor(
                ids[:, kept], values[kept], gradient.shape, check_invariants=False
            )
        elif gradient is not None:
            gradient.index_fill_(0, rows, 0)

    def zero_grad(self) -> None:
        self._weight.grad = None
        self._looked_up.ids.clear()


def gather_together(tables: Iterable[ModuleTable], unscale: float) -> None:
    """Gather the sparse gradients, which is quicker than one at a time. Call it before `gather`."""
    by_width: defaultdict[int, dict[Tensor, tuple[ModuleTable, Tensor]]] = defaultdict(dict)
    for table in tables:
        if (gradient := table.tables[0].parameter.grad) is not None and gradient.is_sparse:
            by_width[gradient.shape[1]][gradient._values()] = table, gradient
    for by_values in by_width.values():
        for batch in batches(by_values, _SORTED_TOGETHER):
            owners, gradients = zip(*map(by_values.pop, batch), strict=True)
            for table, summed in zip(owners, sum_each_by_row(gradients), strict=True):
                table.matrices[0].add(summed, unscale)
                table.zero_grad()


class KernelAtStep(Updater):
    """The tables of one FBGEMM module."""

    def __init__(self, rule: Rule, kernel: Kernel, gradient_scale: GradientScale) -> None:
        self._rows, self._gradient_scale = KernelRows(rule, kernel), gradient_scale
        super().__init__(rule, kernel.tables, self._rows.matrices)
        self._stream_of_lookup: object = None
        self._hook_lookups(kernel.module)

    def _follow(self, lookup: Lookup, output: Tensor) -> Tensor:
        """See to it that the backward pass leaves what `_take` needs. Returns the output."""
        raise NotImplementedError

    @torch.compiler.disable
    def _after_lookup(self, module: Any, _: Any, lookup: Lookup, output: Tensor) -> Tensor:
        if output.requires_grad:
            self._stream_of_lookup = self._current_stream()
            output = self._follow(lookup, output)
            _clip_in_backward(output, self.tables[0], self.rule, self._gradient_scale)
        return output

    def gather(self, unscale: float) -> None:
        if self._stream_of_lookup not in (None, self._current_stream()):
            raise RuntimeError(
                f"{self.label} are looked up on another stream than that of `step()`, which would "
                "write their rows meanwhile. Give `TrainPipelineFusedSparseDist` the argument "
                '`emb_lookup_stream="current"`, or use `TrainPipelineSparseDist`'
            )
        self._stream_of_lookup = None
        super().gather(unscale)

    def _current_stream(self) -> object:
        return torch.get_device_module(self._rows.device).current_stream(self._rows.device)


class DataParallelKernel(KernelAtStep):
    """Replicated tables, whose dense gradient DDP has averaged over the ranks."""

    def __init__(self, rule: Rule, kernel: Kernel, gradient_scale: GradientScale) -> None:
        super().__init__(rule, kernel, gradient_scale)
        self._weights = kernel.module.weights
        self._looked_up = _LookedUp(self.tables[0], self._weights, sum(self._rows.sizes))
        self._hooks.append(self._weights.register_hook(self._looked_up.end_pass))

    def _follow(self, lookup: Lookup, output: Tensor) -> Tensor:
        self._looked_up.note_in_backward(output, self._rows.bags(lookup).row_of_index)
        return output

    def _take(self) -> Iterator[tuple[RowMatrix, RowGradient]]:
        marks = self._looked_up.on_any_rank()
        if (gradient := self._weights.grad) is None:
            return
        for matrix, looked_up in zip(self.matrices, marks.split(self._rows.sizes), strict=True):
            ids = looked_up.nonzero().flatten()
            values = matrix.storage.read(ids, gradient).to(wide_dtype(gradient))
            yield matrix, RowGradient(ids, values)

    def zero_grad(self) -> None:
        self._weights.grad = None
        self._looked_up.ids.clear()


class FrozenTables(Updater):
    """Tables with an ordinary gradient that is never applied."""

    def zero_grad(self) -> None:
        for table in self.tables:
            table.parameter.grad = None
