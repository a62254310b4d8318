"""`build` inside TorchEasyRec's trainer, which goes on saving folders that its stock code reads."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tzopt import compiler
from tzopt.checkpoint import api
from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.fit import other_shape
from tzopt.checkpoint.importing.conversion import with_torchrecs_keys
from tzopt.checkpoint.importing.folders import AVERAGES_COUNT, epoch_in
from tzopt.checkpoint.storage import reader
from tzopt.diagnostics import listing
from tzopt.distributed.failure import NOTHING_LOADED, PARTLY_LOADED, fail_on_all_ranks
from tzopt.distributed.ranks import is_first_rank
from tzopt.model.copying import fill, pieces_of
from tzopt.model.wrappers import embedding_names, plain_name
from tzopt.optimizer import Optimizer
from tzopt.snapshot import CheckpointError, Snapshot
from tzopt.step.average import Average
from tzopt.step.runner import StepRunner

if TYPE_CHECKING:
    from tzopt.protos.train_pb2 import TrainConfig

logger = logging.getLogger("tzopt")


def build(train_config: TrainConfig, model: nn.Module) -> TrainerOptimizer:
    """As `tzopt.build`, with what the trainer expects of its optimizer."""
    return TrainerOptimizer(runner_of(compiler.build(train_config, model)))


class DenseEMA:
    """The averages, as the trainer evaluates, saves and exports them."""

    def __init__(self, average: Average) -> None:
        self._average = average

    def average_parameters(self) -> AbstractContextManager[None]:
        return self._average.swapped_in()

    def state_dict(self) -> dict[str, Tensor]:
        self._average.save(saved := Snapshot())
        unstarted = set(saved.values["ema_unstarted"])
        averages = {n: entry["ema"] for n, entry in saved.entries.items() if n not in unstarted}
        return averages | {AVERAGES_COUNT: torch.tensor(saved.values["ema_updates"])}


class TrainerOptimizer(Optimizer):
    """What this module's `build` returns."""

    def __init__(self, runner: StepRunner) -> None:
        super().__init__(runner)
        average = runner.run.stage(Average)
        self.dense_ema = DenseEMA(average) if average else None
        """For the trainer's variable of that name. It is None without `ema`."""
        self._gradients: dict[str, Tensor | None] = {}
        self.register_step_pre_hook(TrainerOptimizer._keep_gradients)

    def _keep_gradients(self: Any, *_: object) -> None:
        """The trainer summarises them after the step, which may take them off the parameters."""
        self._gradients = {name: parameter.grad for parameter, name in self._run.names.items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients = {}
        super().zero_grad(set_to_none)

    @property
    def params(self) -> dict[str, Tensor]:
        """For TensorBoard: what trains on this rank, with the gradients of the last batch."""
        weights, shown = self._run.inventory.model.state_dict(), {}
        for name in self._run.names.values():
            if type(weight := weights[name]) is Tensor:
                weight = weight.detach()
                weight.grad = self._gradients.get(name)
            if pieces_of(weight):
                shown[name] = weight
        return shown

    def state_dict(self) -> dict[str, Any]:
        """The tables' state is under the keys at which the stock trainer looks for it."""
        state = super().state_dict()
        entries, rules = state.get("state", {}), {a.name: a.rule for a in self.plan.assignments}
        for table in (t for t in self._run.inventory.tables if t.facts.parameter in entries):
            name = table.facts.parameter
            entries[name] = with_torchrecs_keys(entries[name], table, rules[name].sparse_spec)
        return state

    def restore(
        self, path: str, param_map: str = "", *, fine_tune: bool, ignore_optimizer: bool = False
    ) -> None:
        """Load a `model.ckpt-N` of this trainer or of the stock one. Call it on every rank.

        `param_map` is the path in `fine_tune_ckpt_param_map`. `fine_tune` restarts the schedules.
        With `ignore_optimizer` the weights and their averages load, and the moments start afresh.
        """
        model = self._run.inventory.model
        with reader.opened(path, weights_only=True) as tree:
            saved, live = tree.get("model", {}), model.state_dict()
            with fail_on_all_ranks(NOTHING_LOADED):
                sources = _sources(param_map, saved, live, fine_tune) if param_map else {}
            names = {
                old: new for new, old in sources.items() if old not in live and new not in saved
            }
            options = {"reset_mismatched": True, "restart_schedules": fine_tune, "grow_rows": True}
            if ignore_optimizer or "optimizer" not in tree:
                api.import_tree(tree, path, model, self, None, names, **options, takes_state=False)
            else:
                api.import_checkpoint(path, model, self, names=names, **options)
            with fail_on_all_ranks(PARTLY_LOADED):
                _copy_overlaps(model, saved, sources, names)
        # Where an epoch ends at a step that is saved already, the trainer rewrites only this count.
        if not fine_tune and (epoch := epoch_in(path)) > self.epoch:
            self._runner.flush_epoch()
            self._runner.reach_epoch(epoch)


def _sources(
    param_map: str, saved: reader.Tree, live: Mapping[str, Any], fine_tune: bool
) -> dict[str, str]:
    """For each weight that the map has a use for, the name of the saved one that it starts from."""
    try:
        lines = Path(param_map).read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"`fine_tune_ckpt_param_map` cannot be read: {error}") from error
    sources = {}
    for number, line in enumerate(lines, 1):
        if not (words := line.split()) or words[0].startswith("state."):  # it follows its weight
            continue
        if len(words) != 2:
            raise CheckpointError(
                f"{param_map}:{number}: write a weight's name in the model, then in the checkpoint"
            )
        new, old = words
        if new in saved and not fine_tune:
            continue  # the run that is resumed has applied this line
        if new in live and old in saved:
            sources[new] = old
        else:
            lacking = (
                f"the checkpoint has no `{old}`" if new in live else f"the model has no `{new}`"
            )
            _log(f"without line {number} of {param_map}, since {lacking}")
    return sources


@torch.no_grad()
def _copy_overlaps(
    model: nn.Module, saved: reader.Tree, sources: Mapping[str, str], names: Mapping[str, str]
) -> None:
    """Stock also copies one weight into another, and what fits into one of another shape."""
    live, embeddings, copied = model.state_dict(), embedding_names(model), []
    for name, weight in live.items():
        stored = saved.get(old := sources.get(name, name))
        if not (
            isinstance(stored, reader.StoredTensor) and len(stored.shape) == len(weight.size())
        ):
            continue
        misfit = other_shape(stored.shape, weight.size(), plain_name(name) in embeddings)
        is_reshaped = misfit and not misfit.has_grown and stored.dtype.is_floating_point
        if is_reshaped or names.get(old, old) != name:
            fill([(stored, weight)])
            copied.append(name)
    if copied:
        model.load_state_dict(live)
        _log(f"with as much of the saved weights as fits in {listing(copied)}")


def _log(note: str) -> None:
    if is_first_rank():
        logger.warning("resuming %s", note)
