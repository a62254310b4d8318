import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dense import BUILT_IN
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from optional import need_torchrec

import tzopt
from tzopt import optimizer_builder


def block(side, inside):
    return getattr(tzopt.loads(f"{side}_optimizer {{ {inside} }}"), f"{side}_optimizer")


@pytest.mark.parametrize(
    ("text", "cls", "kwargs"),
    [
        (
            "sgd_optimizer { lr: 0.1 }",
            torch.optim.SGD,
            {"momentum": 0.9, "weight_decay": 0, "dampening": 0, "nesterov": False},
        ),
        (
            "adamw_optimizer { lr: 0.1 beta2: 0.98 fused: true }",
            torch.optim.AdamW,
            {"betas": (0.9, 0.98), "weight_decay": 0, "eps": 1e-8, "amsgrad": False, "fused": True},
        ),
        (
            'custom_optimizer { type: "Adamax" lr: 0.1 params: "betas=(0.8, 0.95)" }',
            torch.optim.Adamax,
            {"betas": (0.8, 0.95)},
        ),
    ],
)
def test_dense_class_and_arguments(text, cls, kwargs):
    assert tzopt.create_dense_optimizer(block("dense", text)) == (cls, {"lr": 0.1, **kwargs})


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_dense_pair_trains(name):
    cls, kwargs = tzopt.create_dense_optimizer(block("dense", f"{name}_optimizer {{ lr: 0.1 }}"))
    weight = torch.ones(2, 2, requires_grad=True)
    weight.sum().backward()
    cls([weight], **kwargs).step()
    assert (weight < 1).all()


def test_sparse_arguments_are_fresh_and_make_a_fused_kernel(one_rank):
    need_torchrec()
    import recommender
    from torch.distributed.optim import _apply_optimizer_in_backward

    sparse = block("sparse", "rowwise_adagrad_optimizer { lr: 0.1 eps: 0.5 }")
    cls, kwargs = tzopt.create_sparse_optimizer(sparse)
    assert (cls.__name__, kwargs["weight_decay_mode"].name) == ("RowWiseAdagrad", "NONE")
    model = recommender.Recommender(device=torch.device("meta"))
    _apply_optimizer_in_backward(cls, model.tables.parameters(), kwargs)
    model = recommender.shard(model, "table_wise")
    before = recommender.weights_of(model)["user"][3]
    features = recommender.jagged([{f: [(3, 1.0)] for f in recommender.TABLE_OF}])
    model.module.tables(features).values().sum().backward()
    recommender.assert_same(recommender.weights_of(model)["user"][3], before - 0.1 / (1 + 0.5))
    assert tzopt.create_sparse_optimizer(sparse)[1]["lr"] == 0.1


@pytest.mark.parametrize(
    ("create", "side", "text"),
    [
        ("sparse", "sparse", "adagrad_optimizer { lr: 1 initial_accumulator_value: 0.1 }"),
        ("sparse", "sparse", "rmsprop_optimizer { lr: 1 }"),
        ("sparse", "sparse", "sgd_optimizer { lr: 1 } update: AT_STEP"),
        ("sparse", "sparse", 'sgd_optimizer { lr: 1 } table_optimizers { table: "a" lr: 2 }'),
        ("dense", "dense", "sgd_optimizer { lr: 1 } enable_state_sharding: true"),
        ("dense", "dense", "sgd_optimizer { lr: 1 weight_decay: 1 } no_decay {}"),
        ("part", "dense", 'sgd_optimizer { lr: 1 } part_optimizers { module: "a" frozen: true }'),
        ("part", "dense", 'sgd_optimizer { lr: 1 } part_optimizers { module: "a" lr_scale: 2 }'),
    ],
)
def test_a_setting_that_a_pair_would_lose_points_to_build(create, side, text):
    with pytest.raises(tzopt.ConfigError, match=r"tzopt\.build"):
        getattr(optimizer_builder, f"create_{create}_optimizer")(block(side, text))


def test_a_message_is_checked_like_a_file():
    dense = block("dense", "adam_optimizer { lr: 1 }")
    with pytest.raises(TypeError, match=r"config\.sparse_optimizer"):
        tzopt.create_sparse_optimizer(dense)
    dense.adam_optimizer.beta1 = 1.5
    with pytest.raises(tzopt.ConfigError, match="below 1"):
        tzopt.create_dense_optimizer(dense)


def test_torcheasyrecs_own_messages_keep_their_float_rates():
    file = """name: "t.proto" package: "tzrec.protos"
      message_type { name: "AdamOptimizer"
        field { name: "lr" number: 1 type: TYPE_FLOAT label: LABEL_REQUIRED } }
      message_type { name: "DenseOptimizer" oneof_decl { name: "optimizer" }
        field { name: "adam_optimizer" number: 3 type_name: "AdamOptimizer" oneof_index: 0 } }"""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(file, descriptor_pb2.FileDescriptorProto()))
    cls = message_factory.GetMessageClass(pool.FindMessageTypeByName("tzrec.protos.DenseOptimizer"))
    assert tzopt.create_dense_optimizer(cls(adam_optimizer={"lr": 0.001}))[1]["lr"] == 0.001


def test_the_part_functions_wire_parts_as_torcheasyrec_does():
    need_torchrec()
    dense = block(
        "dense",
        """sgd_optimizer { lr: 1 momentum: 0 }
        exponential_decay_learning_rate { decay_size: 1 decay_factor: 0.5 }
        part_optimizers { regex_pattern: "nowhere" adam_optimizer { lr: 1 } }
        part_optimizers { regex_pattern: "a.*" lr: 0.2 }
        part_optimizers { module: "b" lr: 0.3 constant_learning_rate {} }""",
    )
    params = {name: torch.nn.Parameter(torch.zeros(())) for name in ("a.w", "b.w", "bb.w")}
    classes, kwargs, patterns = optimizer_builder.create_part_optimizer(dense)
    with pytest.warns(tzopt.ConfigWarning, match=r"\[no-match\].*`nowhere` gets no parameter"):
        rest, parts = optimizer_builder.group_param_by_regex_pattern(params, patterns)
    optimizers, indices = optimizer_builder.build_part_optimizers(classes, kwargs, parts)
    schedulers = optimizer_builder.create_part_optim_schedulers(optimizers, dense, indices)
    sum(params.values()).backward()
    for stepped in (*optimizers, *schedulers) * 2:
        stepped.step()
    assert (list(rest), indices) == (["bb.w"], [1, 2])
    assert [p.item() for p in params.values()] == pytest.approx([-0.3, -0.6, 0])


def test_a_part_with_an_optimizer_can_stand_for_a_block():
    parts = """part_optimizers { module: "a" adam_optimizer { lr: 0.5 } }
        part_optimizers { module: "b" lr: 2 }
        part_optimizers { module: "c" adam_optimizer { lr: 0.5 } lr_scale: 2 }"""
    whole, inherits, scaled = block("dense", f"sgd_optimizer {{ lr: 1 }} {parts}").part_optimizers
    cls, kwargs = optimizer_builder.create_dense_optimizer(whole)
    assert (cls, kwargs["lr"]) == (torch.optim.Adam, 0.5)
    for part, words in (inherits, "inherits its optimizer"), (scaled, "cannot carry `lr_scale`"):
        with pytest.raises(tzopt.ConfigError, match=words):
            optimizer_builder.create_dense_optimizer(part)


def test_without_fbgemm_dense_works_and_sparse_says_what_to_install(tmp_path):
    Path(tmp_path, "fbgemm_gpu.py").write_text("raise OSError('libcuda.so.1: cannot open')")
    code = """if True:
        import torch, tzopt
        config = tzopt.loads('''sparse_optimizer { adam_optimizer { lr: 1 } }
                                dense_optimizer { adam_optimizer { lr: 1 } }''')
        print(tzopt.create_dense_optimizer(config.dense_optimizer)[0].__name__)
        model = torch.nn.Sequential(torch.nn.Embedding(2, 2, sparse=True), torch.nn.Linear(2, 2))
        print(list(tzopt.build(config, model).learning_rates()))
        tzopt.create_sparse_optimizer(config.sparse_optimizer)"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "Adam\n['dense', 'sparse']\n"
    assert "libcuda.so.1" in done.stderr.rpartition("ImportError:")[2]
    assert sys.platform != "linux" or "pip install --no-deps 'torchrec==" in done.stderr


def test_inside_torcheasyrec_an_initial_accumulator_goes_where_its_patch_looks(monkeypatch):
    need_torchrec()
    variable = "FBGEMM_MOMENTUM1_STATE_INIT_VALUE"
    monkeypatch.setenv(variable, "0")
    monkeypatch.setitem(sys.modules, "tzrec.optim.optimizer", sys)
    text = "sparse_optimizer { adagrad_optimizer { lr: 0.1 initial_accumulator_value: 0.25 } }"
    _, arguments = tzopt.create_sparse_optimizer(tzopt.loads(text).sparse_optimizer)
    assert os.environ[variable] == "0.25" and "initial_accumulator_value" not in arguments
    later = tzopt.loads("sparse_optimizer { adam_optimizer { lr: 0.1 } }")
    tzopt.create_sparse_optimizer(later.sparse_optimizer)
    assert variable not in os.environ


def test_torcheasyrecs_trainer_applies_the_parts_and_gives_a_kernel_its_rate(one_rank):
    need_torchrec()
    import recommender
    from torch.distributed.optim import _apply_optimizer_in_backward

    dense = block("dense", 'sgd_optimizer { lr: 1 } part_optimizers { module: "a" lr: 2 }')
    assert optimizer_builder.create_dense_optimizer(dense)[1]["lr"] == 1
    sparse = block("sparse", "sgd_optimizer { lr: 0.5 } constant_learning_rate { warmup_size: 9 }")
    cls, kwargs = optimizer_builder.create_sparse_optimizer(sparse)
    model = recommender.Recommender(device=torch.device("meta"))
    _apply_optimizer_in_backward(cls, model.tables.parameters(), kwargs)
    model = recommender.shard(model, "table_wise")
    optimizer_builder.create_scheduler(model.fused_optimizer, sparse)
    before = recommender.weights_of(model)["user"][3]
    features = recommender.jagged([{f: [(3, 1.0)] for f in recommender.TABLE_OF}])
    model.module.tables(features).values().sum().backward()  # with no `zero_grad()` before it
    recommender.assert_same(recommender.weights_of(model)["user"][3], before - 0.5)
