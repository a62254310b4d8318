"""A config's rules, planned even where the length of the run is not known."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tzopt.cli.course import Course
from tzopt.cli.options import users_code
from tzopt.config.diagnostics import ConfigError
from tzopt.plan.plan import Plan
from tzopt.plan.planner import plan_without_model, run_length
from tzopt.plan.rules import Rule
from tzopt.protos.train_pb2 import TrainConfig

# What differs between the plans for these two lengths is what depends on the length.
_STAND_INS = (2**32 - 1, 2**31)


@dataclass(frozen=True)
class Outline:
    config: TrainConfig
    """With a stand-in for each length that is not known."""
    plan: Plan
    updates: int | None
    epochs: int | None
    unfitted: dict[str, str]
    """For each rule whose schedule needs such a length, its words, with `?` for what is open."""

    def course(self, rule: Rule) -> Course:
        return Course.of(rule, self.updates, self.epochs)


def outline(config: TrainConfig) -> Outline:
    configs = [_with_lengths(config, length) for length in _STAND_INS]
    try:
        with users_code("a custom schedule fails"):
            plan, other = map(plan_without_model, configs)
    except ConfigError as error:  # with every length given, only a plugin is left to blame
        advice = "" if error.__cause__ else "; here, pass `--import MODULE`"
        raise ConfigError(f"{error}{advice}") from error
    unfitted = {
        rule.name: _common_words(str(rule.schedule), str(twin.schedule))
        for rule, twin in zip(plan.rules, other.rules, strict=True)
        if rule.schedule != twin.schedule
    }
    return Outline(configs[0], plan, *run_length(config), unfitted)


def _with_lengths(config: TrainConfig, length: int) -> TrainConfig:
    copy = TrainConfig()
    copy.CopyFrom(config)
    copy.num_steps, copy.num_epochs = config.num_steps or length, config.num_epochs or length
    return copy


def _common_words(one: str, other: str) -> str:
    pieces = (re.split(r"([ ,;()])", text) for text in (one, other))
    return "".join(a if a == b else "?" for a, b in zip(*pieces, strict=False))
