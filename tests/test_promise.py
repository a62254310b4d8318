"""A setting takes effect or is reported: every field of the schema, wherever it can stand.

A field's case is two configs that differ only in it. Through `build` they must end at different
weights, with no diagnostic. Through the dispatcher they must too, unless it reports the field.
"""

import copy
import inspect
import json
import math
import warnings
from functools import cache
from itertools import combinations

import pytest
import torch
from optional import need_torchrec
from torch import nn

import tzopt
from tzopt import optimizer_builder as builder
from tzopt.diagnostics import Source
from tzopt.plan.check_dispatcher import check_for_dispatcher
from tzopt.resolve.read import read
from tzopt.syntax import schema

STEPS, STEPS_AN_EPOCH = 16, 2


class PromiseLR(tzopt.BaseLR):
    def __init__(self, optimizer, power=1, by_epoch=False):
        self.power = power
        super().__init__(optimizer, by_epoch)

    def _get_lr(self):
        return [lr / (1 + self.last_epoch) ** self.power for lr in self.base_lrs]


class OtherPromiseLR(tzopt.BaseLR):
    def _get_lr(self):
        return [lr / 3**self.last_epoch for lr in self.base_lrs]


SGD = {"sgd_optimizer": {"lr": 0.001}}
ADAM = {"adam_optimizer": {"lr": 0.1, "weight_decay": 0.1}}
LINEAR = {"dense_optimizer": SGD | {"linear_decay_learning_rate": {}}}
EPOCHS_WARMUP = {"warmup_size": 2, "warmup_learning_rate": 0.01}

# The least that each message needs. An optimizer also gets an `lr`.
LEAST = {
    "TrainConfig": {"num_steps": STEPS, "num_epochs": STEPS // STEPS_AN_EPOCH}
    | {"dense_optimizer": ADAM, "sparse_optimizer": ADAM},
    "DenseOptimizer": ADAM,
    "SparseOptimizer": ADAM,
    "PartOptimizer": {"module": ["head"], "lr": 0.05},
    "TableOptimizer": {"table": ["users"], "lr": 0.05},
    "EMAConfig": {"decay": 0.5},
    "SkipSpikes": {"window": 4, "sigmas": 0.1},
    "GradClipping": {"clipping_type": "norm"},
    "SGDOptimizer": {"lr": 0.001},
    "FusedPartialRowWiseLAMBOptimizer": {"lr": 0.1, "weight_decay": 0.1},
    "CustomOptimizer": {"type": "NAdam", "lr": 0.1},
    "ConstantLR": EPOCHS_WARMUP,
    "ExponentialDecayLR": {"decay_size": 2, "decay_factor": 0.5},
    "ManualStepLR": {"schedule_sizes": [3], "learning_rates": [0.01]},
    "CosineAnnealingWarmRestartsLR": {"T_0": 2},
    "InverseSqrtLR": EPOCHS_WARMUP,
    "PiecewiseConstantLR": {"boundaries": [2], "factors": [0.5]},
    "JoinedLR": {"phases": [{"size": 2}, {"lr": 0.02}]},
    "CustomLR": {"type": "PromiseLR"},
    "SegmentedLR": {"segments": [{"to_factor": 0.5, "size": 6}]},
    "Vary": {"setting": "lr_scale", "segments": [{"to_factor": 0.5, "size": 6}]},
    "Segment": {"to_factor": 0.5, "size": 6},
    "PlateauLR": {"patience": 1, "factor": 0.5},
    "LayerDecay": {"decay": 0.5, "layers": ["layers"]},
    "Clamp": {"min": -0.4, "max": 0.4},
    "LAMBOptimizer": {"lr": 0.1, "weight_decay": 0.1},
    "FTRLOptimizer": {"lr": 0.1, "l2_reg": 0.5},  # without a penalty it is Adagrad
    "FusedFTRLOptimizer": {"lr": 0.1, "l2_reg": 0.5},
    "LARSOptimizer": {"lr": 0.1, "weight_decay": 0.1, "eta": 0.1},
}

# Each field's new value, and then what must stand beside it; None takes a field out.
# `Message.field` comes before `field`.
CASES = {
    "lr": (0.03,),
    "SGDOptimizer.lr": (0.002,),
    "lr_scale": (0.5,),
    "frozen": (True, {"lr": None, "lr_scale": None}),
    "module": (["body"],),
    "table": (["items"],),
    "PartOptimizer.regex_pattern": ("body.*", {"module": None, "regex_pattern": "head.*"}),
    "TableOptimizer.regex_pattern": ("i.*", {"table": None, "regex_pattern": "u.*"}),
    "NoDecay.regex_pattern": (["head.*"],),
    "DenseOptimizer.strict_matching": (True, {"part_optimizers": [
        {"module": ["head.bias"], "lr": 0.2}, {"module": ["head"], "lr": 0.3}]}),
    "SparseOptimizer.strict_matching": (True, {"table_optimizers": [
        {"table": ["users"], "lr": 0.2}, {"regex_pattern": ".*", "lr": 0.3}]}),
    "enable_state_sharding": (True,),
    "compile": (True, {"adam_optimizer": None, "adabelief_optimizer": {"lr": 0.01}}),
    "update": ("IN_BACKWARD",),
    "decay": (0.25,),
    "module_type": (["Linear"], {"module": None, "module_type": ["ParameterList"]}),
    "min_ndim": (2,),
    "max_ndim": (1,),
    "like_trainer": (True,),
    "also": (["head.weight"],),
    "layers": (["others"],),
    **dict.fromkeys(["frozen_updates", "frozen_epochs"], (2,)),
    "min": (-0.1,),
    "max": (0.1,),
    "EMAConfig.start": ("INITIAL_WEIGHTS", {"decay": 0.9}),
    "ramp": ("DEBIASED", {"decay": 0.9}),
    **dict.fromkeys(["ramp_size", "ramp_power"], (3, {"decay": 0.9, "ramp": "POWER"})),
    "allow": (["unlikely-value"], {"grad_scaler": {"init_scale": 1, "min_scale": 2}}),
    "per_tensor": (True,),
    # The run
    "num_steps": (STEPS + 4, {"dense_optimizer": SGD | {"linear_decay_learning_rate": {}}}),
    "num_epochs": (
        12, {"dense_optimizer": SGD | {"linear_decay_learning_rate": {"by_epoch": True}}}),
    "num_tokens": (100, {"schedule_unit": "TOKENS", "num_tokens": 64} | LINEAR),
    "schedule_unit": ("STEPS", {"gradient_accumulation_steps": 2} | LINEAR),
    "window": (32,),
    "sigmas": (1000,),
    "gradient_accumulation_steps": (2,),
    "partial_window": ("FLUSH", {"gradient_accumulation_steps": 4}),
    "on_nonfinite": ("APPLY", {"grad_clipping": {"clipping_type": "value"}}),
    "max_skipped_updates": (0, {"on_nonfinite": "SKIP"}),
    "track_grad_norms": (True,),
    "min_scale": (65536,),
    "half_precision": ("MASTER_WEIGHTS", {"half_precision": "NATIVE"}),
    "stochastic_rounding": (False, {"stochastic_rounding": True}),
    "buffers": (True, {"buffers": False}),
    "clipping_type": ("value",),
    "GradClipping.max_gradient": (0.3,),
    "norm_type": (1,),
    "enable_global_grad_clip": (True,),
    "include_tables": (True,),
    "init_scale": (2,),
    "growth_factor": (64, {"growth_interval": 2, "init_scale": 1024}),
    "backoff_factor": (0.01,),
    "growth_interval": (1, {"init_scale": 1024}),
    # Optimizers
    "weight_decay": (0.3,),
    "FusedRowWiseAdagradOptimizer.weight_decay": (
        0.3, {"weight_decay": 0.1, "weight_decay_mode": "L2"}),
    "weight_decay_mode": ("DECOUPLE", {"weight_decay": 0.1, "weight_decay_mode": "L2"}),
    "gradient_clipping": (True,),
    "max_gradient": (0.1, {"gradient_clipping": True}),
    "initial_accumulator_value": (1,),
    **dict.fromkeys(["momentum", "dampening", "beta1", "beta2", "alpha", "rho", "eta"], (0.5,)),
    **dict.fromkeys(["eps", "eps_root", "eps1", "clip_threshold"], (0.3,)),
    **dict.fromkeys(["nesterov", "fused", "scale_parameter"], (True,)),
    "amsgrad": (True, {"beta2": 0.5}),
    "relative_step": (True, {"lr": None}),
    "warmup_init": (True, {"lr": None, "relative_step": True}),
    "eps2": (1, {"scale_parameter": True}),
    "decay_rate": (-0.2,),
    "eps_style": ("TENSORFLOW", {"eps": 0.1}),
    "centered": (True,),
    "MuonOptimizer.nesterov": (False,),
    "ns_steps": (2,),
    "adjust_lr": ("MATCH_RMS_ADAMW",),
    "row_blocks": ([2, 1],),
    **dict.fromkeys(["full_precision", "equalize_rows", "polar_express", "renormalize"], (True,)),
    "neuron_beta2": (0.5,),
    "cautious_decay": (True, {"weight_decay": 0.3}),
    "adjust_decay": (True, {"weight_decay": 0.3, "adjust_lr": "MATCH_RMS_ADAMW"}),
    "always_adapt": (True, {"weight_decay": 0, "lr": 0.002}),
    "learning_rate_power": (-0.25,),
    **dict.fromkeys(["ftrl_beta", "l1_reg", "l2_reg"], (1,)),
    "CustomOptimizer.type": ("Adamax",),
    "library": ("pytorch_optimizer", {"type": "RAdam", "lr": 0.01}),
    "share_instance": (True,),
    "CustomOptimizer.params": ("betas=(0.5, 0.5)",),
    # Schedules
    "by_epoch": (True,),
    "warmup_size": (3,),
    "warmup_ratio": (0.5, {"warmup_size": None, "warmup_ratio": 0.25}),
    "warmup_learning_rate": (0.005, {"warmup_size": 3}),
    "min_learning_rate": (0.019,),
    **dict.fromkeys(["hold_size", "T_mult", "power"], (3,)),
    **dict.fromkeys(["decay_size", "T_max", "T_0"], (12, {"min_learning_rate": 0.001})),
    "decay_factor": (0.25,),
    "staircase": (False,),
    "warmup": (True,),
    **dict.fromkeys(["schedule_sizes", "boundaries"], ([5],)),
    "ManualStepLR.learning_rates": ([0.02],),
    "PiecewiseConstantLR.learning_rates": (
        [0.1, 0.02], {"factors": None, "learning_rates": [0.1, 0.01]}),
    "factors": ([0.25],),
    "size": (2,),
    "first_step": (2, {"linear_decay_learning_rate": {"min_learning_rate": 0.001}}),
    **dict.fromkeys(["start", "start_factor"], (0.25,)),
    "to": (0.001, {"to_factor": None, "to": 0.01}),
    "to_factor": (0.25,),
    "Segment.size": (3,),
    "ratio": (0.25, {"size": None, "ratio": 0.5}),
    "shape": ("SQRT",),
    "setting": ("beta1",),
    "mode": ("MAX",),
    "factor": (0.25,),
    **dict.fromkeys(["patience", "cooldown"], (3,)),
    "threshold": (0.5,),
    "threshold_mode": ("ABSOLUTE", {"threshold": 0.5}),
    "metric": ("auc",),
    "PlateauLR.by_epoch": (True, EPOCHS_WARMUP),
    "CustomLR.type": ("OtherPromiseLR",),
    "CustomLR.params": ("power=2",),
}  # fmt: skip

# These leave the weights as they are, by design.
EQUIVALENT = {
    "fused": "another kernel for the same formula",
    "compile": "the same formula; tests/algorithms/test_compiled.py shows that it is compiled",
    "enable_global_grad_clip": "the norm is always over all ranks",
    "enable_state_sharding": "it moves the state between ranks",
    "track_grad_norms": "it only measures",
    "metric": "only a host's callback reads it; tests/hosts shows that",
    "allow": "it only silences a warning",
    "share_instance": "with no rule to share it; tests/plugins shows it with one",
}

# Here the effect is itself a diagnostic, or the case cannot be written without one.
REPORTED = {
    "strict_matching": "conflict",
    "update": "unsupported",  # a table that is not sharded has no kernel
    "size": "conflict",  # in the last phase
    "frozen": "no-effect",  # of the rule without it
    "relative_step": "default-lr",  # without it
    "share_instance": "no-effect",
    "max_skipped_updates": "FloatingPointError",
    "allow": "unlikely-value",  # without it
    "EMAConfig.setting": "bad-value",  # `decay` is all that can vary there
}


def fields(message=schema.ROOT, above=()):
    """The path to each field, wherever it can stand. A message is not followed into itself."""
    for field in message.fields:
        yield (*above, field)
        if field.message_type and field.message_type not in [f.message_type for f in above]:
            yield from fields(field.message_type, (*above, field))


def dotted(path):
    return ".".join(field.name for field in path)


# `extends` is gone once a file is read, and has tests of its own.
SETTINGS = [p for p in fields() if not p[-1].message_type and p[-1].name != "extends"]
ONEOFS = {
    (path[:-1], path[-1].containing_oneof): None for path in fields() if path[-1].containing_oneof
}


def least(message):
    has_lr = "lr" in message.fields_by_name and not message.oneofs
    return copy.deepcopy(LEAST.get(message.name, {"lr": 0.1} if has_lr else {}))


def config_with(path, values):
    """The least config in which the message at `path` has these values."""
    root = message = least(schema.ROOT)
    for field in path:
        if oneof := field.containing_oneof:
            for rival in oneof.fields:
                message.pop(rival.name, None)
            if field.name.endswith("_optimizer") or "learning_rates" in values:
                message.pop("lr", None)
        inner = least(field.message_type)
        if field.name == "vary" and field.containing_type.name == "EMAConfig":
            inner["setting"], message["decay"] = "decay", 0.99
        # A phase needs one before it, to be more than its schedule.
        earlier = [{"size": 1}] if field.name == "phases" else []
        message[field.name] = [*earlier, inner] if schema.is_repeated(field) else inner
        if field.name == "phases" and values.get("by_epoch"):
            message["by_epoch"] = True  # a phase cannot differ from the whole
        message = inner
    message |= values
    return json.dumps(root)


def case_of(path):
    field = path[-1]
    value, *beside = CASES.get(f"{field.containing_type.name}.{field.name}") or CASES[field.name]
    before = beside[0] if beside else {}
    return config_with(path[:-1], before), config_with(path[:-1], before | {field.name: value})


class Model(nn.Module):
    """It has what a config's settings are about, if they need more than a plain model."""

    def __init__(self, config, has_tables):
        super().__init__()
        torch.default_generator.manual_seed(1)
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 3)
        self.users, self.items = (nn.Embedding(2, 3, sparse=has_tables) for _ in range(2))
        self.layers, self.others = (nn.Sequential(nn.Linear(3, 3)) for _ in range(2))
        self.scales = nn.ParameterList([torch.ones(3)])
        self.register_buffer("count", torch.zeros(1))
        if "muon_optimizer" in str(config):  # which takes only matrices
            for vector in (weight for weight in self.parameters() if weight.ndim == 1):
                vector.requires_grad = False
            if "row_blocks" in str(config) and not has_tables:  # their two rows cannot be split so
                self.users.weight.requires_grad = self.items.weight.requires_grad = False
        if config.dense_optimizer.HasField("half_precision"):
            self.head.bfloat16()
        if config.sparse_optimizer.HasField("stochastic_rounding"):
            self.users.bfloat16()
        self.has_bad_batch = config.HasField("grad_clipping") or config.HasField("on_nonfinite")
        self.has_bad_batch &= config.grad_clipping.clipping_type != "norm"

    def forward(self, step):
        self.count += 1
        ids = torch.tensor([0, 1, step % 2])
        hidden = self.body(self.users(ids) + self.items(ids)).tanh()
        hidden = self.others(self.layers(hidden) * self.scales[0]) + hidden
        error = self.head(hidden.to(self.head.weight.dtype)) - math.sin(step)
        if self.has_bad_batch and step == 3:
            return math.inf * self.head.bias.sum()
        return 4 * error.half().float().square().sum()  # so that a high loss scale overflows

    def weights(self):
        return torch.cat([tensor.flatten() for tensor in self.state_dict().values()])


def through_build(config):
    model = Model(config, has_tables=config.HasField("sparse_optimizer"))
    if model.has_bad_batch or config.HasField("grad_scaler"):
        config.allow.append("nonfinite")
    optimizer = tzopt.build(config, model)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        optimizer.scale(model(step), 4 if config.num_tokens else None).backward()
        optimizer.step()
        if optimizer.plan.recipe.plateaus:
            optimizer.report(40 - 2 * min(step, 6))
        if step % STEPS_AN_EPOCH == 0:
            optimizer.end_epoch()
    if not config.dense_optimizer.HasField("ema"):
        return model.weights()
    with optimizer.averaged_weights():
        return model.weights()


def through_dispatcher(config):
    model = Model(config, has_tables=False)
    dense, sparse = config.dense_optimizer, config.sparse_optimizer
    pairs = [tzopt.create_sparse_optimizer(sparse, name, "cuda") for name in ("users", "items")]
    tables = [table_stand_in(arguments) for _, arguments in pairs]
    schedulers = [tzopt.create_scheduler(table, sparse, STEPS) for table in tables]
    cls, arguments = tzopt.create_dense_optimizer(dense, model)
    schedulers.append(tzopt.create_scheduler(optimizer := cls(**arguments), dense, STEPS))
    return train_by_hand(model, [optimizer], schedulers, pairs, tables)


def through_optimizer_builder(config):
    """As TorchEasyRec's trainer calls it."""
    model = Model(config, has_tables=False)
    dense, sparse = config.dense_optimizer, config.sparse_optimizer
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    classes, arguments, patterns = builder.create_part_optimizer(dense)
    rest, parts = builder.group_param_by_regex_pattern(trainable, patterns)
    optimizers, indices = builder.build_part_optimizers(classes, arguments, parts)
    schedulers = builder.create_part_optim_schedulers(optimizers, dense, indices, STEPS)
    cls, arguments = builder.create_dense_optimizer(dense)
    optimizers.append(cls(rest.values(), **arguments))
    schedulers.append(builder.create_scheduler(optimizers[-1], dense, STEPS))
    pair = builder.create_sparse_optimizer(sparse)
    schedulers.append(builder.create_scheduler(table := table_stand_in(pair[1]), sparse, STEPS))
    return train_by_hand(model, optimizers, schedulers, [pair], [table])


def table_stand_in(arguments):
    rule = arguments.pop("_batch_key", "sparse")
    assert arguments.keys() <= kernel_arguments()
    return torch.optim.SGD([{"params": [torch.zeros(())], "rule": rule}], arguments["lr"])


def train_by_hand(model, optimizers, schedulers, pairs, tables):
    """Most table kernels need CUDA, so a table's part of the result is what its kernel would be
    given: the class, the arguments and each rate."""
    given = list(repr(pairs).encode())
    for step in range(1, STEPS + 1):
        given += [table.param_groups[0]["lr"] for table in tables]
        model.zero_grad()
        model(step).backward()
        for optimizer in (*optimizers, *tables):
            optimizer.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % STEPS_AN_EPOCH == 0:
                scheduler.step()
    return torch.cat([model.weights(), torch.tensor(given)])


@cache
def kernel_arguments():
    need_torchrec()
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    return {"lr", *inspect.signature(fbgemm.SplitTableBatchedEmbeddingBagsCodegen).parameters}


@cache
def outcome(route, text):
    """The weights, or None after an error; and all that was reported."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tzopt.ConfigWarning)
        try:
            weights = route(tzopt.loads(text))
        except tzopt.ConfigError as error:
            return None, str(error)
        except FloatingPointError:
            return None, "[FloatingPointError]"
    assert weights.isfinite().all()
    return weights, "".join(str(warning.message) for warning in caught)


def reported_name(path):
    if dotted(path).endswith("ema.vary.setting"):
        return "EMAConfig.setting"
    return "Segment.size" if dotted(path).endswith("segments.size") else path[-1].name


def differ(a, b):
    return a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=1e-5)


def test_every_case_and_exception_is_of_a_field():
    names = {path[-1].name for path in SETTINGS}
    names |= {f"{path[-1].containing_type.name}.{path[-1].name}" for path in SETTINGS}
    assert {*CASES, *EQUIVALENT, *REPORTED} <= names | {"EMAConfig.setting"}


@pytest.mark.parametrize("path", SETTINGS, ids=dotted)
def test_under_build_a_setting_changes_the_weights(path, request):
    name = path[-1].name
    if name == "enable_state_sharding":
        request.getfixturevalue("one_rank")
    (before, said), (after, said_after) = (outcome(through_build, text) for text in case_of(path))
    if code := REPORTED.get(reported_name(path)):
        assert (f"[{code}]" in said) != (f"[{code}]" in said_after)
    else:
        assert said == said_after == ""
    if after is not None:
        assert differ(before, after) == (name not in EQUIVALENT)


# The dispatcher is handed one block, and the rest of the config is its caller's to apply.
@pytest.mark.parametrize("path", [p for p in SETTINGS if p[0].name in schema.BLOCKS], ids=dotted)
def test_under_optimizer_builder_a_setting_changes_the_weights_or_is_reported(path):
    need_torchrec()
    outcomes = (outcome(through_optimizer_builder, text) for text in case_of(path))
    (before, said_before), (after, said) = outcomes
    name = path[-1].name
    if after is None:  # refused, for the setting or for a block that holds it
        assert "`table_optimizers`" in said or any(f"`{field.name}`" in said for field in path[1:])
    elif path[1].name == "ema":  # all of which is the trainer's to apply
        assert "`ema`" in said and not differ(before, after)
    elif f"`{name}`" in said and not differ(before, after):
        assert f"`{name}`" not in said_before
    else:
        is_equivalent = name in EQUIVALENT or name == "update"  # IN_BACKWARD is what the class does
        assert differ(before, after) != is_equivalent


def is_about_groups(path):
    """A schedule's curve and an optimizer's arguments are `optimizer_builder`'s, and are tried
    there. But a class must also read a dense rule's settings from the group."""
    chosen = [field.containing_oneof.name for field in path if field.containing_oneof]
    is_dense_rules = "part_optimizers" in dotted(path) and chosen == ["optimizer"]
    is_shared = chosen or ".segments." in dotted(path)
    return path[0].name in schema.BLOCKS and (is_dense_rules or not is_shared)


@pytest.mark.parametrize("path", [*filter(is_about_groups, SETTINGS)], ids=dotted)
def test_the_dispatcher_applies_a_setting_as_build_does_or_refuses_as_check_foretells(path):
    need_torchrec()
    before, after = case_of(path)
    if len(path) > 2 and path[2].containing_oneof:  # the block needs the rule's class
        config = json.loads(after)
        config["dense_optimizer"].pop("adam_optimizer")
        config["dense_optimizer"][path[2].name] = least(path[2].message_type)
        after = json.dumps(config)
    weights, said = outcome(through_dispatcher, after)
    found = read(Source("<string>", after), (), [check_for_dispatcher]).report.diagnostics
    if errors := [diagnostic for diagnostic in found if diagnostic.severity == "error"]:
        assert weights is None
        assert any(error.message in said for error in errors)
    elif path[0].name == "dense_optimizer":
        config = json.loads(after)
        del config["sparse_optimizer"]
        expected, _ = outcome(through_build, json.dumps(config))
        assert weights is expected is None or not differ(weights[: len(expected)], expected)
    # Only a sharded model shows the conflict, and IN_BACKWARD is what the classes do.
    elif path[-1].name not in ("strict_matching", "update"):
        assert differ(outcome(through_dispatcher, before)[0], weights)


@pytest.mark.parametrize(
    ("path", "oneof"), ONEOFS, ids=lambda x: getattr(x, "name", 0) or dotted(x)
)
def test_no_two_members_of_a_oneof_train_alike(path, oneof):
    ends = {}
    for member in oneof.fields:
        # Adam and AdamW part only over decay.
        decay = {"weight_decay": 0.1} if member.name.startswith("adam") else {}
        ends[member.name], said = outcome(through_build, config_with((*path, member), decay))
        assert said == ""
    assert [pair for pair in combinations(ends, 2) if not differ(*map(ends.get, pair))] == []


@pytest.mark.parametrize("path", SETTINGS, ids=dotted)
def test_check_foretells_what_optimizer_builder_refuses_or_leaves_out(path):
    need_torchrec()
    texts = case_of(path)
    is_of_block = path[0].name in schema.BLOCKS
    text = f'{{"train_config": {texts[1]}}}' if is_of_block else texts[1]  # a pipeline
    found = read(Source("<string>", text), (), [check_for_dispatcher]).report.diagnostics
    if not is_of_block:
        is_reported = any(f"apply `{path[0].name}`" in diagnostic.message for diagnostic in found)
        assert is_reported != path[0].name.startswith(
            ("num_steps", "num_epochs", "schedule_unit", "allow")
        )
    else:
        is_refused = outcome(through_optimizer_builder, texts[1])[0] is None
        needs_patch = any("only inside TorchEasyRec" in diagnostic.message for diagnostic in found)
        assert is_refused == (needs_patch or any(each.severity == "error" for each in found))
