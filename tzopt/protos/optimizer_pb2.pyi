from tzopt.protos import constraints_pb2 as _constraints_pb2
from tzopt.protos import schedule_pb2 as _schedule_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union
from tzopt.protos.schedule_pb2 import ConstantLR as ConstantLR
from tzopt.protos.schedule_pb2 import ExponentialDecayLR as ExponentialDecayLR
from tzopt.protos.schedule_pb2 import ManualStepLR as ManualStepLR
from tzopt.protos.schedule_pb2 import CosineAnnealingLR as CosineAnnealingLR
from tzopt.protos.schedule_pb2 import CosineAnnealingWarmRestartsLR as CosineAnnealingWarmRestartsLR
from tzopt.protos.schedule_pb2 import LinearDecayLR as LinearDecayLR
from tzopt.protos.schedule_pb2 import PolynomialDecayLR as PolynomialDecayLR
from tzopt.protos.schedule_pb2 import InverseSqrtLR as InverseSqrtLR
from tzopt.protos.schedule_pb2 import PiecewiseConstantLR as PiecewiseConstantLR
from tzopt.protos.schedule_pb2 import JoinedLR as JoinedLR
from tzopt.protos.schedule_pb2 import Phase as Phase
from tzopt.protos.schedule_pb2 import SegmentedLR as SegmentedLR
from tzopt.protos.schedule_pb2 import Vary as Vary
from tzopt.protos.schedule_pb2 import Segment as Segment
from tzopt.protos.schedule_pb2 import PlateauLR as PlateauLR
from tzopt.protos.schedule_pb2 import CustomLR as CustomLR

DESCRIPTOR: _descriptor.FileDescriptor

class HalfPrecision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NATIVE: _ClassVar[HalfPrecision]
    MASTER_WEIGHTS: _ClassVar[HalfPrecision]
    STOCHASTIC: _ClassVar[HalfPrecision]

class EpsStyle(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TORCH: _ClassVar[EpsStyle]
    TENSORFLOW: _ClassVar[EpsStyle]

class TableUpdate(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUTO: _ClassVar[TableUpdate]
    IN_BACKWARD: _ClassVar[TableUpdate]
    AT_STEP: _ClassVar[TableUpdate]

class WeightDecayMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NONE: _ClassVar[WeightDecayMode]
    L2: _ClassVar[WeightDecayMode]
    DECOUPLE: _ClassVar[WeightDecayMode]
NATIVE: HalfPrecision
MASTER_WEIGHTS: HalfPrecision
STOCHASTIC: HalfPrecision
TORCH: EpsStyle
TENSORFLOW: EpsStyle
AUTO: TableUpdate
IN_BACKWARD: TableUpdate
AT_STEP: TableUpdate
NONE: WeightDecayMode
L2: WeightDecayMode
DECOUPLE: WeightDecayMode

class SparseOptimizer(_message.Message):
    __slots__ = ("sgd_optimizer", "adagrad_optimizer", "adam_optimizer", "lars_sgd_optimizer", "lamb_optimizer", "partial_rowwise_lamb_optimizer", "partial_rowwise_adam_optimizer", "rowwise_adagrad_optimizer", "adadelta_optimizer", "rmsprop_optimizer", "ftrl_optimizer", "constant_learning_rate", "exponential_decay_learning_rate", "manual_step_learning_rate", "cosine_annealing_learning_rate", "cosine_annealing_warm_restarts_learning_rate", "linear_decay_learning_rate", "polynomial_decay_learning_rate", "inverse_sqrt_learning_rate", "piecewise_constant_learning_rate", "joined_learning_rate", "custom_learning_rate", "segmented_learning_rate", "plateau_learning_rate", "table_optimizers", "strict_matching", "update", "stochastic_rounding", "vary", "first_step")
    SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LARS_SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_ROWWISE_LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_ROWWISE_ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ROWWISE_ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADADELTA_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FTRL_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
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
    TABLE_OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    STRICT_MATCHING_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    STOCHASTIC_ROUNDING_FIELD_NUMBER: _ClassVar[int]
    VARY_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    sgd_optimizer: FusedSGDOptimizer
    adagrad_optimizer: FusedAdagradOptimizer
    adam_optimizer: FusedAdamOptimizer
    lars_sgd_optimizer: FusedLarsSGDOptimizer
    lamb_optimizer: FusedLAMBOptimizer
    partial_rowwise_lamb_optimizer: FusedPartialRowWiseLAMBOptimizer
    partial_rowwise_adam_optimizer: FusedPartialRowWiseAdamOptimizer
    rowwise_adagrad_optimizer: FusedRowWiseAdagradOptimizer
    adadelta_optimizer: FusedAdadeltaOptimizer
    rmsprop_optimizer: FusedRMSpropOptimizer
    ftrl_optimizer: FusedFTRLOptimizer
    constant_learning_rate: _schedule_pb2.ConstantLR
    exponential_decay_learning_rate: _schedule_pb2.ExponentialDecayLR
    manual_step_learning_rate: _schedule_pb2.ManualStepLR
    cosine_annealing_learning_rate: _schedule_pb2.CosineAnnealingLR
    cosine_annealing_warm_restarts_learning_rate: _schedule_pb2.CosineAnnealingWarmRestartsLR
    linear_decay_learning_rate: _schedule_pb2.LinearDecayLR
    polynomial_decay_learning_rate: _schedule_pb2.PolynomialDecayLR
    inverse_sqrt_learning_rate: _schedule_pb2.InverseSqrtLR
    piecewise_constant_learning_rate: _schedule_pb2.PiecewiseConstantLR
    joined_learning_rate: _schedule_pb2.JoinedLR
    custom_learning_rate: _schedule_pb2.CustomLR
    segmented_learning_rate: _schedule_pb2.SegmentedLR
    plateau_learning_rate: _schedule_pb2.PlateauLR
    table_optimizers: _containers.RepeatedCompositeFieldContainer[TableOptimizer]
    strict_matching: bool
    update: TableUpdate
    stochastic_rounding: bool
    vary: _containers.RepeatedCompositeFieldContainer[_schedule_pb2.Vary]
    first_step: int
    def __init__(self, sgd_optimizer: _Optional[_Union[FusedSGDOptimizer, _Mapping]] = ..., adagrad_optimizer: _Optional[_Union[FusedAdagradOptimizer, _Mapping]] = ..., adam_optimizer: _Optional[_Union[FusedAdamOptimizer, _Mapping]] = ..., lars_sgd_optimizer: _Optional[_Union[FusedLarsSGDOptimizer, _Mapping]] = ..., lamb_optimizer: _Optional[_Union[FusedLAMBOptimizer, _Mapping]] = ..., partial_rowwise_lamb_optimizer: _Optional[_Union[FusedPartialRowWiseLAMBOptimizer, _Mapping]] = ..., partial_rowwise_adam_optimizer: _Optional[_Union[FusedPartialRowWiseAdamOptimizer, _Mapping]] = ..., rowwise_adagrad_optimizer: _Optional[_Union[FusedRowWiseAdagradOptimizer, _Mapping]] = ..., adadelta_optimizer: _Optional[_Union[FusedAdadeltaOptimizer, _Mapping]] = ..., rmsprop_optimizer: _Optional[_Union[FusedRMSpropOptimizer, _Mapping]] = ..., ftrl_optimizer: _Optional[_Union[FusedFTRLOptimizer, _Mapping]] = ..., constant_learning_rate: _Optional[_Union[_schedule_pb2.ConstantLR, _Mapping]] = ..., exponential_decay_learning_rate: _Optional[_Union[_schedule_pb2.ExponentialDecayLR, _Mapping]] = ..., manual_step_learning_rate: _Optional[_Union[_schedule_pb2.ManualStepLR, _Mapping]] = ..., cosine_annealing_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingLR, _Mapping]] = ..., cosine_annealing_warm_restarts_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingWarmRestartsLR, _Mapping]] = ..., linear_decay_learning_rate: _Optional[_Union[_schedule_pb2.LinearDecayLR, _Mapping]] = ..., polynomial_decay_learning_rate: _Optional[_Union[_schedule_pb2.PolynomialDecayLR, _Mapping]] = ..., inverse_sqrt_learning_rate: _Optional[_Union[_schedule_pb2.InverseSqrtLR, _Mapping]] = ..., piecewise_constant_learning_rate: _Optional[_Union[_schedule_pb2.PiecewiseConstantLR, _Mapping]] = ..., joined_learning_rate: _Optional[_Union[_schedule_pb2.JoinedLR, _Mapping]] = ..., custom_learning_rate: _Optional[_Union[_schedule_pb2.CustomLR, _Mapping]] = ..., segmented_learning_rate: _Optional[_Union[_schedule_pb2.SegmentedLR, _Mapping]] = ..., plateau_learning_rate: _Optional[_Union[_schedule_pb2.PlateauLR, _Mapping]] = ..., table_optimizers: _Optional[_Iterable[_Union[TableOptimizer, _Mapping]]] = ..., strict_matching: bool = ..., update: _Optional[_Union[TableUpdate, str]] = ..., stochastic_rounding: bool = ..., vary: _Optional[_Iterable[_Union[_schedule_pb2.Vary, _Mapping]]] = ..., first_step: _Optional[int] = ...) -> None: ...

class TableOptimizer(_message.Message):
    __slots__ = ("sgd_optimizer", "adagrad_optimizer", "adam_optimizer", "lars_sgd_optimizer", "lamb_optimizer", "partial_rowwise_lamb_optimizer", "partial_rowwise_adam_optimizer", "rowwise_adagrad_optimizer", "adadelta_optimizer", "rmsprop_optimizer", "ftrl_optimizer", "constant_learning_rate", "exponential_decay_learning_rate", "manual_step_learning_rate", "cosine_annealing_learning_rate", "cosine_annealing_warm_restarts_learning_rate", "linear_decay_learning_rate", "polynomial_decay_learning_rate", "inverse_sqrt_learning_rate", "piecewise_constant_learning_rate", "joined_learning_rate", "custom_learning_rate", "segmented_learning_rate", "plateau_learning_rate", "regex_pattern", "table", "lr", "weight_decay", "lr_scale", "frozen", "update", "vary", "first_step", "frozen_updates", "frozen_epochs")
    SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LARS_SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_ROWWISE_LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_ROWWISE_ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ROWWISE_ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADADELTA_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FTRL_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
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
    REGEX_PATTERN_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    VARY_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    FROZEN_UPDATES_FIELD_NUMBER: _ClassVar[int]
    FROZEN_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    sgd_optimizer: FusedSGDOptimizer
    adagrad_optimizer: FusedAdagradOptimizer
    adam_optimizer: FusedAdamOptimizer
    lars_sgd_optimizer: FusedLarsSGDOptimizer
    lamb_optimizer: FusedLAMBOptimizer
    partial_rowwise_lamb_optimizer: FusedPartialRowWiseLAMBOptimizer
    partial_rowwise_adam_optimizer: FusedPartialRowWiseAdamOptimizer
    rowwise_adagrad_optimizer: FusedRowWiseAdagradOptimizer
    adadelta_optimizer: FusedAdadeltaOptimizer
    rmsprop_optimizer: FusedRMSpropOptimizer
    ftrl_optimizer: FusedFTRLOptimizer
    constant_learning_rate: _schedule_pb2.ConstantLR
    exponential_decay_learning_rate: _schedule_pb2.ExponentialDecayLR
    manual_step_learning_rate: _schedule_pb2.ManualStepLR
    cosine_annealing_learning_rate: _schedule_pb2.CosineAnnealingLR
    cosine_annealing_warm_restarts_learning_rate: _schedule_pb2.CosineAnnealingWarmRestartsLR
    linear_decay_learning_rate: _schedule_pb2.LinearDecayLR
    polynomial_decay_learning_rate: _schedule_pb2.PolynomialDecayLR
    inverse_sqrt_learning_rate: _schedule_pb2.InverseSqrtLR
    piecewise_constant_learning_rate: _schedule_pb2.PiecewiseConstantLR
    joined_learning_rate: _schedule_pb2.JoinedLR
    custom_learning_rate: _schedule_pb2.CustomLR
    segmented_learning_rate: _schedule_pb2.SegmentedLR
    plateau_learning_rate: _schedule_pb2.PlateauLR
    regex_pattern: str
    table: _containers.RepeatedScalarFieldContainer[str]
    lr: float
    weight_decay: float
    lr_scale: float
    frozen: bool
    update: TableUpdate
    vary: _containers.RepeatedCompositeFieldContainer[_schedule_pb2.Vary]
    first_step: int
    frozen_updates: int
    frozen_epochs: int
    def __init__(self, sgd_optimizer: _Optional[_Union[FusedSGDOptimizer, _Mapping]] = ..., adagrad_optimizer: _Optional[_Union[FusedAdagradOptimizer, _Mapping]] = ..., adam_optimizer: _Optional[_Union[FusedAdamOptimizer, _Mapping]] = ..., lars_sgd_optimizer: _Optional[_Union[FusedLarsSGDOptimizer, _Mapping]] = ..., lamb_optimizer: _Optional[_Union[FusedLAMBOptimizer, _Mapping]] = ..., partial_rowwise_lamb_optimizer: _Optional[_Union[FusedPartialRowWiseLAMBOptimizer, _Mapping]] = ..., partial_rowwise_adam_optimizer: _Optional[_Union[FusedPartialRowWiseAdamOptimizer, _Mapping]] = ..., rowwise_adagrad_optimizer: _Optional[_Union[FusedRowWiseAdagradOptimizer, _Mapping]] = ..., adadelta_optimizer: _Optional[_Union[FusedAdadeltaOptimizer, _Mapping]] = ..., rmsprop_optimizer: _Optional[_Union[FusedRMSpropOptimizer, _Mapping]] = ..., ftrl_optimizer: _Optional[_Union[FusedFTRLOptimizer, _Mapping]] = ..., constant_learning_rate: _Optional[_Union[_schedule_pb2.ConstantLR, _Mapping]] = ..., exponential_decay_learning_rate: _Optional[_Union[_schedule_pb2.ExponentialDecayLR, _Mapping]] = ..., manual_step_learning_rate: _Optional[_Union[_schedule_pb2.ManualStepLR, _Mapping]] = ..., cosine_annealing_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingLR, _Mapping]] = ..., cosine_annealing_warm_restarts_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingWarmRestartsLR, _Mapping]] = ..., linear_decay_learning_rate: _Optional[_Union[_schedule_pb2.LinearDecayLR, _Mapping]] = ..., polynomial_decay_learning_rate: _Optional[_Union[_schedule_pb2.PolynomialDecayLR, _Mapping]] = ..., inverse_sqrt_learning_rate: _Optional[_Union[_schedule_pb2.InverseSqrtLR, _Mapping]] = ..., piecewise_constant_learning_rate: _Optional[_Union[_schedule_pb2.PiecewiseConstantLR, _Mapping]] = ..., joined_learning_rate: _Optional[_Union[_schedule_pb2.JoinedLR, _Mapping]] = ..., custom_learning_rate: _Optional[_Union[_schedule_pb2.CustomLR, _Mapping]] = ..., segmented_learning_rate: _Optional[_Union[_schedule_pb2.SegmentedLR, _Mapping]] = ..., plateau_learning_rate: _Optional[_Union[_schedule_pb2.PlateauLR, _Mapping]] = ..., regex_pattern: _Optional[str] = ..., table: _Optional[_Iterable[str]] = ..., lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., lr_scale: _Optional[float] = ..., frozen: bool = ..., update: _Optional[_Union[TableUpdate, str]] = ..., vary: _Optional[_Iterable[_Union[_schedule_pb2.Vary, _Mapping]]] = ..., first_step: _Optional[int] = ..., frozen_updates: _Optional[int] = ..., frozen_epochs: _Optional[int] = ...) -> None: ...

class DenseOptimizer(_message.Message):
    __slots__ = ("sgd_optimizer", "adagrad_optimizer", "adam_optimizer", "adamw_optimizer", "adadelta_optimizer", "rmsprop_optimizer", "adabelief_optimizer", "adafactor_optimizer", "custom_optimizer", "muon_optimizer", "lion_optimizer", "lamb_optimizer", "lars_optimizer", "ftrl_optimizer", "constant_learning_rate", "exponential_decay_learning_rate", "manual_step_learning_rate", "cosine_annealing_learning_rate", "cosine_annealing_warm_restarts_learning_rate", "linear_decay_learning_rate", "polynomial_decay_learning_rate", "inverse_sqrt_learning_rate", "piecewise_constant_learning_rate", "joined_learning_rate", "custom_learning_rate", "segmented_learning_rate", "plateau_learning_rate", "part_optimizers", "ema", "no_decay", "strict_matching", "enable_state_sharding", "half_precision", "vary", "first_step", "layer_decay", "compile")
    SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAMW_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADADELTA_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADABELIEF_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAFACTOR_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    MUON_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LION_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LARS_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FTRL_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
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
    PART_OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    EMA_FIELD_NUMBER: _ClassVar[int]
    NO_DECAY_FIELD_NUMBER: _ClassVar[int]
    STRICT_MATCHING_FIELD_NUMBER: _ClassVar[int]
    ENABLE_STATE_SHARDING_FIELD_NUMBER: _ClassVar[int]
    HALF_PRECISION_FIELD_NUMBER: _ClassVar[int]
    VARY_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    LAYER_DECAY_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    sgd_optimizer: SGDOptimizer
    adagrad_optimizer: AdagradOptimizer
    adam_optimizer: AdamOptimizer
    adamw_optimizer: AdamWOptimizer
    adadelta_optimizer: AdadeltaOptimizer
    rmsprop_optimizer: RMSpropOptimizer
    adabelief_optimizer: AdaBeliefOptimizer
    adafactor_optimizer: AdafactorOptimizer
    custom_optimizer: CustomOptimizer
    muon_optimizer: MuonOptimizer
    lion_optimizer: LionOptimizer
    lamb_optimizer: LAMBOptimizer
    lars_optimizer: LARSOptimizer
    ftrl_optimizer: FTRLOptimizer
    constant_learning_rate: _schedule_pb2.ConstantLR
    exponential_decay_learning_rate: _schedule_pb2.ExponentialDecayLR
    manual_step_learning_rate: _schedule_pb2.ManualStepLR
    cosine_annealing_learning_rate: _schedule_pb2.CosineAnnealingLR
    cosine_annealing_warm_restarts_learning_rate: _schedule_pb2.CosineAnnealingWarmRestartsLR
    linear_decay_learning_rate: _schedule_pb2.LinearDecayLR
    polynomial_decay_learning_rate: _schedule_pb2.PolynomialDecayLR
    inverse_sqrt_learning_rate: _schedule_pb2.InverseSqrtLR
    piecewise_constant_learning_rate: _schedule_pb2.PiecewiseConstantLR
    joined_learning_rate: _schedule_pb2.JoinedLR
    custom_learning_rate: _schedule_pb2.CustomLR
    segmented_learning_rate: _schedule_pb2.SegmentedLR
    plateau_learning_rate: _schedule_pb2.PlateauLR
    part_optimizers: _containers.RepeatedCompositeFieldContainer[PartOptimizer]
    ema: EMAConfig
    no_decay: NoDecay
    strict_matching: bool
    enable_state_sharding: bool
    half_precision: HalfPrecision
    vary: _containers.RepeatedCompositeFieldContainer[_schedule_pb2.Vary]
    first_step: int
    layer_decay: LayerDecay
    compile: bool
    def __init__(self, sgd_optimizer: _Optional[_Union[SGDOptimizer, _Mapping]] = ..., adagrad_optimizer: _Optional[_Union[AdagradOptimizer, _Mapping]] = ..., adam_optimizer: _Optional[_Union[AdamOptimizer, _Mapping]] = ..., adamw_optimizer: _Optional[_Union[AdamWOptimizer, _Mapping]] = ..., adadelta_optimizer: _Optional[_Union[AdadeltaOptimizer, _Mapping]] = ..., rmsprop_optimizer: _Optional[_Union[RMSpropOptimizer, _Mapping]] = ..., adabelief_optimizer: _Optional[_Union[AdaBeliefOptimizer, _Mapping]] = ..., adafactor_optimizer: _Optional[_Union[AdafactorOptimizer, _Mapping]] = ..., custom_optimizer: _Optional[_Union[CustomOptimizer, _Mapping]] = ..., muon_optimizer: _Optional[_Union[MuonOptimizer, _Mapping]] = ..., lion_optimizer: _Optional[_Union[LionOptimizer, _Mapping]] = ..., lamb_optimizer: _Optional[_Union[LAMBOptimizer, _Mapping]] = ..., lars_optimizer: _Optional[_Union[LARSOptimizer, _Mapping]] = ..., ftrl_optimizer: _Optional[_Union[FTRLOptimizer, _Mapping]] = ..., constant_learning_rate: _Optional[_Union[_schedule_pb2.ConstantLR, _Mapping]] = ..., exponential_decay_learning_rate: _Optional[_Union[_schedule_pb2.ExponentialDecayLR, _Mapping]] = ..., manual_step_learning_rate: _Optional[_Union[_schedule_pb2.ManualStepLR, _Mapping]] = ..., cosine_annealing_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingLR, _Mapping]] = ..., cosine_annealing_warm_restarts_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingWarmRestartsLR, _Mapping]] = ..., linear_decay_learning_rate: _Optional[_Union[_schedule_pb2.LinearDecayLR, _Mapping]] = ..., polynomial_decay_learning_rate: _Optional[_Union[_schedule_pb2.PolynomialDecayLR, _Mapping]] = ..., inverse_sqrt_learning_rate: _Optional[_Union[_schedule_pb2.InverseSqrtLR, _Mapping]] = ..., piecewise_constant_learning_rate: _Optional[_Union[_schedule_pb2.PiecewiseConstantLR, _Mapping]] = ..., joined_learning_rate: _Optional[_Union[_schedule_pb2.JoinedLR, _Mapping]] = ..., custom_learning_rate: _Optional[_Union[_schedule_pb2.CustomLR, _Mapping]] = ..., segmented_learning_rate: _Optional[_Union[_schedule_pb2.SegmentedLR, _Mapping]] = ..., plateau_learning_rate: _Optional[_Union[_schedule_pb2.PlateauLR, _Mapping]] = ..., part_optimizers: _Optional[_Iterable[_Union[PartOptimizer, _Mapping]]] = ..., ema: _Optional[_Union[EMAConfig, _Mapping]] = ..., no_decay: _Optional[_Union[NoDecay, _Mapping]] = ..., strict_matching: bool = ..., enable_state_sharding: bool = ..., half_precision: _Optional[_Union[HalfPrecision, str]] = ..., vary: _Optional[_Iterable[_Union[_schedule_pb2.Vary, _Mapping]]] = ..., first_step: _Optional[int] = ..., layer_decay: _Optional[_Union[LayerDecay, _Mapping]] = ..., compile: bool = ...) -> None: ...

class PartOptimizer(_message.Message):
    __slots__ = ("sgd_optimizer", "adagrad_optimizer", "adam_optimizer", "adamw_optimizer", "adadelta_optimizer", "rmsprop_optimizer", "adabelief_optimizer", "adafactor_optimizer", "custom_optimizer", "muon_optimizer", "lion_optimizer", "lamb_optimizer", "lars_optimizer", "ftrl_optimizer", "constant_learning_rate", "exponential_decay_learning_rate", "manual_step_learning_rate", "cosine_annealing_learning_rate", "cosine_annealing_warm_restarts_learning_rate", "linear_decay_learning_rate", "polynomial_decay_learning_rate", "inverse_sqrt_learning_rate", "piecewise_constant_learning_rate", "joined_learning_rate", "custom_learning_rate", "segmented_learning_rate", "plateau_learning_rate", "regex_pattern", "module", "lr", "weight_decay", "lr_scale", "frozen", "vary", "first_step", "frozen_updates", "frozen_epochs", "module_type", "min_ndim", "max_ndim", "clamp")
    SGD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAMW_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADADELTA_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADABELIEF_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ADAFACTOR_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    MUON_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LION_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LAMB_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LARS_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FTRL_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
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
    REGEX_PATTERN_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    VARY_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    FROZEN_UPDATES_FIELD_NUMBER: _ClassVar[int]
    FROZEN_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    MODULE_TYPE_FIELD_NUMBER: _ClassVar[int]
    MIN_NDIM_FIELD_NUMBER: _ClassVar[int]
    MAX_NDIM_FIELD_NUMBER: _ClassVar[int]
    CLAMP_FIELD_NUMBER: _ClassVar[int]
    sgd_optimizer: SGDOptimizer
    adagrad_optimizer: AdagradOptimizer
    adam_optimizer: AdamOptimizer
    adamw_optimizer: AdamWOptimizer
    adadelta_optimizer: AdadeltaOptimizer
    rmsprop_optimizer: RMSpropOptimizer
    adabelief_optimizer: AdaBeliefOptimizer
    adafactor_optimizer: AdafactorOptimizer
    custom_optimizer: CustomOptimizer
    muon_optimizer: MuonOptimizer
    lion_optimizer: LionOptimizer
    lamb_optimizer: LAMBOptimizer
    lars_optimizer: LARSOptimizer
    ftrl_optimizer: FTRLOptimizer
    constant_learning_rate: _schedule_pb2.ConstantLR
    exponential_decay_learning_rate: _schedule_pb2.ExponentialDecayLR
    manual_step_learning_rate: _schedule_pb2.ManualStepLR
    cosine_annealing_learning_rate: _schedule_pb2.CosineAnnealingLR
    cosine_annealing_warm_restarts_learning_rate: _schedule_pb2.CosineAnnealingWarmRestartsLR
    linear_decay_learning_rate: _schedule_pb2.LinearDecayLR
    polynomial_decay_learning_rate: _schedule_pb2.PolynomialDecayLR
    inverse_sqrt_learning_rate: _schedule_pb2.InverseSqrtLR
    piecewise_constant_learning_rate: _schedule_pb2.PiecewiseConstantLR
    joined_learning_rate: _schedule_pb2.JoinedLR
    custom_learning_rate: _schedule_pb2.CustomLR
    segmented_learning_rate: _schedule_pb2.SegmentedLR
    plateau_learning_rate: _schedule_pb2.PlateauLR
    regex_pattern: str
    module: _containers.RepeatedScalarFieldContainer[str]
    lr: float
    weight_decay: float
    lr_scale: float
    frozen: bool
    vary: _containers.RepeatedCompositeFieldContainer[_schedule_pb2.Vary]
    first_step: int
    frozen_updates: int
    frozen_epochs: int
    module_type: _containers.RepeatedScalarFieldContainer[str]
    min_ndim: int
    max_ndim: int
    clamp: Clamp
    def __init__(self, sgd_optimizer: _Optional[_Union[SGDOptimizer, _Mapping]] = ..., adagrad_optimizer: _Optional[_Union[AdagradOptimizer, _Mapping]] = ..., adam_optimizer: _Optional[_Union[AdamOptimizer, _Mapping]] = ..., adamw_optimizer: _Optional[_Union[AdamWOptimizer, _Mapping]] = ..., adadelta_optimizer: _Optional[_Union[AdadeltaOptimizer, _Mapping]] = ..., rmsprop_optimizer: _Optional[_Union[RMSpropOptimizer, _Mapping]] = ..., adabelief_optimizer: _Optional[_Union[AdaBeliefOptimizer, _Mapping]] = ..., adafactor_optimizer: _Optional[_Union[AdafactorOptimizer, _Mapping]] = ..., custom_optimizer: _Optional[_Union[CustomOptimizer, _Mapping]] = ..., muon_optimizer: _Optional[_Union[MuonOptimizer, _Mapping]] = ..., lion_optimizer: _Optional[_Union[LionOptimizer, _Mapping]] = ..., lamb_optimizer: _Optional[_Union[LAMBOptimizer, _Mapping]] = ..., lars_optimizer: _Optional[_Union[LARSOptimizer, _Mapping]] = ..., ftrl_optimizer: _Optional[_Union[FTRLOptimizer, _Mapping]] = ..., constant_learning_rate: _Optional[_Union[_schedule_pb2.ConstantLR, _Mapping]] = ..., exponential_decay_learning_rate: _Optional[_Union[_schedule_pb2.ExponentialDecayLR, _Mapping]] = ..., manual_step_learning_rate: _Optional[_Union[_schedule_pb2.ManualStepLR, _Mapping]] = ..., cosine_annealing_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingLR, _Mapping]] = ..., cosine_annealing_warm_restarts_learning_rate: _Optional[_Union[_schedule_pb2.CosineAnnealingWarmRestartsLR, _Mapping]] = ..., linear_decay_learning_rate: _Optional[_Union[_schedule_pb2.LinearDecayLR, _Mapping]] = ..., polynomial_decay_learning_rate: _Optional[_Union[_schedule_pb2.PolynomialDecayLR, _Mapping]] = ..., inverse_sqrt_learning_rate: _Optional[_Union[_schedule_pb2.InverseSqrtLR, _Mapping]] = ..., piecewise_constant_learning_rate: _Optional[_Union[_schedule_pb2.PiecewiseConstantLR, _Mapping]] = ..., joined_learning_rate: _Optional[_Union[_schedule_pb2.JoinedLR, _Mapping]] = ..., custom_learning_rate: _Optional[_Union[_schedule_pb2.CustomLR, _Mapping]] = ..., segmented_learning_rate: _Optional[_Union[_schedule_pb2.SegmentedLR, _Mapping]] = ..., plateau_learning_rate: _Optional[_Union[_schedule_pb2.PlateauLR, _Mapping]] = ..., regex_pattern: _Optional[str] = ..., module: _Optional[_Iterable[str]] = ..., lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., lr_scale: _Optional[float] = ..., frozen: bool = ..., vary: _Optional[_Iterable[_Union[_schedule_pb2.Vary, _Mapping]]] = ..., first_step: _Optional[int] = ..., frozen_updates: _Optional[int] = ..., frozen_epochs: _Optional[int] = ..., module_type: _Optional[_Iterable[str]] = ..., min_ndim: _Optional[int] = ..., max_ndim: _Optional[int] = ..., clamp: _Optional[_Union[Clamp, _Mapping]] = ...) -> None: ...

class Clamp(_message.Message):
    __slots__ = ("min", "max")
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    min: float
    max: float
    def __init__(self, min: _Optional[float] = ..., max: _Optional[float] = ...) -> None: ...

class LayerDecay(_message.Message):
    __slots__ = ("decay", "layers")
    DECAY_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    decay: float
    layers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, decay: _Optional[float] = ..., layers: _Optional[_Iterable[str]] = ...) -> None: ...

class EMAConfig(_message.Message):
    __slots__ = ("decay", "buffers", "start", "ramp", "ramp_size", "ramp_power", "vary")
    class Start(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FIRST_UPDATE: _ClassVar[EMAConfig.Start]
        INITIAL_WEIGHTS: _ClassVar[EMAConfig.Start]
    FIRST_UPDATE: EMAConfig.Start
    INITIAL_WEIGHTS: EMAConfig.Start
    class Ramp(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[EMAConfig.Ramp]
        POWER: _ClassVar[EMAConfig.Ramp]
        RATIO: _ClassVar[EMAConfig.Ramp]
        EXPONENTIAL: _ClassVar[EMAConfig.Ramp]
        DEBIASED: _ClassVar[EMAConfig.Ramp]
    NONE: EMAConfig.Ramp
    POWER: EMAConfig.Ramp
    RATIO: EMAConfig.Ramp
    EXPONENTIAL: EMAConfig.Ramp
    DEBIASED: EMAConfig.Ramp
    DECAY_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    RAMP_FIELD_NUMBER: _ClassVar[int]
    RAMP_SIZE_FIELD_NUMBER: _ClassVar[int]
    RAMP_POWER_FIELD_NUMBER: _ClassVar[int]
    VARY_FIELD_NUMBER: _ClassVar[int]
    decay: float
    buffers: bool
    start: EMAConfig.Start
    ramp: EMAConfig.Ramp
    ramp_size: float
    ramp_power: float
    vary: _containers.RepeatedCompositeFieldContainer[_schedule_pb2.Vary]
    def __init__(self, decay: _Optional[float] = ..., buffers: bool = ..., start: _Optional[_Union[EMAConfig.Start, str]] = ..., ramp: _Optional[_Union[EMAConfig.Ramp, str]] = ..., ramp_size: _Optional[float] = ..., ramp_power: _Optional[float] = ..., vary: _Optional[_Iterable[_Union[_schedule_pb2.Vary, _Mapping]]] = ...) -> None: ...

class NoDecay(_message.Message):
    __slots__ = ("regex_pattern", "also", "like_trainer")
    REGEX_PATTERN_FIELD_NUMBER: _ClassVar[int]
    ALSO_FIELD_NUMBER: _ClassVar[int]
    LIKE_TRAINER_FIELD_NUMBER: _ClassVar[int]
    regex_pattern: _containers.RepeatedScalarFieldContainer[str]
    also: _containers.RepeatedScalarFieldContainer[str]
    like_trainer: bool
    def __init__(self, regex_pattern: _Optional[_Iterable[str]] = ..., also: _Optional[_Iterable[str]] = ..., like_trainer: bool = ...) -> None: ...

class FusedSGDOptimizer(_message.Message):
    __slots__ = ("lr", "gradient_clipping", "max_gradient")
    LR_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    gradient_clipping: bool
    max_gradient: float
    def __init__(self, lr: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ...) -> None: ...

class FusedAdagradOptimizer(_message.Message):
    __slots__ = ("lr", "gradient_clipping", "max_gradient", "initial_accumulator_value", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    gradient_clipping: bool
    max_gradient: float
    initial_accumulator_value: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedAdamOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "gradient_clipping", "max_gradient", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedLarsSGDOptimizer(_message.Message):
    __slots__ = ("lr", "momentum", "weight_decay", "gradient_clipping", "max_gradient", "eta")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    ETA_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    eta: float
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eta: _Optional[float] = ...) -> None: ...

class FusedLAMBOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "gradient_clipping", "max_gradient", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedPartialRowWiseLAMBOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "gradient_clipping", "max_gradient", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedPartialRowWiseAdamOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "gradient_clipping", "max_gradient", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedRowWiseAdagradOptimizer(_message.Message):
    __slots__ = ("lr", "weight_decay", "weight_decay_mode", "gradient_clipping", "max_gradient", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_MODE_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    weight_decay_mode: WeightDecayMode
    gradient_clipping: bool
    max_gradient: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., weight_decay_mode: _Optional[_Union[WeightDecayMode, str]] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class FusedAdadeltaOptimizer(_message.Message):
    __slots__ = ("lr", "rho", "eps", "weight_decay", "gradient_clipping", "max_gradient")
    LR_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    rho: float
    eps: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    def __init__(self, lr: _Optional[float] = ..., rho: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ...) -> None: ...

class FusedRMSpropOptimizer(_message.Message):
    __slots__ = ("lr", "alpha", "eps", "weight_decay", "gradient_clipping", "max_gradient")
    LR_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    alpha: float
    eps: float
    weight_decay: float
    gradient_clipping: bool
    max_gradient: float
    def __init__(self, lr: _Optional[float] = ..., alpha: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ...) -> None: ...

class FusedFTRLOptimizer(_message.Message):
    __slots__ = ("lr", "learning_rate_power", "initial_accumulator_value", "ftrl_beta", "l1_reg", "l2_reg", "gradient_clipping", "max_gradient")
    LR_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_POWER_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    FTRL_BETA_FIELD_NUMBER: _ClassVar[int]
    L1_REG_FIELD_NUMBER: _ClassVar[int]
    L2_REG_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CLIPPING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    learning_rate_power: float
    initial_accumulator_value: float
    ftrl_beta: float
    l1_reg: float
    l2_reg: float
    gradient_clipping: bool
    max_gradient: float
    def __init__(self, lr: _Optional[float] = ..., learning_rate_power: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., ftrl_beta: _Optional[float] = ..., l1_reg: _Optional[float] = ..., l2_reg: _Optional[float] = ..., gradient_clipping: bool = ..., max_gradient: _Optional[float] = ...) -> None: ...

class SGDOptimizer(_message.Message):
    __slots__ = ("lr", "momentum", "weight_decay", "dampening", "nesterov", "fused")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    weight_decay: float
    dampening: float
    nesterov: bool
    fused: bool
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ..., dampening: _Optional[float] = ..., nesterov: bool = ..., fused: bool = ...) -> None: ...

class AdagradOptimizer(_message.Message):
    __slots__ = ("lr", "weight_decay", "initial_accumulator_value", "eps", "fused")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    initial_accumulator_value: float
    eps: float
    fused: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ..., fused: bool = ...) -> None: ...

class AdamOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "fused", "eps_style")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    EPS_STYLE_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float
    amsgrad: bool
    fused: bool
    eps_style: EpsStyle
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., eps: _Optional[float] = ..., amsgrad: bool = ..., fused: bool = ..., eps_style: _Optional[_Union[EpsStyle, str]] = ...) -> None: ...

class AdamWOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "fused", "eps_style")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    EPS_STYLE_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float
    amsgrad: bool
    fused: bool
    eps_style: EpsStyle
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., eps: _Optional[float] = ..., amsgrad: bool = ..., fused: bool = ..., eps_style: _Optional[_Union[EpsStyle, str]] = ...) -> None: ...

class AdadeltaOptimizer(_message.Message):
    __slots__ = ("lr", "rho", "eps", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    rho: float
    eps: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., rho: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class RMSpropOptimizer(_message.Message):
    __slots__ = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")
    LR_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    alpha: float
    eps: float
    weight_decay: float
    momentum: float
    centered: bool
    def __init__(self, lr: _Optional[float] = ..., alpha: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., momentum: _Optional[float] = ..., centered: bool = ...) -> None: ...

class MuonOptimizer(_message.Message):
    __slots__ = ("lr", "momentum", "nesterov", "ns_steps", "adjust_lr", "weight_decay", "row_blocks", "full_precision", "equalize_rows", "polar_express", "renormalize", "neuron_beta2", "cautious_decay", "adjust_decay")
    class AdjustLR(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ORIGINAL: _ClassVar[MuonOptimizer.AdjustLR]
        MATCH_RMS_ADAMW: _ClassVar[MuonOptimizer.AdjustLR]
    ORIGINAL: MuonOptimizer.AdjustLR
    MATCH_RMS_ADAMW: MuonOptimizer.AdjustLR
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    NS_STEPS_FIELD_NUMBER: _ClassVar[int]
    ADJUST_LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    ROW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FULL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    EQUALIZE_ROWS_FIELD_NUMBER: _ClassVar[int]
    POLAR_EXPRESS_FIELD_NUMBER: _ClassVar[int]
    RENORMALIZE_FIELD_NUMBER: _ClassVar[int]
    NEURON_BETA2_FIELD_NUMBER: _ClassVar[int]
    CAUTIOUS_DECAY_FIELD_NUMBER: _ClassVar[int]
    ADJUST_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    nesterov: bool
    ns_steps: int
    adjust_lr: MuonOptimizer.AdjustLR
    weight_decay: float
    row_blocks: _containers.RepeatedScalarFieldContainer[int]
    full_precision: bool
    equalize_rows: bool
    polar_express: bool
    renormalize: bool
    neuron_beta2: float
    cautious_decay: bool
    adjust_decay: bool
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: bool = ..., ns_steps: _Optional[int] = ..., adjust_lr: _Optional[_Union[MuonOptimizer.AdjustLR, str]] = ..., weight_decay: _Optional[float] = ..., row_blocks: _Optional[_Iterable[int]] = ..., full_precision: bool = ..., equalize_rows: bool = ..., polar_express: bool = ..., renormalize: bool = ..., neuron_beta2: _Optional[float] = ..., cautious_decay: bool = ..., adjust_decay: bool = ...) -> None: ...

class LionOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class LAMBOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "eps", "weight_decay", "always_adapt")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_ADAPT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    always_adapt: bool
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., always_adapt: bool = ...) -> None: ...

class LARSOptimizer(_message.Message):
    __slots__ = ("lr", "momentum", "eta", "weight_decay", "always_adapt")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    ETA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_ADAPT_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    eta: float
    weight_decay: float
    always_adapt: bool
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., eta: _Optional[float] = ..., weight_decay: _Optional[float] = ..., always_adapt: bool = ...) -> None: ...

class FTRLOptimizer(_message.Message):
    __slots__ = ("lr", "learning_rate_power", "initial_accumulator_value", "ftrl_beta", "l1_reg", "l2_reg")
    LR_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_POWER_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    FTRL_BETA_FIELD_NUMBER: _ClassVar[int]
    L1_REG_FIELD_NUMBER: _ClassVar[int]
    L2_REG_FIELD_NUMBER: _ClassVar[int]
    lr: float
    learning_rate_power: float
    initial_accumulator_value: float
    ftrl_beta: float
    l1_reg: float
    l2_reg: float
    def __init__(self, lr: _Optional[float] = ..., learning_rate_power: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., ftrl_beta: _Optional[float] = ..., l1_reg: _Optional[float] = ..., l2_reg: _Optional[float] = ...) -> None: ...

class AdaBeliefOptimizer(_message.Message):
    __slots__ = ("lr", "beta1", "beta2", "eps", "eps_root", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    EPS_ROOT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    beta1: float
    beta2: float
    eps: float
    eps_root: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., eps_root: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class AdafactorOptimizer(_message.Message):
    __slots__ = ("lr", "scale_parameter", "relative_step", "warmup_init", "beta1", "clip_threshold", "decay_rate", "eps1", "eps2", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    SCALE_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_STEP_FIELD_NUMBER: _ClassVar[int]
    WARMUP_INIT_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    CLIP_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    EPS1_FIELD_NUMBER: _ClassVar[int]
    EPS2_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    scale_parameter: bool
    relative_step: bool
    warmup_init: bool
    beta1: float
    clip_threshold: float
    decay_rate: float
    eps1: float
    eps2: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., scale_parameter: bool = ..., relative_step: bool = ..., warmup_init: bool = ..., beta1: _Optional[float] = ..., clip_threshold: _Optional[float] = ..., decay_rate: _Optional[float] = ..., eps1: _Optional[float] = ..., eps2: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class CustomOptimizer(_message.Message):
    __slots__ = ("type", "lr", "params", "library", "share_instance")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    SHARE_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    type: str
    lr: float
    params: str
    library: str
    share_instance: bool
    def __init__(self, type: _Optional[str] = ..., lr: _Optional[float] = ..., params: _Optional[str] = ..., library: _Optional[str] = ..., share_instance: bool = ...) -> None: ...
