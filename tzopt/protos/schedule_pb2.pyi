from tzopt.protos import constraints_pb2 as _constraints_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConstantLR(_message.Message):
    __slots__ = ("warmup_learning_rate", "warmup_size", "warmup_ratio", "by_epoch")
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    warmup_learning_rate: float
    warmup_size: int
    warmup_ratio: float
    by_epoch: bool
    def __init__(self, warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., by_epoch: bool = ...) -> None: ...

class ExponentialDecayLR(_message.Message):
    __slots__ = ("decay_size", "decay_factor", "staircase", "warmup_learning_rate", "warmup_size", "min_learning_rate", "by_epoch", "warmup_ratio", "hold_size")
    DECAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    DECAY_FACTOR_FIELD_NUMBER: _ClassVar[int]
    STAIRCASE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    HOLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    decay_size: int
    decay_factor: float
    staircase: bool
    warmup_learning_rate: float
    warmup_size: int
    min_learning_rate: float
    by_epoch: bool
    warmup_ratio: float
    hold_size: int
    def __init__(self, decay_size: _Optional[int] = ..., decay_factor: _Optional[float] = ..., staircase: bool = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., by_epoch: bool = ..., warmup_ratio: _Optional[float] = ..., hold_size: _Optional[int] = ...) -> None: ...

class ManualStepLR(_message.Message):
    __slots__ = ("schedule_sizes", "learning_rates", "warmup", "by_epoch")
    SCHEDULE_SIZES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    schedule_sizes: _containers.RepeatedScalarFieldContainer[int]
    learning_rates: _containers.RepeatedScalarFieldContainer[float]
    warmup: bool
    by_epoch: bool
    def __init__(self, schedule_sizes: _Optional[_Iterable[int]] = ..., learning_rates: _Optional[_Iterable[float]] = ..., warmup: bool = ..., by_epoch: bool = ...) -> None: ...

class CosineAnnealingLR(_message.Message):
    __slots__ = ("T_max", "min_learning_rate", "warmup_learning_rate", "warmup_size", "by_epoch", "warmup_ratio")
    T_MAX_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    T_max: int
    min_learning_rate: float
    warmup_learning_rate: float
    warmup_size: int
    by_epoch: bool
    warmup_ratio: float
    def __init__(self, T_max: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., by_epoch: bool = ..., warmup_ratio: _Optional[float] = ...) -> None: ...

class CosineAnnealingWarmRestartsLR(_message.Message):
    __slots__ = ("T_0", "T_mult", "min_learning_rate", "warmup_learning_rate", "warmup_size", "by_epoch", "warmup_ratio")
    T_0_FIELD_NUMBER: _ClassVar[int]
    T_MULT_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    T_0: int
    T_mult: int
    min_learning_rate: float
    warmup_learning_rate: float
    warmup_size: int
    by_epoch: bool
    warmup_ratio: float
    def __init__(self, T_0: _Optional[int] = ..., T_mult: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., by_epoch: bool = ..., warmup_ratio: _Optional[float] = ...) -> None: ...

class LinearDecayLR(_message.Message):
    __slots__ = ("decay_size", "hold_size", "min_learning_rate", "warmup_learning_rate", "warmup_size", "warmup_ratio", "by_epoch")
    DECAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    decay_size: int
    hold_size: int
    min_learning_rate: float
    warmup_learning_rate: float
    warmup_size: int
    warmup_ratio: float
    by_epoch: bool
    def __init__(self, decay_size: _Optional[int] = ..., hold_size: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., by_epoch: bool = ...) -> None: ...

class PolynomialDecayLR(_message.Message):
    __slots__ = ("decay_size", "hold_size", "min_learning_rate", "warmup_learning_rate", "warmup_size", "warmup_ratio", "by_epoch", "power")
    DECAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    POWER_FIELD_NUMBER: _ClassVar[int]
    decay_size: int
    hold_size: int
    min_learning_rate: float
    warmup_learning_rate: float
    warmup_size: int
    warmup_ratio: float
    by_epoch: bool
    power: float
    def __init__(self, decay_size: _Optional[int] = ..., hold_size: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., by_epoch: bool = ..., power: _Optional[float] = ...) -> None: ...

class InverseSqrtLR(_message.Message):
    __slots__ = ("warmup_learning_rate", "warmup_size", "warmup_ratio", "by_epoch")
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    warmup_learning_rate: float
    warmup_size: int
    warmup_ratio: float
    by_epoch: bool
    def __init__(self, warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., by_epoch: bool = ...) -> None: ...

class PiecewiseConstantLR(_message.Message):
    __slots__ = ("boundaries", "learning_rates", "factors", "by_epoch")
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    learning_rates: _containers.RepeatedScalarFieldContainer[float]
    factors: _containers.RepeatedScalarFieldContainer[float]
    by_epoch: bool
    def __init__(self, boundaries: _Optional[_Iterable[int]] = ..., learning_rates: _Optional[_Iterable[float]] = ..., factors: _Optional[_Iterable[float]] = ..., by_epoch: bool = ...) -> None: ...

class JoinedLR(_message.Message):
    __slots__ = ("phases", "by_epoch")
    PHASES_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    phases: _containers.RepeatedCompositeFieldContainer[Phase]
    by_epoch: bool
    def __init__(self, phases: _Optional[_Iterable[_Union[Phase, _Mapping]]] = ..., by_epoch: bool = ...) -> None: ...

class Phase(_message.Message):
    __slots__ = ("size", "lr", "first_step", "constant_learning_rate", "exponential_decay_learning_rate", "manual_step_learning_rate", "cosine_annealing_learning_rate", "cosine_annealing_warm_restarts_learning_rate", "linear_decay_learning_rate", "polynomial_decay_learning_rate", "inverse_sqrt_learning_rate", "piecewise_constant_learning_rate", "joined_learning_rate", "custom_learning_rate", "segmented_learning_rate", "plateau_learning_rate")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    EXPONENTIAL_DECAY_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MANUAL_STEP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    COSINE_ANNEALING_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    COSINE_ANNEALING_WARM_RESTARTS_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    LINEAR_DECAY_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    POLYNOMIAL_DECAY_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INVERSE_SQRT_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    PIECEWISE_CONSTANT_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    JOINED_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SEGMENTED_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    PLATEAU_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    size: int
    lr: float
    first_step: int
    constant_learning_rate: ConstantLR
    exponential_decay_learning_rate: ExponentialDecayLR
    manual_step_learning_rate: ManualStepLR
    cosine_annealing_learning_rate: CosineAnnealingLR
    cosine_annealing_warm_restarts_learning_rate: CosineAnnealingWarmRestartsLR
    linear_decay_learning_rate: LinearDecayLR
    polynomial_decay_learning_rate: PolynomialDecayLR
    inverse_sqrt_learning_rate: InverseSqrtLR
    piecewise_constant_learning_rate: PiecewiseConstantLR
    joined_learning_rate: JoinedLR
    custom_learning_rate: CustomLR
    segmented_learning_rate: SegmentedLR
    plateau_learning_rate: PlateauLR
    def __init__(self, size: _Optional[int] = ..., lr: _Optional[float] = ..., first_step: _Optional[int] = ..., constant_learning_rate: _Optional[_Union[ConstantLR, _Mapping]] = ..., exponential_decay_learning_rate: _Optional[_Union[ExponentialDecayLR, _Mapping]] = ..., manual_step_learning_rate: _Optional[_Union[ManualStepLR, _Mapping]] = ..., cosine_annealing_learning_rate: _Optional[_Union[CosineAnnealingLR, _Mapping]] = ..., cosine_annealing_warm_restarts_learning_rate: _Optional[_Union[CosineAnnealingWarmRestartsLR, _Mapping]] = ..., linear_decay_learning_rate: _Optional[_Union[LinearDecayLR, _Mapping]] = ..., polynomial_decay_learning_rate: _Optional[_Union[PolynomialDecayLR, _Mapping]] = ..., inverse_sqrt_learning_rate: _Optional[_Union[InverseSqrtLR, _Mapping]] = ..., piecewise_constant_learning_rate: _Optional[_Union[PiecewiseConstantLR, _Mapping]] = ..., joined_learning_rate: _Optional[_Union[JoinedLR, _Mapping]] = ..., custom_learning_rate: _Optional[_Union[CustomLR, _Mapping]] = ..., segmented_learning_rate: _Optional[_Union[SegmentedLR, _Mapping]] = ..., plateau_learning_rate: _Optional[_Union[PlateauLR, _Mapping]] = ...) -> None: ...

class SegmentedLR(_message.Message):
    __slots__ = ("start", "start_factor", "segments", "by_epoch")
    START_FIELD_NUMBER: _ClassVar[int]
    START_FACTOR_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    start: float
    start_factor: float
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    by_epoch: bool
    def __init__(self, start: _Optional[float] = ..., start_factor: _Optional[float] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., by_epoch: bool = ...) -> None: ...

class Vary(_message.Message):
    __slots__ = ("setting", "start", "start_factor", "segments", "by_epoch")
    SETTING_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    START_FACTOR_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    setting: str
    start: float
    start_factor: float
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    by_epoch: bool
    def __init__(self, setting: _Optional[str] = ..., start: _Optional[float] = ..., start_factor: _Optional[float] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., by_epoch: bool = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("to", "to_factor", "size", "ratio", "shape")
    class Shape(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LINEAR: _ClassVar[Segment.Shape]
        COSINE: _ClassVar[Segment.Shape]
        EXPONENTIAL: _ClassVar[Segment.Shape]
        SQRT: _ClassVar[Segment.Shape]
    LINEAR: Segment.Shape
    COSINE: Segment.Shape
    EXPONENTIAL: Segment.Shape
    SQRT: Segment.Shape
    TO_FIELD_NUMBER: _ClassVar[int]
    TO_FACTOR_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    to: float
    to_factor: float
    size: float
    ratio: float
    shape: Segment.Shape
    def __init__(self, to: _Optional[float] = ..., to_factor: _Optional[float] = ..., size: _Optional[float] = ..., ratio: _Optional[float] = ..., shape: _Optional[_Union[Segment.Shape, str]] = ...) -> None: ...

class PlateauLR(_message.Message):
    __slots__ = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_learning_rate", "metric", "warmup_learning_rate", "warmup_size", "warmup_ratio", "by_epoch")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MIN: _ClassVar[PlateauLR.Mode]
        MAX: _ClassVar[PlateauLR.Mode]
    MIN: PlateauLR.Mode
    MAX: PlateauLR.Mode
    class ThresholdMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RELATIVE: _ClassVar[PlateauLR.ThresholdMode]
        ABSOLUTE: _ClassVar[PlateauLR.ThresholdMode]
    RELATIVE: PlateauLR.ThresholdMode
    ABSOLUTE: PlateauLR.ThresholdMode
    MODE_FIELD_NUMBER: _ClassVar[int]
    FACTOR_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_MODE_FIELD_NUMBER: _ClassVar[int]
    COOLDOWN_FIELD_NUMBER: _ClassVar[int]
    MIN_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    WARMUP_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    mode: PlateauLR.Mode
    factor: float
    patience: int
    threshold: float
    threshold_mode: PlateauLR.ThresholdMode
    cooldown: int
    min_learning_rate: float
    metric: str
    warmup_learning_rate: float
    warmup_size: int
    warmup_ratio: float
    by_epoch: bool
    def __init__(self, mode: _Optional[_Union[PlateauLR.Mode, str]] = ..., factor: _Optional[float] = ..., patience: _Optional[int] = ..., threshold: _Optional[float] = ..., threshold_mode: _Optional[_Union[PlateauLR.ThresholdMode, str]] = ..., cooldown: _Optional[int] = ..., min_learning_rate: _Optional[float] = ..., metric: _Optional[str] = ..., warmup_learning_rate: _Optional[float] = ..., warmup_size: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., by_epoch: bool = ...) -> None: ...

class CustomLR(_message.Message):
    __slots__ = ("type", "params", "by_epoch")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    BY_EPOCH_FIELD_NUMBER: _ClassVar[int]
    type: str
    params: str
    by_epoch: bool
    def __init__(self, type: _Optional[str] = ..., params: _Optional[str] = ..., by_epoch: bool = ...) -> None: ...
