"""Our state as a plain Trainer's optimizer and scheduler read it, so that a run can go back."""

from __future__ import annotations

from typing import Any

from tzopt.model.param_groups import options_of
from tzopt.step.run import Run

_ADAMS_STATE = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Of all in a checkpoint, a plain Adam's errors quote only a `step` that is no number. It is bytes,
# since torch's copy of the state garbles a `str`.
_NO_WAY_BACK = (
    b"tzopt wrote this optimizer state, and a plain Trainer cannot use it. Resume with "
    b"tzopt.Trainer, or delete optimizer.pt to go on with a fresh optimizer and schedule"
)


def plain_groups(trainer: Any) -> list[list[str]]:
    """Trainer's optimizer has the parameters that decay, and then the others."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    names = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    return [[n for n in names if n in decaying], [n for n in names if n not in decaying]]


def as_plain(
    trainer: Any, run: Run, state: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The two state dicts. They share the tensors of our `state`, which is None if sharded."""
    names, weights = plain_groups(trainer), dict(trainer.model.named_parameters())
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
