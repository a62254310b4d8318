from tzopt.protos import constraints_pb2 as _constraints_pb2
from tzopt.protos import optimizer_pb2 as _optimizer_pb2
from tzopt.protos import schedule_pb2 as _schedule_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ScheduleUnit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UPDATES: _ClassVar[ScheduleUnit]
    STEPS: _ClassVar[ScheduleUnit]
    TOKENS: _ClassVar[ScheduleUnit]

class PartialWindow(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CARRY: _ClassVar[PartialWindow]
    FLUSH: _ClassVar[PartialWindow]

class OnNonfinite(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    APPLY: _ClassVar[OnNonfinite]
    SKIP: _ClassVar[OnNonfinite]
    RAISE: _ClassVar[OnNonfinite]
UPDATES: ScheduleUnit
STEPS: ScheduleUnit
TOKENS: ScheduleUnit
CARRY: PartialWindow
FLUSH: PartialWindow
APPLY: OnNonfinite
SKIP: OnNonfinite
RAISE: OnNonfinite

class TrainConfig(_message.Message):
    __slots__ = ("sparse_optimizer", "dense_optimizer", "num_steps", "num_epochs", "gradient_accumulation_steps", "grad_clipping", "grad_scaler", "partial_window", "on_nonfinite", "max_skipped_updates", "track_grad_norms", "allow", "extends", "schedule_unit", "num_tokens", "skip_spikes")
    SPARSE_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    DENSE_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    NUM_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    GRAD_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    GRAD_SCALER_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_WINDOW_FIELD_NUMBER: _ClassVar[int]
    ON_NONFINITE_FIELD_NUMBER: _ClassVar[int]
    MAX_SKIPPED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    TRACK_GRAD_NORMS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    EXTENDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_UNIT_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPIKES_FIELD_NUMBER: _ClassVar[int]
    sparse_optimizer: _optimizer_pb2.SparseOptimizer
    dense_optimizer: _optimizer_pb2.DenseOptimizer
    num_steps: int
    num_epochs: int
    gradient_accumulation_steps: int
    grad_clipping: GradClipping
    grad_scaler: GradScaler
    partial_window: PartialWindow
    on_nonfinite: OnNonfinite
    max_skipped_updates: int
    track_grad_norms: bool
    allow: _containers.RepeatedScalarFieldContainer[str]
    extends: str
    schedule_unit: ScheduleUnit
    num_tokens: int
    skip_spikes: SkipSpikes
    def __init__(self, sparse_optimizer: _Optional[_Union[_optimizer_pb2.SparseOptimizer, _Mapping]] = ..., dense_optimizer: _Optional[_Union[_optimizer_pb2.DenseOptimizer, _Mapping]] = ..., num_steps: _Optional[int] = ..., num_epochs: _Optional[int] = ..., gradient_accumulation_steps: _Optional[int] = ..., grad_clipping: _Optional[_Union[GradClipping, _Mapping]] = ..., grad_scaler: _Optional[_Union[GradScaler, _Mapping]] = ..., partial_window: _Optional[_Union[PartialWindow, str]] = ..., on_nonfinite: _Optional[_Union[OnNonfinite, str]] = ..., max_skipped_updates: _Optional[int] = ..., track_grad_norms: bool = ..., allow: _Optional[_Iterable[str]] = ..., extends: _Optional[str] = ..., schedule_unit: _Optional[_Union[ScheduleUnit, str]] = ..., num_tokens: _Optional[int] = ..., skip_spikes: _Optional[_Union[SkipSpikes, _Mapping]] = ...) -> None: ...

class SkipSpikes(_message.Message):
    __slots__ = ("window", "sigmas")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SIGMAS_FIELD_NUMBER: _ClassVar[int]
    window: int
    sigmas: float
    def __init__(self, window: _Optional[int] = ..., sigmas: _Optional[float] = ...) -> None: ...

class GradClipping(_message.Message):
    __slots__ = ("clipping_type", "max_gradient", "norm_type", "enable_global_grad_clip", "include_tables", "per_tensor")
    CLIPPING_TYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    NORM_TYPE_FIELD_NUMBER: _ClassVar[int]
    ENABLE_GLOBAL_GRAD_CLIP_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_TABLES_FIELD_NUMBER: _ClassVar[int]
    PER_TENSOR_FIELD_NUMBER: _ClassVar[int]
    clipping_type: str
    max_gradient: float
    norm_type: float
    enable_global_grad_clip: bool
    include_tables: bool
    per_tensor: bool
    def __init__(self, clipping_type: _Optional[str] = ..., max_gradient: _Optional[float] = ..., norm_type: _Optional[float] = ..., enable_global_grad_clip: bool = ..., include_tables: bool = ..., per_tensor: bool = ...) -> None: ...

class GradScaler(_message.Message):
    __slots__ = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "min_scale")
    INIT_SCALE_FIELD_NUMBER: _ClassVar[int]
    GROWTH_FACTOR_FIELD_NUMBER: _ClassVar[int]
    BACKOFF_FACTOR_FIELD_NUMBER: _ClassVar[int]
    GROWTH_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    MIN_SCALE_FIELD_NUMBER: _ClassVar[int]
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float
    def __init__(self, init_scale: _Optional[float] = ..., growth_factor: _Optional[float] = ..., backoff_factor: _Optional[float] = ..., growth_interval: _Optional[int] = ..., min_scale: _Optional[float] = ...) -> None: ...
