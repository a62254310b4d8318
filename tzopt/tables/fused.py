"""IN_BACKWARD: telling sharding which kernels to make, checking those it made, and driving them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tzopt.catalog.sparse import SPARSE, is_row_state
from tzopt.diagnostics import listing, mistake, warn
from tzopt.plan.plan import Assignment
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule
from tzopt.tables import internals
from tzopt.tables.classes import import_torchrec, sparse_class_and_kwargs
from tzopt.tables.hooks import Hook
from tzopt.tables.table import Kernel, Shard, Table
from tzopt.tables.updater import Updater, refuse_merged_lookups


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
        cls, kwargs = _kernel_arguments(assignments[0], recipe)
        del kwargs["lr"]  # the updater sets it before each lookup
        made = {"optimizer": kernel.module.optimizer, **kernel.module.optimizer_args._asdict()}
        for name, value in {"optimizer": _kernel_type(cls), **kwargs}.items():
            if _plain(made[name]) != _plain(value):
                problem = f"the kernel has {name}={made[name]}, where the config needs {value}"
                if assignments[0].update == "AT_STEP":  # its kernel's settings are not the user's
                    problem = f"they must now be AT_STEP ({assignments[0].update_reason})"
                break
    if problem:
        names = listing({table.name: None for table in kernel.tables})
        raise mistake(
            "wrong-order",
            f"the tables {names} were sharded for another config: {problem}",
            "give `tzopt.attach` and `tzopt.build` the same config, and do not copy the model or "
            "call `to_empty` between `attach` and sharding",
        )


def _kernel_arguments(assignment: Assignment, recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    rule = assignment.rule
    if assignment.update == "IN_BACKWARD":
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


class FusedKernel(Updater):
    """A kernel that updates its own rows. It needs only the rate, and its state looked after."""

    def __init__(self, rule: Rule, kernel: Kernel, rate: Callable[[], float]) -> None:
        super().__init__(rule, kernel.tables)
        self._kernel, self._rate = kernel, rate
        self.has_stale_state = self._take_over(kernel.module)
        hook = kernel.module.register_forward_pre_hook(Hook(self._before_lookup), with_kwargs=True)
        self._own(kernel.module, hook)
        if kernel.tables[0].facts.device == "cpu":  # where FBGEMM has only an assertion for them
            self._own(kernel.module, refuse_merged_lookups(kernel.module))
        self.push_rate()
        if not self.has_stale_state:
            self.reset(kernel.tables)

    def _before_lookup(self, module: Any, _: Any, lookup: dict[str, Any]) -> None:
        """The kernel takes its rate at the lookup, so that is the one moment that is never late."""
        if lookup.get("batch_size_per_feature_per_rank") and not self.spec.fuses_variable_batches:
            raise mistake(
                "unsupported",
                f"{listing(table.name for table in self.tables)} get a batch size for each "
                f"feature, which FBGEMM's {self.rule.optimizer} kernel cannot take",
                "add `update: AT_STEP` to `sparse_optimizer`",
                self.rule.written.optimizer.span,
            )
        if torch.is_grad_enabled():
            self.settle()
        self.push_rate()

    def push_rate(self) -> None:
        self._kernel.module.set_learning_rate(self._rate())

    def shards(self) -> Iterator[Shard]:
        kernel = self._kernel
        states = kernel.module.split_optimizer_states() or [[]] * len(kernel.tables)
        for table, offset, tensors in zip(kernel.tables, kernel.offsets, states, strict=True):
            columns = (tensor if tensor.dim() == 2 else tensor[:, None] for tensor in tensors)
            yield Shard(table, offset, dict(zip(self.spec.state, columns, strict=False)))

    def steps(self) -> dict[Table, int]:
        return dict.fromkeys(self.tables, internals.kernel_step(self._kernel.module))

    def set_steps(self, steps: dict[Table, int]) -> None:
        counts = {*(self.steps() | steps).values()}
        if len(counts) > 1:
            names = listing(table.name for table in self.tables)
            warn(f"{names} share a kernel, so they all go on from step {max(counts)}")
        internals.set_kernel_step(self._kernel.module, max(counts))
