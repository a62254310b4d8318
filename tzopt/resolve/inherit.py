"""From sections to the Recipe. This is the one place where anything is inherited."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tzopt.catalog.choices import (
    AverageStart,
    ClippingType,
    HalfPrecision,
    OnNonfinite,
    Ramp,
    ScheduleUnit,
    UpdateMode,
)
from tzopt.catalog.schedule import OPEN, Schedule
from tzopt.diagnostics import Section
from tzopt.resolve.fit import schedule_of, varying_of
from tzopt.resolve.recipe import (
    MAX_SKIPPED_UPDATES,
    Averaging,
    Clipping,
    LayerDecay,
    LossScaling,
    Recipe,
    Spikes,
)
from tzopt.resolve.rule import Clamp, Origin, Rule, Side, Written
from tzopt.resolve.selector import Selector

SIDES: tuple[Side, ...] = ("sparse", "dense")
_RULES_FIELD = {"sparse_optimizer": "table_optimizers", "dense_optimizer": "part_optimizers"}

_Lengths = tuple[float, float, ScheduleUnit]
"""Of the run in its unit and in epochs, and that unit."""


def rule_sections(block: Section) -> list[Section]:
    return block.children.get(_RULES_FIELD.get(block.name, ""), [])


def resolve(root: Section, is_pipeline: bool = False) -> Recipe:
    """It takes a config with mistakes too, so that the checks can report them all."""
    blocks = {side: root.child(f"{side}_optimizer") or Section() for side in SIDES}
    window, steps = root["gradient_accumulation_steps"] or 1, root["num_steps"] or None
    epochs, flushes = root["num_epochs"] or None, root["partial_window"] == "FLUSH"
    updates = steps and _count_updates(steps, window, epochs or 1, flushes)
    unit, tokens = ScheduleUnit(root["schedule_unit"] or "UPDATES"), root["num_tokens"] or None
    if tokens and "schedule_unit" in root.damaged:  # so that only its own mistake is reported
        unit = ScheduleUnit.TOKENS
    length = {ScheduleUnit.STEPS: steps, ScheduleUnit.TOKENS: tokens}.get(unit, updates)
    lengths = (length or OPEN, epochs or OPEN, unit)
    scaler, ema = root.child("grad_scaler"), blocks["dense"].child("ema")
    no_decay, layers = blocks["dense"].child("no_decay"), blocks["dense"].child("layer_decay")
    most_skips, spikes = root["max_skipped_updates"], root.child("skip_spikes")
    return Recipe(
        rules=tuple(rule for side in SIDES for rule in _rules(blocks[side], side, lengths)),
        steps=steps,
        updates=updates,
        epochs=epochs,
        tokens=tokens if unit is ScheduleUnit.TOKENS else None,
        unit=unit,
        length=length,
        accumulation_steps=window,
        flushes=flushes and window > 1,
        on_nonfinite=OnNonfinite(root["on_nonfinite"] or "SKIP"),
        is_guard_written=root["on_nonfinite"] in ("SKIP", "RAISE"),
        spikes=Spikes(**spikes.settings()) if spikes else None,
        max_skipped_updates=MAX_SKIPPED_UPDATES if most_skips is None else most_skips,
        tracks_norms=bool(root["track_grad_norms"]),
        clipping=_clipping(root.child("grad_clipping")),
        loss_scaling=LossScaling(**scaler.settings()) if scaler else None,
        averaging=_averaging(ema, lengths) if ema else None,
        no_decay=no_decay["regex_pattern"] if no_decay else None,
        no_decay_also=no_decay["also"] if no_decay else (),
        no_decay_like_trainer=bool(no_decay and no_decay["like_trainer"]),
        layer_decay=LayerDecay(layers["decay"], layers["layers"]) if layers else None,
        allowed=root["allow"] or (),
        strict_sides=tuple(side for side in SIDES if blocks[side]["strict_matching"]),
        shards_state=bool(blocks["dense"]["enable_state_sharding"]),
        compiles=bool(blocks["dense"]["compile"]),
        half_precision=HalfPrecision(blocks["dense"]["half_precision"] or "MASTER_WEIGHTS"),
        rounds_tables_at_random=blocks["sparse"]["stochastic_rounding"],
        settings=_settings_by_path(root),
        is_pipeline=is_pipeline,
        written=root,
    )


def _settings_by_path(section: Section, prefix: str = "") -> dict[str, Any]:
    found = {prefix + name: value for name, value in section.settings().items()}
    of_rules = [section.child("optimizer"), section.child("learning_rate"), *rule_sections(section)]
    if section.name in _RULES_FIELD:
        of_rules += section.children.get("vary", [])
    skipped = set(of_rules)
    for name, children in section.children.items():
        for index, child in enumerate(children):
            if child not in skipped:
                path = f"{prefix}{name}[{index}]." if len(children) > 1 else f"{prefix}{name}."
                found |= _settings_by_path(child, path)
    return found


def _count_updates(steps: int, window: int, epochs: int, flushes: bool) -> int:
    if flushes and window > 1:
        return min(steps, epochs * math.ceil(steps / (epochs * window)))
    return math.ceil(steps / window)


def _averaging(ema: Section, lengths: _Lengths) -> Averaging:
    curve = next(iter(varying_of(ema, *lengths).values()), None)
    settings = ema.settings()
    settings.update(start=AverageStart(ema["start"]), ramp=Ramp(ema["ramp"]))
    return Averaging(**settings, varying_decay=curve, written=ema)


def _clipping(written: Section | None) -> Clipping | None:
    if written is None or (kind := written["clipping_type"].lower()) == "none":
        return None
    return Clipping(**written.settings())._replace(clipping_type=ClippingType(kind))


def _rules(block: Section, side: Side, lengths: _Lengths) -> list[Rule]:
    optimizer, schedule = block.child("optimizer"), schedule_of(block, *lengths)
    rules, uses, varying = [], Counter[str](), varying_of(block, *lengths)
    for section in rule_sections(block):
        selector = Selector.of(section)
        uses[name := f"{side}/{selector.label}"] += 1
        name = name if uses[name] == 1 else f"{name}#{uses[name]}"
        rule = Rule(name, side, Origin.RULE, selector, written=Written(section))
        if not section["frozen"]:
            own = schedule_of(section, *lengths) if not section.lacks("learning_rate") else schedule
            if own and section.has("first_step"):
                own = replace(own, first_step=section["first_step"])
            rule = inherit(rule, optimizer, own, varying)
            clamp = section.child("clamp")
            rule = replace(
                rule,
                varying=tuple((dict(rule.varying) | varying_of(section, *lengths)).items()),
                frozen_updates=section["frozen_updates"] or 0,
                frozen_epochs=section["frozen_epochs"] or 0,
                clamp=Clamp(**clamp.settings()) if clamp else None,
            )
        rules.append(rule)
    if optimizer:
        rest = Rule(side, side, Origin.BLOCK, written=Written(block))
        rules.append(inherit(rest, None, schedule, varying))
    return [_with_update(rule, block) for rule in rules] if side == "sparse" else rules


def _with_update(rule: Rule, block: Section) -> Rule:
    owner = rule.written.rule if rule.written.rule.has("update") else block
    update = None if owner["update"] in (None, "AUTO") else UpdateMode(owner["update"])
    return replace(rule, update=update, written=rule.written._replace(update=owner.at("update")))


def inherit(
    rule: Rule,
    block_optimizer: Section | None,
    schedule: Schedule | None,
    varying: Mapping[str, Schedule],
) -> Rule:
    """`rule`, with the optimizer of its own section or else its block's, under `schedule`.

    `varying` are the block's curves.
    """
    section = rule.written.rule
    optimizer = section.child("optimizer")
    if block_optimizer and section.lacks("optimizer"):
        # A caller's group may replace any setting, and a config's rule only these two.
        replaced = section.values if rule.is_callers else ("lr", "weight_decay")
        optimizer = block_optimizer.overridden(section, *(n for n in replaced if n != "lr_scale"))
    if optimizer is None:  # the checks report it
        return replace(rule, written=Written(section, schedule=schedule))
    rule = replace(rule, optimizer=optimizer.name.removesuffix("_optimizer"))
    settings = rule.spec.settings(optimizer)
    own_schedule = rule.spec.own_schedule(settings)
    return replace(
        rule,
        custom_type=optimizer["type"] if rule.spec.is_plugin else None,
        library=optimizer["library"],
        lr=1.0 if own_schedule else optimizer["lr"],
        lr_scale=section.values.get("lr_scale", 1.0),
        schedule=own_schedule or schedule,
        values=tuple(settings.items()),
        varying=tuple(pair for pair in varying.items() if _inherits_curve(rule, pair[0])),
        written=Written(section, optimizer, schedule),
    )


def _inherits_curve(rule: Rule, setting: str) -> bool:
    """A curve of `lr_scale` comes with the schedule, and any other with the optimizer."""
    section = rule.written.rule
    if rule.origin is Origin.BLOCK:
        return True
    if setting == "lr_scale":
        return section.lacks("learning_rate")
    return section.lacks("optimizer", setting)
