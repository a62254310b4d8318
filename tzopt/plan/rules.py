"""A config's blocks and rules, with all that they inherit filled in."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tzopt.config import schema
from tzopt.config.literals import parse_params
from tzopt.plan import catalog
from tzopt.plan.schedule import Curve, Schedule, fit_schedule

Side = Literal["dense", "sparse"]

_FLAT = Schedule(by_epoch=True)


@dataclass(frozen=True)
class Rule:
    """How some parameters train. A block's own settings are the rule that selects the rest."""

    name: str
    """`dense` or `sparse` for a block, and such as `dense/encoder` for a rule."""
    side: Side
    names: tuple[str, ...] = ()
    """The modules or tables that it selects."""
    pattern: str | None = None
    optimizer: str | None = None
    """Such as `adam` or `custom`; None for a frozen rule."""
    custom_type: str | None = None
    lr: float = 0.0
    lr_scale: float = 1.0
    schedule: Schedule | None = None
    _settings: tuple[tuple[str, Any], ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The optimizer's settings other than `lr`, by the schema's names."""
        return dict(self._settings)

    @property
    def frozen(self) -> bool:
        return self.optimizer is None

    @property
    def needs_epochs(self) -> bool:
        """Whether its rate would be wrong if nothing called `end_epoch()`."""
        return self.schedule is not None and self.schedule.by_epoch and self.schedule != _FLAT

    @property
    def optimizer_class(self) -> str:
        """The class or update rule, for people to read."""
        if self.optimizer is None or self.custom_type:
            return self.custom_type or "frozen"
        if self.side == "dense":
            return catalog.DENSE[self.optimizer].class_path
        return catalog.SPARSE[self.optimizer].class_path or f"sparse {self.optimizer}"

    def curve(self) -> Curve:
        """The rate as a function of the update, or with `by_epoch` of the epoch."""
        return partial(_scaled, (self.schedule or Schedule()).curve(self.lr), self.lr_scale)

    def _with(self, **settings: Any) -> Rule:
        return replace(self, _settings=tuple({**self.settings, **settings}.items()))


def _scaled(curve: Curve, scale: float, t: int) -> float:
    return scale * curve(t)


def optimizer_of(owner: Any, block: Any) -> tuple[str, float, dict[str, Any]]:
    """The name, rate and other settings of the optimizer that `owner` has, or inherits."""
    source = owner if owner.WhichOneof("optimizer") else block
    name = source.WhichOneof("optimizer").removesuffix("_optimizer")
    settings = schema.settings(schema.chosen(source, "optimizer"))
    lr = settings.pop("lr")
    if name == "custom":
        settings = parse_params(settings.get("params", ""))
    if source is not owner:
        lr = owner.lr if owner.HasField("lr") else lr
        if owner.HasField("weight_decay"):
            settings["weight_decay"] = owner.weight_decay
    return name, lr, settings


def custom_type_of(owner: Any, block: Any) -> str | None:
    source = owner if owner.WhichOneof("optimizer") else block
    is_custom = source.WhichOneof("optimizer") == "custom_optimizer"
    return str(source.custom_optimizer.type) if is_custom else None


def rules_of(block: Any, side: Side, updates: int | None, epochs: int | None) -> list[Rule]:
    """The block's rules in order, and last its own settings, if it names an optimizer."""
    rules, uses = [], Counter[str]()
    for message in block.part_optimizers if side == "dense" else block.table_optimizers:
        names = tuple(message.module if side == "dense" else message.table)
        pattern = None if names else message.regex_pattern
        name = f"{side}/{pattern or '+'.join(names)}"
        uses[name] += 1
        rule = Rule(name if uses[name] == 1 else f"{name}#{uses[name]}", side, names, pattern)
        if not message.frozen:
            rule = replace(rule, lr_scale=message.lr_scale)
            rule = _with_training(rule, message, block, updates, epochs)
        rules.append(rule)
    if block.WhichOneof("optimizer"):
        rules.append(_with_training(Rule(side, side), block, block, updates, epochs))
    return rules


def _with_training(
    rule: Rule, owner: Any, block: Any, updates: int | None, epochs: int | None
) -> Rule:
    name, lr, settings = optimizer_of(owner, block)
    schedule = fit_schedule(owner, updates, epochs) or fit_schedule(block, updates, epochs)
    if name == "adafactor" and settings["relative_step"]:
        lr, schedule = 1.0, Schedule("relative_step", (("warmup_init", settings["warmup_init"]),))
    return replace(
        rule,
        optimizer=name,
        custom_type=custom_type_of(owner, block),
        lr=lr,
        schedule=schedule,
        _settings=tuple(settings.items()),
    )
