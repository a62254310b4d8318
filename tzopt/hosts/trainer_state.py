"""The optimizer's part of a Trainer's checkpoint: ours, sharded or not, or a plain Trainer's."""

from __future__ import annotations

import json
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tzopt.checkpoint.api import import_checkpoint, load_checkpoint, save_checkpoint
from tzopt.checkpoint.base import runner_of
from tzopt.checkpoint.format import NESTED, is_ours, share_of
from tzopt.model.param_groups import options_of
from tzopt.optimizer import Optimizer
from tzopt.snapshot import SavedGroup, Snapshot
from tzopt.step.count_tokens import CountTokens
from tzopt.step.plateaus import Plateaus
from tzopt.step.run import Run
from tzopt.step.schedules import Schedules
from tzopt.step.stage import Stage

_SHARDED = "tzopt_optimizer"
_PROGRESS = "tzopt_progress.json"
_ADAMS_STATE = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Of all in a checkpoint, a plain Adam's errors quote only a `step` that is no number. It is bytes,
# since torch's copy of the state garbles a `str`.
_NO_WAY_BACK = (
    b"tzopt wrote this optimizer state, and a plain Trainer cannot use it. Resume with "
    b"tzopt.Trainer, or delete optimizer.pt to go on with a fresh optimizer and schedule"
)


def save(trainer: Any, optimizer: Optimizer, folder: str) -> None:
    """Trainer itself would save only the first rank's share, in a form that only we can read."""
    run = runner_of(optimizer).run
    if trainer.is_fsdp_enabled:
        from accelerate.utils import save_fsdp_model
        from transformers.trainer import get_fsdp_ckpt_kwargs

        accelerator, options = trainer.accelerator, get_fsdp_ckpt_kwargs()
        plugin = accelerator.state.fsdp_plugin
        save_fsdp_model(plugin, accelerator, trainer.model, folder, **options)
    if is_sharded := trainer.is_fsdp_enabled or share_of(run):
        save_checkpoint(Path(folder, _SHARDED), nn.Module(), optimizer)
    if trainer.args.should_save:
        ours = None if is_sharded else optimizer.state_dict()
        plain, scheduler = _as_plain(trainer, run, ours)
        torch.save(plain | ({NESTED: ours} if ours else {}), Path(folder, "optimizer.pt"))
        torch.save(scheduler, Path(folder, "scheduler.pt"))


def save_progress(optimizer: Optimizer, folder: str) -> None:
    """The place in the schedules, which outlives `save_only_model` as Trainer's own step does."""
    run = runner_of(optimizer).run
    snapshot = Snapshot(groups=[SavedGroup(run.names_in(group), {}) for group in run.groups])
    run.clock.save(snapshot)
    for stage in _stages_of_progress(run):
        stage.save(snapshot)
    groups = [(group.parameters, group.values) for group in snapshot.groups if group.values]
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, _PROGRESS).write_text(json.dumps({"clock": snapshot.values, "groups": groups}))


def load_progress(optimizer: Optimizer, checkpoint: str | None, steps: int) -> None:
    """For a resume without an optimizer. Of a plain Trainer's run, only its `steps` are known."""
    run = runner_of(optimizer).run
    message = f"{checkpoint or 'the checkpoint'} has no optimizer, so its state starts afresh"
    run.recipe.warn("lost-state", message, "save without `save_only_model`")
    updates = steps // run.recipe.accumulation_steps
    snapshot = Snapshot({"updates": updates, "steps": steps, "epoch": 0})
    if checkpoint and (file := Path(checkpoint, _PROGRESS)).exists():
        saved = json.loads(file.read_text())
        groups = [SavedGroup(names, {}, values) for names, values in saved["groups"]]
        snapshot = Snapshot(saved["clock"], groups=groups)
    with Schedules.of(run).moving():
        run.clock.load(snapshot)
        for stage in _stages_of_progress(run):
            stage.find_missing(snapshot)  # which refuses a run that did not count its tokens
            stage.load(snapshot)


def _stages_of_progress(run: Run) -> list[Stage]:
    return [run.stages[kind] for kind in (CountTokens, Plateaus) if kind in run.stages]


def load(trainer: Any, optimizer: Optimizer, checkpoint: str) -> bool:
    """Returns whether there was any state. Trainer has loaded the weights."""
    folder = Path(checkpoint)
    files = [file for name in ("optimizer.pt", "optimizer.bin") if (file := folder / name).exists()]
    if (folder / _SHARDED).exists():
        load_checkpoint(folder / _SHARDED, nn.Module(), optimizer)
    elif (folder / "optimizer_0").exists():  # a plain Trainer's, under FSDP
        import_checkpoint(folder / "optimizer_0", nn.Module(), optimizer, _updates(folder))
    elif not files:
        return False
    elif is_ours(state := torch.load(files[0], map_location="cpu", weights_only=True)):
        optimizer.load_state_dict(state)
    else:
        names = [*chain(*_plain_groups(trainer))] if len(state["param_groups"]) > 1 else None
        optimizer.import_state(state, _updates(folder), names)
    return True


def _updates(folder: Path) -> int | None:
    """Its scheduler's count, which like ours leaves out the steps that overflowed."""
    file = folder / "scheduler.pt"
    return torch.load(file, weights_only=True).get("last_epoch") if file.exists() else None


def _plain_groups(trainer: Any) -> list[list[str]]:
    """Trainer's optimizer has the parameters that decay, and then the others."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    names = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    return [[n for n in names if n in decaying], [n for n in names if n not in decaying]]


def _as_plain(
    trainer: Any, run: Run, state: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dicts of a plain Trainer's optimizer and scheduler, so that a run can go back.

    They share the tensors of our `state`, which is None if it is sharded.
    """
    names, weights = _plain_groups(trainer), dict(trainer.model.named_parameters())
    order = [weights[name] for group in names for name in group]
    places = iter(range(len(order)))
    groups = [{"params": [next(places) for _ in group]} for group in names]
    adamws = {
        parameter: options_of(group.options)
        | {"initial_lr": rule.lr * rule.lr_scale * group.planned.lr_factor}
        for group in run.groups
        if (rule := group.planned.rule).optimizer_class == "torch.optim.AdamW"
        for parameter in group.parameters
    }
    # An empty group needs options too.
    options = [[adamws.get(order[place]) for place in g["params"] or [0]] for g in groups]
    if not state or any(o is None or o != same[0] for same in options for o in same):
        return {"state": {0: {"step": _NO_WAY_BACK}}, "param_groups": groups}, {}
    entries = (state["state"].get(run.names[parameter], {}) for parameter in order)
    optimizer: dict[str, Any] = {
        "state": {
            place: {key: entry[key] for key in _ADAMS_STATE if key in entry}
            for place, entry in enumerate(entries)
        },
        "param_groups": [g | (same[0] or {}) for g, same in zip(groups, options, strict=True)],
    }
    rates = [group["initial_lr"] for group in optimizer["param_groups"]]
    return optimizer, {"last_epoch": run.clock.updates, "base_lrs": rates, "lr_lambdas": []}
