"""IN_BACKWARD: telling sharding which kernels to make, checking those it made, and driving them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tzopt.catalog.choices import UpdateMode
from tzopt.catalog.optimizer import Settings
from tzopt.catalog.sparse import SPARSE, is_row_state
from tzopt.diagnostics import config_error, listing
from tzopt.plan.assignment import Assignment
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.tables import internals
from tzopt.tables.classes import import_torchrec, sparse_class_and_kwargs
from tzopt.tables.detach import RETIRE
from tzopt.tables.kernel_rows import Lookup, learns_weights
from tzopt.tables.table import Kernel, Shard, Table
from tzopt.tables.updater import Updater


def tag_for_sharding(table: Table, assignment: Assignment, recipe: Recipe) -> None:
    cls, kwargs = _kernel_arguments(assignment, recipe)
    kwargs["optimizer"] = _kernel_type(cls)
    like = _class_with_like_state(assignment.rule, table.facts.itemsize)
    internals.tag(table.parameter, like, kwargs, assignment.rule.name)


def verify(kernel: Kernel, assignments: list[Assignment], recipe: Recipe) -> None:
    """Hold a kernel against the plan of its tables."""
    problem = None
    if len({assignment.rule.name for assignment in assignments}) > 1:
        problem = "they have different rules, but share a kernel"
    elif kernel.tables[0].facts.placement == "sharded":
        problem = difference(kernel, *_kernel_arguments(assignments[0], recipe))
        if problem and assignments[0].update is UpdateMode.AT_STEP:  # these are not the user's
            problem = f"they must now be AT_STEP ({assignments[0].update_reason})"
    if problem:
        names = listing({table.name: None for table in kernel.tables})
        raise config_error(
            "wrong-order",
            f"the tables {names} were sharded for another config: {problem}",
            "give `tzopt.attach` and `tzopt.build` the same config, and do not copy the model or "
            "call `to_empty` between `attach` and sharding",
        )


def difference(kernel: Kernel, cls: type, kwargs: Settings) -> str | None:
    """The first way in which it is not what these make. Its rate changes, so that is none."""
    made = {"optimizer": kernel.module.optimizer, **kernel.module.optimizer_args._asdict()}
    for name, value in {"optimizer": _kernel_type(cls), **kwargs}.items():
        if name != "lr" and _plain(made[name]) != _plain(value):
            return f"the kernel has {name}={made[name]}, where the config needs {value}"
    return None


def _kernel_arguments(assignment: Assignment, recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    rule = assignment.rule
    if assignment.update is UpdateMode.IN_BACKWARD:
        settings = rule.settings
        if recipe.rounds_tables_at_random is not None:
            settings["stochastic_rounding"] = recipe.rounds_tables_at_random
        return sparse_class_and_kwargs(rule.sparse_spec, rule.lr, settings)
    # Its backward will never run. This one keeps no state, and would change nothing if it did.
    return sparse_class_and_kwargs(SPARSE["sgd"], 0.0, {})


def is_kernel_of(kernel_type: Any, rule: Rule) -> bool:
    path = rule.sparse_spec.class_path
    return path is not None and _kernel_type(import_torchrec(path)) == kernel_type


def _kernel_type(cls: type) -> Any:
    return import_torchrec("torchrec.distributed.utils.optimizer_type_to_emb_opt_type")(cls)


def _class_with_like_state(rule: Rule, itemsize: int) -> Any:
    """The planner counts state by the class: none, a value a row, the table's size, or twice it."""
    state = rule.sparse_spec.state
    like_table = sum(not is_row_state(name) for name in state) * max(1, 4 // itemsize)
    name = ("rowwise_adagrad" if state else "sgd", "adagrad", "adam")[min(like_table, 2)]
    return sparse_class_and_kwargs(SPARSE[name], 0.0, {})[0]


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


class CheckedKernel(Updater):
    """A kernel that updates its own rows. We refuse the lookups that it would get wrong."""

    _remedy = "use `tzopt.build`, with `update: AT_STEP` in `sparse_optimizer`"

    def __init__(self, rule: Rule, kernel: Kernel) -> None:
        super().__init__(rule, kernel.tables)
        self._is_on_cpu = kernel.tables[0].facts.device == "cpu"
        self._hook_lookups(kernel.module)

    def _before_lookup(self, module: Any, args: Any, lookup: Lookup) -> None:
        if lookup.get("batch_size_per_feature_per_rank") and not self.spec.fuses_variable_batches:
            raise self._error(
                f"{self.label} get a batch size for each feature, which FBGEMM's "
                f"{self.rule.optimizer} kernel cannot take"
            )
        if not self._is_on_cpu:
            return
        is_learning = torch.is_grad_enabled() and learns_weights(lookup)
        if is_learning and module.pooling_mode.name == "MEAN" and self.rule.update is None:
            raise self._error(
                "under MEAN pooling, FBGEMM's CPU kernel would give the per-sample weights of "
                f"{self.label} too large a gradient"
            )
        super()._before_lookup(module, args, lookup)  # a CPU kernel cannot take merged lookups

    def _error(self, message: str, remedy: str | None = None) -> Exception:
        span = self.rule.written.optimizer.span
        return config_error("unsupported", message, remedy or self._remedy, span)


class FusedKernel(CheckedKernel):
    """One that we drive as well: we give it the rate and the step, and guard its gradient."""

    _remedy = "add `update: AT_STEP` to `sparse_optimizer`"

    def __init__(
        self, rule: Rule, kernel: Kernel, rate: Callable[[], float], checks_gradients: bool
    ) -> None:
        was_built_for = RETIRE in vars(kernel.module)
        super().__init__(rule, kernel)
        self._kernel, self._rate, self._checks_gradients = kernel, rate, checks_gradients
        self._backward_passes = 0
        self._mark: Tensor | None = None
        """NaN if a gradient was kept from the kernel since the last update, and else 0."""
        self.has_stale_state = was_built_for
        if not was_built_for:
            self.reset(self.tables)

    def _before_lookup(self, module: Any, args: Any, lookup: Lookup) -> None:
        """The kernel takes its rate at the lookup, so that is the one moment that is never late."""
        super()._before_lookup(module, args, lookup)
        if torch.is_grad_enabled():
            self.settle()
        module.set_learning_rate(self._rate())
        if self.spec.counts_steps:  # by itself it would count every lookup, in evaluation too
            internals.set_kernel_step(module, self.steps[self.tables[0]])

    @torch.compiler.disable
    def _after_lookup(self, module: Any, _: Any, lookup: Lookup, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(self._before_backward)

    def _before_backward(self, gradient: Tensor) -> Tensor:
        self._backward_passes += 1
        if self._backward_passes > 1 and self.spec.state and self.rule.update is None:
            raise self._error(
                f"{self.label} get a second gradient before `step()`, and the fused kernel would "
                f"make two {self.rule.optimizer} updates",
                f"{self._remedy} for one update from their sum, or `update: IN_BACKWARD` if you "
                "mean two",
            )
        if not self._checks_gradients:
            return gradient
        mark = 0 * gradient.sum(dtype=torch.float32)
        self._mark = mark if self._mark is None else self._mark + mark
        if mark.is_cpu and not mark:
            return gradient
        return gradient.masked_fill(mark.isnan(), 0)

    def witnesses(self) -> list[Tensor]:
        return [] if self._mark is None else [self._mark]

    def discard(self) -> None:
        self._mark, self._backward_passes = None, 0

    def retire(self, successor: Updater | None) -> None:
        if successor is None:  # it goes on alone
            self._kernel.module.set_learning_rate(self._rate())
        super().retire(successor)

    def shards(self) -> Iterator[Shard]:
        kernel = self._kernel
        states = kernel.module.split_optimizer_states() or [[]] * len(kernel.tables)
        for table, offset, tensors in zip(kernel.tables, kernel.offsets, states, strict=True):
            columns = (tensor if tensor.dim() == 2 else tensor[:, None] for tensor in tensors)
            yield Shard(table, offset, dict(zip(self.spec.state, columns, strict=False)))

    def set_steps(self, steps: dict[Table, int]) -> None:
        """A kernel has one count, so its tables all go on from the highest."""
        self.steps = dict.fromkeys(self.tables, max((self.steps | steps).values()))
