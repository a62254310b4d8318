"""The check behind `tzopt check --deep`: construct each custom optimizer and schedule."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tzopt.catalog.schedule import Schedule
from tzopt.diagnostics import ConfigError, Report, Section
from tzopt.plugins.optimizers import construct, dense_class, group_options
from tzopt.resolve.recipe import Recipe


def check_plugins(recipe: Recipe, report: Report) -> None:
    for rule in recipe.rules:
        if rule.custom_type and not rule.written.optimizer.damaged:
            with _reporting(rule.written.optimizer, report):
                weight = torch.nn.Parameter(torch.zeros(2, 2))
                arguments = rule.dense_spec.arguments(rule.lr, rule.settings)
                cls = dense_class(rule)
                group = {"params": [weight], **group_options(cls, arguments)}
                construct(rule, cls, [group], arguments)
        if rule.written.schedule:
            _check_schedule(rule.written.schedule, report)


def _check_schedule(schedule: Schedule, report: Report) -> None:
    for phase in schedule.phases:
        _check_schedule(phase.schedule, report)
    if schedule.written.has("type") and not schedule.written.damaged:
        with _reporting(schedule.written, report):
            schedule.curve(1.0)(1)


@contextmanager
def _reporting(written: Section, report: Report) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a plugin may raise anything
        message, help = str(error), "check `type` and `params`"
        if isinstance(error, ConfigError) and error.diagnostics:
            message, help = error.diagnostics[0].message, error.diagnostics[0].help
        is_unseen = report.withdraw("unseen-plugin", written.at("type"))
        report.add("bad-plugin", written.at("type" if is_unseen else "params"), message[:500], help)
