"""The dispatcher's groups, tables and schedulers, against torch by hand, formulas and `build`."""

import contextlib
import gc
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from optional import need_torchrec
from ranks import rank_and_size
from torch import nn

import tzopt
from tzopt.cli import main


def block(side, inside):
    return getattr(tzopt.loads(f"{side}_optimizer {{ {inside} }}"), f"{side}_optimizer")


def network():
    torch.manual_seed(3)
    layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    parts = {"stem": nn.Linear(3, 3), "layers": layers, "head": nn.Linear(3, 2)}
    return nn.ModuleDict(parts)


def fit(model, steps, optimizer, *schedulers):
    for step in steps:
        inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model.head(model.layers(model.stem(inputs)).tanh()).square().sum().backward()
        for stepped in (optimizer, *schedulers):
            stepped.step()
    return model.state_dict()


def dispatch(dense, model, num_steps=8):
    cls, arguments = tzopt.create_dense_optimizer(dense, model)
    optimizer = cls(**arguments)
    return optimizer, tzopt.create_scheduler(optimizer, dense, num_steps)


RULES = """
  adamw_optimizer { lr: 0.1 weight_decay: 0.2 }
  linear_decay_learning_rate { min_learning_rate: 0.02 }
  vary { setting: "weight_decay" segments { to: 0.6 } }
  no_decay {}
  layer_decay { decay: 0.5 layers: "layers" }
  part_optimizers { module: "stem" frozen: true }
  part_optimizers {
    module: "head" adamw_optimizer { lr: 0.03 beta1: 0.5 } lr_scale: 2
    exponential_decay_learning_rate { decay_size: 2 decay_factor: 0.5 }
    vary { setting: "beta1" segments { to: 0.9 } }
  }"""


def test_groups_and_curves_are_those_of_torch_by_hand():
    ours, theirs = network(), network()
    optimizer, scheduler = dispatch(block("dense", RULES), ours)
    assert type(optimizer) is torch.optim.AdamW
    fit(ours, range(8), optimizer, scheduler)

    groups = [{"params": [p]} for p in theirs.layers.parameters()]
    hand = torch.optim.AdamW([*groups, {"params": theirs.head.parameters()}], weight_decay=0)
    *body, head = hand.param_groups
    for t in range(8):
        for group, factor in zip(body, (0.25, 0.25, 0.5, 0.5), strict=True):
            group["lr"] = factor * (0.1 - 0.01 * t)
            group["weight_decay"] = 0.2 + 0.05 * t if group["params"][0].ndim == 2 else 0
        head.update(lr=0.06 * 0.5 ** (t // 2), betas=(0.5 + 0.05 * t, 0.999))
        fit(theirs, [t], hand)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    "text",
    [
        RULES,
        """rmsprop_optimizer { lr: 0.01 momentum: 0.5 centered: true }
        part_optimizers { max_ndim: 1 rmsprop_optimizer { lr: 0.02 } }""",
        """adafactor_optimizer { relative_step: true }
        part_optimizers { module: "head" lr_scale: 3 }""",
        """custom_optimizer { type: "NAdam" lr: 0.1 } part_optimizers { module: "head" lr: 0.01 }
        vary { setting: "beta2" segments { to_factor: 0.5 } }""",
        """sgd_optimizer { lr: 0.1 } vary { setting: "lr_scale" segments { to: 0.1 } }
        part_optimizers { module_type: "Linear" min_ndim: 2 lr_scale: 0.1 first_step: 1
          piecewise_constant_learning_rate { boundaries: 3 factors: 0.1 } }""",
    ],
    ids=["rules", "unlike settings", "relative step", "plugin", "scales"],
)
def test_a_run_that_is_resumed_through_torchs_state_dicts_ends_as_under_build(text):
    config, built = tzopt.loads(f"dense_optimizer {{ {text} }}"), network()
    expected = fit(built, range(8), tzopt.build(config, built, num_steps=8))

    first = network()
    stateful = dispatch(config.dense_optimizer, first)
    fit(first, range(3), *stateful)
    torch.save([each.state_dict() for each in (first, *stateful)], file := io.BytesIO())
    file.seek(0)
    weights, of_optimizer, of_scheduler = torch.load(file)
    second = network()
    second.load_state_dict(weights)
    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer, second)
    optimizer = cls(**arguments)
    optimizer.load_state_dict(of_optimizer)
    scheduler = tzopt.create_scheduler(optimizer, config.dense_optimizer, 8)
    scheduler.load_state_dict(of_scheduler)
    torch.testing.assert_close(fit(second, range(3, 8), optimizer, scheduler), expected)


SGD = "sgd_optimizer { lr: 0.1 weight_decay: 0.1 } "
HEAD = 'part_optimizers { module: "head" '
STEPPED = "exponential_decay_learning_rate { decay_size: 2 "


@pytest.mark.parametrize(
    ("text", "word"),
    [
        (SGD + HEAD + "adam_optimizer { lr: 0.1 } }", "torch.optim.Adam"),
        (SGD + HEAD + "clamp { min: 0 } }", "clamp"),
        (SGD + HEAD + "frozen_updates: 2 }", "frozen_updates"),
        (SGD + "ema { decay: 0.9 }", "ema"),
        (SGD + STEPPED + "}" + HEAD + STEPPED + "by_epoch: true } }", "by_epoch"),
        (
            "adagrad_optimizer { lr: 0.1 }"
            + HEAD
            + "adagrad_optimizer { lr: 0.1 initial_accumulator_value: 1 } }",
            "initial_accumulator_value",
        ),
    ],
)
def test_what_one_optimizer_cannot_do_is_refused_and_foretold(text, word, tmp_path, capsys):
    with pytest.raises(tzopt.ConfigError, match=rf"(?s){word}.*tzopt\.build"):
        dispatch(block("dense", text), network())
    (path := tmp_path / "a.config").write_text(f"dense_optimizer {{ {text} }}")
    assert main(["check", "--for", "dispatcher", str(path)]) == 1
    assert word in "".join(capsys.readouterr())


def test_check_holds_a_pipeline_to_what_torcheasyrec_calls(tmp_path):
    ours, path = f"dense_optimizer {{ {SGD} no_decay {{}} }}", tmp_path / "a.config"
    for text, status in (ours, 0), (f"train_config {{ {ours} }}", 1):
        path.write_text(text)
        assert main(["check", "--for", "dispatcher", "--strict", str(path)]) == status


@pytest.mark.parametrize("text", [HEAD + "lr: 1 }", "no_decay {}"])
def test_without_the_model_nothing_is_skipped(text):
    with pytest.raises(tzopt.ConfigError, match="needs the model"):
        tzopt.create_dense_optimizer(block("dense", SGD + text))


def test_half_precision_is_refused_unless_it_is_frozen_or_asked_for():
    model = network()
    model.head.bfloat16()
    with pytest.raises(tzopt.ConfigError, match=r"(?s)`head\.weight`.*tzopt\.build"):
        dispatch(block("dense", SGD), model)
    for text, count in ("half_precision: NATIVE", 8), (HEAD + "frozen: true }", 6):
        optimizer, _ = dispatch(block("dense", SGD + text), model)
        assert len(optimizer.param_groups[0]["params"]) == count


def test_two_parameters_on_one_memory_are_refused_until_they_are_tied_again():
    model = network()
    model.layers[1].weight = model.stem.weight
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(tzopt.ConfigError, match=r"(?s)`stem.weight`.*`layers.1.weight`.*build"):
        dispatch(block("dense", SGD), model)
    frozen = 'part_optimizers { module: "stem" frozen: true }'
    assert len(dispatch(block("dense", SGD + frozen), model)[0].param_groups[0]["params"]) == 5
    model.layers[1].weight = model.stem.weight
    assert len(dispatch(block("dense", SGD), model)[0].param_groups[0]["params"]) == 7


def test_quantized_weights_are_refused():
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight as Int8

    model = network()
    model.head.weight = nn.Parameter(Int8.from_float(model.head.weight))
    with pytest.raises(tzopt.ConfigError, match=r"(?s)quantized weights `head.weight`.*build"):
        dispatch(block("dense", SGD), model)


def test_a_rule_means_the_name_that_the_author_gave():
    model = network()
    nn.utils.parametrizations.orthogonal(model.head)
    rule = r'part_optimizers { regex_pattern: "head.weight" lr: 1 }'
    optimizer, _ = dispatch(block("dense", SGD + rule), model)
    assert optimizer.param_groups[1]["params"][0] is model.head.parametrizations.weight.original


def test_a_plugins_groups_have_what_its_constructor_makes_of_the_arguments():
    @tzopt.register_optimizer("PercentSGD")
    class PercentSGD(torch.optim.Optimizer):
        def __init__(self, params, lr, weight_decay=0, **others):
            super().__init__(params, {"lr": lr, "weight_decay": weight_decay / 100})

    text = 'custom_optimizer { type: "PercentSGD" lr: 1 params: "weight_decay=50, rank=4" }'
    optimizer, _ = dispatch(block("dense", text + "no_decay {}"), network())
    assert [(g["weight_decay"], g["rank"]) for g in optimizer.param_groups] == [(0.5, 4), (0, 4)]


def test_a_group_of_another_config_is_refused():
    optimizer, _ = dispatch(block("dense", SGD + HEAD + "lr: 1 }"), network())
    with pytest.raises(tzopt.ConfigError, match="dense/head"):
        tzopt.create_scheduler(
            optimizer, block("dense", SGD + HEAD.replace("head", "x") + "lr: 1}")
        )


def test_a_group_that_is_added_is_not_left_unscheduled():
    dense = block("dense", SGD + STEPPED + "decay_factor: 0.5 }" + HEAD + "lr: 1 }")
    optimizer, scheduler = dispatch(dense, model := network())
    fit(model, range(1), optimizer, scheduler)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 4})
    with pytest.raises(tzopt.ConfigError, match="set_step"):
        scheduler.step()
    tzopt.create_scheduler(optimizer, dense).set_step(2)
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.5, 2]


def test_a_table_is_known_by_its_name_or_any_of_its_paths():
    need_torchrec()
    rules = """sgd_optimizer { lr: 0.1 } table_optimizers { table: "left.t" lr_scale: 2 }
        table_optimizers { table: "right.embeddings.t" lr: 0.3 }
        table_optimizers { regex_pattern: "u.*" frozen: true }"""
    rates = {"t": 0.1, "left.embedding_bags.t.weight": 0.2, "right.t": 0.3, "left.user": 0}
    sparse = block("sparse", rules)
    assert {t: tzopt.create_sparse_optimizer(sparse, t)[1]["lr"] for t in rates} == rates
    with pytest.raises(tzopt.ConfigError, match="table=name"):
        tzopt.create_sparse_optimizer(sparse)
    only = block("sparse", 'table_optimizers { table: "user" sgd_optimizer { lr: 1 } }')
    with pytest.raises(tzopt.ConfigError, match=r"\]: nothing trains the tables `item`") as refusal:
        tzopt.create_sparse_optimizer(only, "item")
    assert "matches no table" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "rowwise_adagrad_optimizer { lr: 0.1 weight_decay: 0.1 weight_decay_mode: L2 }",
        "adam_optimizer { lr: 0.1 weight_decay: 0.1 }",
    ],
)
def test_a_kernel_is_held_against_its_device(text):
    need_torchrec()
    sparse = block("sparse", text)
    assert tzopt.create_sparse_optimizer(sparse, device="cuda:1")[1]["weight_decay"] == 0.1
    with pytest.raises(tzopt.ConfigError, match=r"(?is)cpu.*tzopt\.build"):
        tzopt.create_sparse_optimizer(sparse, device=torch.device("cpu"))


def test_the_device_is_cuda_where_there_is_one():
    need_torchrec()
    sparse = block(
        "sparse", "rowwise_adagrad_optimizer { lr: 1 weight_decay: 1 weight_decay_mode: DECOUPLE }"
    )
    refusal = pytest.raises(tzopt.ConfigError, match="drops `weight_decay`")
    with contextlib.nullcontext() if torch.cuda.is_available() else refusal:
        assert tzopt.create_sparse_optimizer(sparse)[1]["weight_decay"] == 1


# `user` and `item` get equal arguments, for which TorchRec would make one kernel.
TABLES = """
  adagrad_optimizer { lr: 0.1 } constant_learning_rate { warmup_size: 4 }
  table_optimizers {
    table: "tables.item" exponential_decay_learning_rate { decay_size: 1 decay_factor: 0.5 }
  }
  table_optimizers { table: "tag" frozen: true }"""
RATES = {"user": [0, 0.025, 0.05, 0.075, 0.1], "item": [0.1 / 2**t for t in range(5)]}


def sharded(sparse, placement, lookup="sum", dtype="FP32", name=lambda path: path):
    import recommender
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    model = recommender.Recommender(lookup, torch.device("meta"), dtype)
    for path, weight in model.tables.named_parameters("tables"):
        cls, arguments = tzopt.create_sparse_optimizer(sparse, table=name(path))
        _apply_optimizer_in_backward(cls, [weight], arguments)
    if placement:
        model = recommender.shard(model, placement)
    else:
        model = DistributedModelParallel(model, device=recommender.CPU)
    start = recommender.start_weights()
    for table, (row, column), tensor in recommender.local_shards_of(model):
        tensor.detach().copy_(start[table][row:, column:][: len(tensor), : tensor.shape[1]])
    return model


def wire(config, model):
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer, model)
    named = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(named, lambda _: cls(**arguments))
    optimizer = CombinedOptimizer([("sparse", model.fused_optimizer), dense])
    blocks = config.sparse_optimizer, config.dense_optimizer
    return optimizer, [tzopt.create_scheduler(optimizer, block) for block in blocks]


def _tables_follow_their_rules(placement, lookup):
    import recommender

    text = TABLES.replace("tables.item", "item") if lookup == "sequence" else TABLES
    config, batches = tzopt.loads(recommender.config_text(text)), recommender.make_batches(5)
    model = sharded(config.sparse_optimizer, placement, lookup)
    optimizer, schedulers = wire(config, model)
    rank, size = rank_and_size()
    for step, batch in enumerate(batches):
        if step == 3:  # as a checkpoint does, which keeps one rank's copy of a plain value
            saved = [[scheduler.state_dict() for scheduler in schedulers]]
            dist.broadcast_object_list(saved, size - 1)
            optimizer, schedulers = wire(config, model)
            for scheduler, state in zip(schedulers, saved[0], strict=True):
                scheduler.load_state_dict(state)
        model(batch[rank::size]).backward()
        optimizer.step()
        optimizer.zero_grad()  # which would give the kernels the rates of this update again
        for scheduler in schedulers:
            scheduler.step()
    adagrad = dict.fromkeys(RATES, "adagrad_optimizer { lr: 0.1 }") | {"tag": None}
    weights = recommender.weights_of(model)
    recommender.assert_same(weights, recommender.expected(adagrad, batches, lookup, rates=RATES))
    built = recommender.trained(recommender.config_text(text), placement, batches, lookup)
    recommender.assert_same(weights, built, 1e-6)


@pytest.mark.parametrize(("placement", "lookup"), [("table_wise", "sum"), ("row_wise", "sequence")])
def test_tables_follow_their_rules_on_two_ranks(two_ranks, placement, lookup):
    """Table-wise, the second rank holds no shard."""
    need_torchrec()
    two_ranks(_tables_follow_their_rules, placement, lookup)


def _data_parallel_tables_are_refused():
    import recommender

    config = tzopt.loads(recommender.config_text("adagrad_optimizer { lr: 0.1 }"))
    mixed = {"user": "table_wise", "item": "data_parallel", "tag": "table_wise"}
    for placement in (mixed, None):  # the default planner replicates tables that are this small
        model = sharded(config.sparse_optimizer, placement)
        with pytest.raises(tzopt.ConfigError, match=r"(?s)`item`.* data-parallel.*tzopt\.build"):
            tzopt.create_dense_optimizer(config.dense_optimizer, model)
        with pytest.raises(tzopt.ConfigError, match=r"(?s)`item`.* data-parallel.*tzopt\.build"):
            tzopt.create_scheduler(model.fused_optimizer, config.sparse_optimizer)


def test_every_rank_refuses_a_data_parallel_table(two_ranks):
    need_torchrec()
    two_ranks(_data_parallel_tables_are_refused)


def test_the_scheduler_holds_the_sharded_tables_against_the_config(one_rank):
    need_torchrec()

    def schedule(text, **how):
        model = sharded(sparse := block("sparse", text), "table_wise", **how)
        gc.freeze()  # as some trainers do, once the model is made
        try:
            tzopt.create_scheduler(model.fused_optimizer, sparse)
        finally:
            gc.unfreeze()

    with pytest.raises(tzopt.ConfigError, match=r'table="tables\.embedding_bags\.item"'):
        schedule(TABLES, name=lambda path: path.split(".")[-2])  # a name alone has no path
    with pytest.raises(tzopt.ConfigError, match="round small updates away"):
        schedule(TABLES, dtype="FP16")
    with pytest.warns(tzopt.ConfigWarning, match="`tables.itme`.* matches no table"):
        schedule(TABLES.replace("item", "itme"))


def test_a_table_that_was_given_no_optimizer_is_refused(one_rank):
    need_torchrec()
    import recommender
    from torchrec.distributed import DistributedModelParallel, planner

    model = recommender.Recommender(device=torch.device("meta"))
    fused = dict.fromkeys(recommender.DIMS, planner.ParameterConstraints(compute_kernels=["fused"]))
    plan = planner.EmbeddingShardingPlanner(planner.Topology(1, "cpu"), constraints=fused)
    model = DistributedModelParallel(
        model, device=recommender.CPU, plan=plan.collective_plan(model)
    )
    sparse = block("sparse", "adagrad_optimizer { lr: 0.1 }")
    with pytest.raises(tzopt.ConfigError, match="sharded without the optimizer of `sparse`"):
        tzopt.create_scheduler(model.fused_optimizer, sparse)


def small(text, placement="table_wise", names="abc", pooling="SUM", sharder=None, given=None):
    """Three weighted tables of ones, and their scheduler. `given` edits a class and arguments."""
    torchrec = need_torchrec()
    import recommender
    from torch.distributed.optim import _apply_optimizer_in_backward

    sparse, mode = tzopt.loads(text).sparse_optimizer, torchrec.PoolingType[pooling]
    configs = [torchrec.EmbeddingBagConfig(4, 4, n, feature_names=[n], pooling=mode) for n in names]
    tables = torchrec.EmbeddingBagCollection(configs, True, torch.device("meta"))
    for name, table in tables.embedding_bags.items():
        cls, arguments = tzopt.create_sparse_optimizer(sparse, name, "cpu")
        cls, arguments = given(cls, arguments) if given else (cls, arguments)
        _apply_optimizer_in_backward(cls, table.parameters(), arguments)
    sharders = sharder and [
        torchrec.distributed.embeddingbag.EmbeddingBagCollectionSharder(sharder)
    ]
    model = recommender.shard(nn.ModuleDict({"tables": tables}), placement, sharders=sharders)
    weights = {name: w.detach().fill_(1) for name, _, w in recommender.local_shards_of(model)}
    tzopt.create_scheduler(model.fused_optimizer, sparse)
    return model.module.tables, weights


def look_up(tables, names="abc", weights=None, **more):
    """Row 0 of each table has a gradient of 1."""
    ids = torch.zeros(len(names), dtype=torch.long)
    weights = torch.ones(len(names)) if weights is None else weights
    return tables(
        need_torchrec().KeyedJaggedTensor([*names], ids, weights, ids + 1, **more)
    ).values()


ADAGRAD = "sparse_optimizer { adagrad_optimizer { lr: 0.5 } }"
WITH_RULE = 'sparse_optimizer { sgd_optimizer { lr: 0.5 } table_optimizers { table: "b" %s } }'


def test_torchrecs_faults_are_errors_that_the_config_can_allow(one_rank):
    learnt, text = torch.ones(3, requires_grad=True), WITH_RULE % "lr: 1"
    look_up(small(ADAGRAD)[0], weights=learnt).sum().backward()
    assert learnt.grad.tolist() == [4, 4, 4]
    with pytest.raises(tzopt.ConfigError, match=r"per-sample weights .* need a gradient"):
        look_up(small(text)[0], weights=learnt)
    with pytest.raises(tzopt.ConfigError, match="too large a gradient"):
        look_up(small(ADAGRAD, names="a", pooling="MEAN")[0], "a", learnt[:1])
    mixed = {"a": "row_wise", "b": "table_wise", "c": "table_wise"}
    with pytest.raises(tzopt.ConfigError, match="wrongly divides the lookups of `b`"):
        small(ADAGRAD, mixed, pooling="MEAN")
    allow = 'allow: "upstream-fault"'
    assert look_up(small(ADAGRAD + allow, mixed, pooling="MEAN")[0]).shape == (1, 12)
    assert look_up(small(text + allow)[0], weights=learnt).shape == (1, 12)


def test_variable_batches_that_a_kernel_cannot_take_are_refused(one_rank):
    inverse = [*"abc"], torch.zeros(3, 2, dtype=torch.long)
    variable = {"stride_per_key_per_rank": [[1]] * 3, "inverse_indices": inverse}
    with pytest.raises(NotImplementedError, match="collections of their own"):
        look_up(small(WITH_RULE % "lr: 1")[0], **variable)
    with pytest.raises(tzopt.ConfigError, match=r"(?s)a batch size for each.*tzopt\.build"):
        look_up(small(ADAGRAD)[0], **variable)


def test_a_frozen_table_takes_no_infinite_gradient(one_rank):
    tables, weights = small(WITH_RULE % "frozen: true")
    (look_up(tables).sum() * torch.inf).backward()
    assert weights["b"].eq(1).all()
    assert not weights["a"][0].isfinite().any()


def test_a_trainer_may_change_a_tables_rate_but_not_what_else_the_config_writes(one_rank):
    with pytest.raises(tzopt.ConfigError, match="the kernel has optimizer="):
        small(ADAGRAD, given=lambda *_: (torch.optim.SGD, {"lr": 5.0}))
    with pytest.raises(tzopt.ConfigError, match="the kernel has eps="):
        small(ADAGRAD.replace("lr:", "eps: 1 lr:"), given=lambda cls, _: (cls, {"lr": 0.5}))
    tables, weights = small(ADAGRAD, given=lambda cls, own: (cls, own | {"lr": 0.25}))
    look_up(tables).sum().backward()
    assert weights["a"][0].tolist() == pytest.approx([0.75] * 4)


def test_the_config_overrules_a_sharder(one_rank):
    with pytest.warns(tzopt.ConfigWarning, match="overrules `eps`"):
        tables, weights = small(ADAGRAD, sharder={"eps": 1.0})
    look_up(tables).sum().backward()
    assert weights["a"][0].tolist() == pytest.approx([0.5] * 4)


def test_a_setting_that_the_trainer_gives_a_group_does_not_vary():
    dense = block("dense", SGD + 'vary { setting: "weight_decay" segments { to: 0.5 size: 4 } }')
    cls, arguments = tzopt.create_dense_optimizer(dense)

    def make(*groups):
        return cls([{"params": [torch.zeros(1)], **own} for own in groups], **arguments)

    first, resumed = (make({}, {"weight_decay": 0}) for _ in range(2))
    tzopt.create_scheduler(first, dense).set_step(1)
    resumed.load_state_dict(first.state_dict())
    tzopt.create_scheduler(resumed, dense).set_step(2)
    assert [group["weight_decay"] for group in resumed.param_groups] == pytest.approx([0.3, 0])
    with pytest.warns(tzopt.ConfigWarning, match="cannot vary"):
        tzopt.create_scheduler(make({"weight_decay": 0}), dense)


@pytest.mark.parametrize("rules", ["", "no_decay {}" + HEAD + "lr_scale: 2 }"])
def test_an_edited_config_holds_through_a_resume(rules):
    def dense(settings, size):
        curve = f"linear_decay_learning_rate {{ decay_size: {size} }}"
        return block("dense", f"adamw_optimizer {{ {settings} }} {curve} {rules}")

    old = dispatch(dense("lr: 0.1 weight_decay: 0.1", 4), model := network(), None)
    fit(model, range(2), *old)
    new = dense("lr: 0.01 weight_decay: 0.3 beta1: 0.5 amsgrad: true", 8)
    for order in itertools.chain([[1]], itertools.permutations([0, 1])):
        pair = dispatch(new, model := network())
        for index in order:
            pair[index].load_state_dict(old[index].state_dict())
        for step in 2, 3:
            group = pair[0].param_groups[0]
            assert group["lr"] == pytest.approx(0.01 * (1 - step / 8))
            assert (group["weight_decay"], group["betas"][0], group["amsgrad"]) == (0.3, 0.5, True)
            fit(model, [step], *pair)

    cls, arguments = tzopt.create_dense_optimizer(new, network())
    (early := cls(**arguments)).load_state_dict(old[0].state_dict())
    with pytest.warns(tzopt.ConfigWarning, match="`lr`, .* of an earlier run"):
        tzopt.create_scheduler(early, new)


def test_check_says_that_steps_are_batches(tmp_path, capsys):
    for window in 1, 4:
        run = f"schedule_unit: STEPS gradient_accumulation_steps: {window}"
        (path := tmp_path / "a.config").write_text(f"{run} dense_optimizer {{ {SGD} }}")
        main(["check", "--for", "dispatcher", str(path)])
        assert ("after every batch" in "".join(capsys.readouterr())) == (window > 1)


def test_a_plain_sparse_table_is_not_left_out_in_silence():
    model = network()
    model["words"] = nn.Embedding(4, 2, sparse=True)
    with pytest.warns(tzopt.ConfigWarning, match="leave out `words`"):
        dispatch(block("dense", SGD), model)
    allowed = tzopt.loads(f'allow: "left-to-trainer" dense_optimizer {{ {SGD} }}')
    assert len(dispatch(allowed.dense_optimizer, model)[0].param_groups[0]["params"]) == 8
    model.words.requires_grad_(False)
    dispatch(block("dense", SGD), model)
