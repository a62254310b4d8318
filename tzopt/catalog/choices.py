"""The schema's enums that the code branches on. Each equals its name, and prints as that."""

from __future__ import annotations

from enum import Enum


class Choice(str, Enum):
    __str__ = str.__str__


class HalfPrecision(Choice):
    NATIVE = "NATIVE"
    MASTER_WEIGHTS = "MASTER_WEIGHTS"
    STOCHASTIC = "STOCHASTIC"


class OnNonfinite(Choice):
    APPLY = "APPLY"
    SKIP = "SKIP"
    RAISE = "RAISE"


class ScheduleUnit(Choice):
    UPDATES = "UPDATES"
    STEPS = "STEPS"
    TOKENS = "TOKENS"


class UpdateMode(Choice):
    IN_BACKWARD = "IN_BACKWARD"
    AT_STEP = "AT_STEP"


class ClippingType(Choice):
    NORM = "norm"
    VALUE = "value"


class AverageStart(Choice):
    FIRST_UPDATE = "FIRST_UPDATE"
    INITIAL_WEIGHTS = "INITIAL_WEIGHTS"


class Ramp(Choice):
    NONE = "NONE"
    POWER = "POWER"
    RATIO = "RATIO"
    EXPONENTIAL = "EXPONENTIAL"
    DEBIASED = "DEBIASED"
