"""Tables on one rank, judged by their weights."""

import copy
import pickle

import pytest
import torch
from optional import need_torchrec
from recommender import (
    CPU,
    DIMS,
    SPARSE,
    TABLE_OF,
    Recommender,
    assert_same,
    config_text,
    expected,
    jagged,
    lookups,
    make_batches,
    make_model,
    shard,
    start_weights,
    train,
    trained,
    weights_of,
)
from torch import nn

import tzopt

pytestmark = pytest.mark.usefixtures("one_rank")
PLACEMENTS = ["plain", "unsharded", "table_wise", "data_parallel"]
BATCHES = make_batches(4)
ADAM = SPARSE["adam"]


def built(text, placement, lookup="sum"):
    config = tzopt.loads(text)
    model = make_model(config, placement, lookup)
    return model, tzopt.build(config, model)


def updates_of(optimizer):
    return {a.aliases[0]: a.update for a in optimizer.plan.assignments if a.rule.side == "sparse"}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", SPARSE)
def test_every_optimizer_follows_its_formula_in_every_placement(name, placement):
    actual = trained(config_text(SPARSE[name]), placement, BATCHES)
    assert_same(actual, expected(SPARSE[name], BATCHES))


@pytest.mark.parametrize(
    ("lookup", "placement"), lookups(["mean", "weighted", "sequence"], PLACEMENTS)
)
@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_every_kind_of_lookup(name, lookup, placement):
    actual = trained(config_text(SPARSE[name]), placement, BATCHES, lookup)
    assert_same(actual, expected(SPARSE[name], BATCHES, lookup))


@pytest.mark.parametrize("mode", ["L2", "DECOUPLE"])
def test_row_wise_decay_is_applied_although_the_cpu_kernel_drops_it(mode):
    text = f"rowwise_adagrad_optimizer {{ lr: 0.1 weight_decay: 0.3 weight_decay_mode: {mode} }}"
    assert_same(trained(config_text(text), "table_wise", BATCHES), expected(text, BATCHES))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", SPARSE)
def test_four_micro_batches_equal_one_large_batch(name, placement):
    micro = [batch[i : i + 2] for batch in BATCHES[:2] for i in range(0, 8, 2)]
    actual = trained(config_text(SPARSE[name], "gradient_accumulation_steps: 4"), placement, micro)
    assert_same(actual, expected(SPARSE[name], BATCHES[:2]))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("scaler", ["", "grad_scaler { init_scale: 1024 }"])
def test_gradient_clipping_means_the_same_when_scaled_or_accumulated(scaler, window, placement):
    text = "sgd_optimizer { lr: 0.5 gradient_clipping: true max_gradient: 0.05 }"
    micro = [batch[i::window] for batch in BATCHES for i in range(window)]
    rest = f"{scaler} gradient_accumulation_steps: {window}"
    assert_same(trained(config_text(text, rest), placement, micro), expected(text, BATCHES))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_include_tables_clips_by_one_norm(placement):
    clip = 'grad_clipping { clipping_type: "norm" max_gradient: 0.5 include_tables: true }'
    actual = trained(config_text(SPARSE["sgd"], clip), placement, BATCHES)
    assert_same(actual, expected(SPARSE["sgd"], BATCHES, max_norm=0.5))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_table_has_its_own_optimizer_and_a_frozen_one_holds_bit_for_bit(placement):
    rules = f"""{SPARSE["adagrad"]}
        table_optimizers {{ table: "item" {ADAM} }}
        table_optimizers {{ regex_pattern: "t.*" frozen: true }}"""
    actual = trained(config_text(rules), placement, BATCHES)
    assert_same(actual, expected({"user": SPARSE["adagrad"], "item": ADAM, "tag": None}, BATCHES))
    assert torch.equal(actual["tag"], start_weights()["tag"])


@pytest.mark.parametrize("zero_grad", ["before forward", "after forward", "on the model"])
def test_equal_optimizers_keep_their_own_schedules_from_the_first_update(zero_grad):
    rules = f"""{SPARSE["sgd"]} constant_learning_rate {{ warmup_size: 4 }}
        table_optimizers {{
          table: "item" exponential_decay_learning_rate {{ decay_size: 1 decay_factor: 0.5 }}
        }}"""
    model, optimizer = built(config_text(rules), "table_wise")
    warmup, halving, logged = [0, 0.025, 0.05, 0.075], [0.1, 0.05, 0.025, 0.0125], []
    for batch in BATCHES:
        logged.append(optimizer.learning_rates()["sparse/item"])
        if zero_grad != "after forward":
            (model if zero_grad == "on the model" else optimizer).zero_grad()
        model.fused_optimizer.zero_grad()  # which pushes TorchRec's own, stale rates
        loss = model(batch)
        if zero_grad == "after forward":
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    rates = {"user": warmup, "tag": warmup, "item": halving}
    assert_same(weights_of(model), expected(SPARSE["sgd"], BATCHES, rates=rates))
    assert logged == pytest.approx(halving)
    assert set(updates_of(optimizer).values()) == {"IN_BACKWARD"}
    assert len(model.fused_optimizer.param_groups) == 2  # one kernel for each rule


def test_a_scheduler_of_the_users_reaches_the_fused_kernel():
    model, optimizer = built(config_text(SPARSE["sgd"]), "table_wise")
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 1, lambda t: 0.5**t])
    for batch in BATCHES:
        train(model, optimizer, [batch])
        scheduler.step()
    rates = dict.fromkeys(DIMS, (0.1, 0.05, 0.025, 0.0125))
    assert_same(weights_of(model), expected(SPARSE["sgd"], BATCHES, rates=rates))


def test_requires_grad_false_freezes_a_sharded_table():
    config = tzopt.loads(config_text(SPARSE["sgd"]))
    model = Recommender(device=torch.device("meta"))
    model.tables.embedding_bags["user"].requires_grad_(False)
    tzopt.attach(config, model, device="cpu")
    model = shard(model, "table_wise")
    before = weights_of(model)
    train(model, tzopt.build(config, model), BATCHES)
    assert torch.equal(weights_of(model)["user"], before["user"])
    assert not torch.equal(weights_of(model)["item"], before["item"])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_several_backward_passes_in_one_step_are_one_update(placement):
    model, optimizer = built(config_text(ADAM), placement)
    for batch in BATCHES:
        optimizer.zero_grad()
        for half in (batch[:4], batch[4:]):
            (model(half) / 2).backward()
        optimizer.step()
    assert_same(weights_of(model), expected(ADAM, BATCHES))


@pytest.mark.parametrize("placement", ["plain", "unsharded", "table_wise"])
def test_several_lookups_in_one_step_are_one_update(placement):
    model, optimizer = built(config_text(ADAM), placement)
    for batch in BATCHES:
        optimizer.zero_grad()
        ((model(batch[:4]) + model(batch[4:])) / 2).backward()
        optimizer.step()
    assert_same(weights_of(model), expected(ADAM, BATCHES))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("zeroed_by", ["optimizer", "model", "model, in place"])
def test_evaluation_and_discarded_backward_passes_change_nothing(zeroed_by, placement):
    model, optimizer = built(config_text(ADAM), placement)
    for batch, other in zip(BATCHES, reversed(BATCHES), strict=True):
        model(other).backward()
        (optimizer if zeroed_by == "optimizer" else model).zero_grad("in place" not in zeroed_by)
        with torch.no_grad():
            model(other)
        model(batch[:2]).backward()
        optimizer.step()
    assert_same(weights_of(model), expected(ADAM, [batch[:2] for batch in BATCHES]))


@pytest.mark.parametrize("placement", ["unsharded", "table_wise", "column_wise"])
@pytest.mark.parametrize("name", DIMS)
def test_dropping_one_tables_gradient_holds_only_that_table(name, placement):
    model, optimizer = built(config_text(ADAM), placement)
    for batch in BATCHES:
        optimizer.zero_grad()
        model(batch).backward()
        getattr(model, "module", model).tables.embedding_bags[name].weight.grad = None
        optimizer.step()
    assert_same(weights_of(model), expected(dict.fromkeys(DIMS, ADAM) | {name: None}, BATCHES))


@pytest.mark.parametrize(("dtype", "tolerance"), [("FP32", 1e-5), ("FP16", 5e-3)])
def test_a_hosts_nan_norm_spoils_only_its_own_step(dtype, tolerance):
    config = tzopt.loads(config_text(ADAM))
    model = make_model(config, "table_wise", dtype=dtype)
    optimizer, scaler = tzopt.build(config, model), torch.amp.GradScaler("cpu", init_scale=4)
    for batch, factor in zip([BATCHES[0], *BATCHES[:2]], [torch.nan, 1, 1], strict=True):
        optimizer.zero_grad()
        scaler.scale(model(batch) * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        scaler.step(optimizer)
        scaler.update()
    assert_same(weights_of(model), expected(ADAM, BATCHES[:2]), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_unsharded_collection_updates_the_rows_that_it_looked_up(dtype):
    torchrec = need_torchrec()
    table = torchrec.EmbeddingBagConfig(10, 4, "t", feature_names=["id"])
    model = torchrec.EmbeddingBagCollection([table]).to(dtype)
    optimizer = tzopt.build(tzopt.loads(f"sparse_optimizer {{ {ADAM} }}"), model)
    weight, ids = model.embedding_bags["t"].weight, torch.tensor([1, 2])
    start = weight.detach().clone()
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(["id"], ids, torch.tensor([2]))
    model(batch).values().sum().backward()
    ids += 6  # as a loader that refills its buffer does
    optimizer.step()
    assert (weight != start).any(dim=1).nonzero().flatten().tolist() == [1, 2]


@pytest.mark.parametrize("pooling", ["SUM", "MEAN"])
def test_torchrecs_wrong_mean_beside_a_row_wise_table_is_refused(pooling):
    torchrec = need_torchrec()
    tables = [
        torchrec.EmbeddingBagConfig(4, 4, n, feature_names=[n], pooling=torchrec.PoolingType[kind])
        for n, kind in (("a", pooling), ("b", "MEAN"))
    ]
    model = nn.Sequential(torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")))
    config = tzopt.loads(f"sparse_optimizer {{ {ADAM} }}")
    tzopt.attach(config, model, device=CPU)
    model = shard(model, {"a": "table_wise", "b": "row_wise"})
    with pytest.raises(tzopt.ConfigError, match="divides the lookups of `a` by"):
        tzopt.build(config, model)
    config.allow.append("upstream-fault")
    tzopt.build(config, model)

    for value in model.state_dict().values():
        value.local_tensor().fill_(1)
    ids, lengths = torch.arange(4), torch.tensor([2, 2])
    pooled = model(torchrec.KeyedJaggedTensor.from_lengths_sync(["a", "b"], ids, lengths))
    right = 2 if pooling == "SUM" else 1
    assert pooled["a"][0, 0].item() == pytest.approx(right / 2), "mended: drop the warning"


@pytest.mark.parametrize(("lookup", "placement"), lookups(["sum", "mean", "sequence"], PLACEMENTS))
def test_a_batch_with_no_ids_only_moves_the_clock(lookup, placement):
    empty = [{"target": 1.0, **{feature: [] for feature in TABLE_OF}}] * 2
    batches = [BATCHES[0], empty, BATCHES[1]]
    actual = trained(config_text(ADAM), placement, batches, lookup)
    assert_same(actual, expected(ADAM, batches, lookup))


@pytest.mark.parametrize("placement", ["unsharded", "table_wise", "data_parallel"])
def test_half_precision_tables_have_fp32_state(placement):
    config = tzopt.loads(config_text(ADAM))
    model = make_model(config, placement, dtype="FP16")
    optimizer = tzopt.build(config, model)
    train(model, optimizer, BATCHES[:2])
    assert_same(weights_of(model), expected(ADAM, BATCHES[:2]), tolerance=5e-3)
    state = optimizer.state_dict()["state"]["tables.embedding_bags.item.weight"]
    assert state["exp_avg_sq"].dtype == torch.float32


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dim", [64, 33])
@pytest.mark.parametrize(
    ("name", "reference"), [("adam", torch.optim.SparseAdam), ("adagrad", torch.optim.Adagrad)]
)
def test_more_rows_than_a_chunk_holds_equal_torch(name, reference, dim):
    table = nn.Embedding(8000, dim, sparse=True)
    twin = copy.deepcopy(table)
    config = tzopt.loads(f"sparse_optimizer {{ {name}_optimizer {{ lr: 0.1 eps: 1e-20 }} }}")
    ours, theirs = tzopt.build(config, table), reference(twin.parameters(), lr=0.1, eps=1e-20)
    for ids, gradient in zip(torch.randint(8000, (3, 9000)), torch.rand(3, 9000, dim), strict=True):
        for model, optimizer in (table, ours), (twin, theirs):
            optimizer.zero_grad()
            model(ids).backward(gradient)
            optimizer.step()
    torch.testing.assert_close(table.weight, twin.weight)


@pytest.mark.parametrize("lookups_a_step", [1, 2])
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_long_bags_equal_torch_though_the_loop_reuses_its_buffers(
    pooling, weighted, lookups_a_step
):
    torchrec = need_torchrec()
    rows, dim, bags = 6000, 64, 300
    config = tzopt.loads("sparse_optimizer { sgd_optimizer { lr: 0.1 } update: AT_STEP }")
    kind = torchrec.PoolingType[pooling.upper()]
    table = torchrec.EmbeddingBagConfig(rows, dim, "t", feature_names=["id"], pooling=kind)
    model = nn.Sequential(torchrec.EmbeddingBagCollection([table], weighted, torch.device("meta")))
    tzopt.attach(config, model, device=CPU)
    model = shard(model, "table_wise")
    (weight,) = (value.local_tensor() for value in model.state_dict().values())
    twin = nn.EmbeddingBag.from_pretrained(weight.clone(), freeze=False, mode=pooling)
    optimizers = tzopt.build(config, model), torch.optim.SGD(twin.parameters(), lr=0.1)

    for _ in range(3):
        for _ in range(lookups_a_step):
            lengths, gradient = torch.randint(40, (bags,)), torch.randn(bags, dim)
            ids = torch.randint(rows, (int(lengths.sum()),))
            shares = torch.rand(len(ids)) if weighted else None
            batch = torchrec.KeyedJaggedTensor.from_lengths_sync(["id"], ids, lengths, shares)
            twin(ids, lengths.cumsum(0) - lengths, shares).backward(gradient)
            model(batch).values().backward(gradient)
            for buffer in gradient, ids, lengths, *([shares] if weighted else []):
                buffer.zero_()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weight, twin.weight.data)


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.filterwarnings("ignore:.*trust ratio cancels")  # but not for a zero row
def test_zero_rows_and_zero_gradients_give_no_nan(name):
    table = nn.Embedding.from_pretrained(torch.tensor([[0.0, 0], [1, 2]]), False, sparse=True)
    eps = "" if name in ("sgd", "lars_sgd", "ftrl") else "eps: 0"
    config = tzopt.loads(f"sparse_optimizer {{ {name}_optimizer {{ lr: 0.1 {eps} }} }}")
    optimizer = tzopt.build(config, table)
    (0 * table(torch.tensor([0, 1])).sum()).backward()
    optimizer.step()
    assert table.weight.tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize(("name", "moved"), [("lamb", [-0.1, -0.1]), ("lars_sgd", [-0.3, -0.4])])
def test_a_zero_row_moves_with_a_trust_ratio_of_one(name, moved):
    table = nn.Embedding.from_pretrained(torch.zeros(1, 2), freeze=False, sparse=True)
    config = tzopt.loads(f"sparse_optimizer {{ {name}_optimizer {{ lr: 0.1 }} }}")
    optimizer = tzopt.build(config, table)
    (table(torch.tensor([0])) * torch.tensor([3.0, 4.0])).sum().backward()
    optimizer.step()
    assert table.weight[0].tolist() == pytest.approx(moved)


class TestHalfPrecisionKernels:
    SGD = "sgd_optimizer { lr: 0.01 }"

    @staticmethod
    def ends(sparse, placement):
        config = tzopt.loads(config_text(sparse))
        model = make_model(config, placement, dtype="FP16")
        train(model, optimizer := tzopt.build(config, model), BATCHES)
        return set(updates_of(optimizer).values()), weights_of(model)

    @pytest.mark.parametrize(
        ("setting", "update"),
        [
            ("", "AT_STEP"),
            ("stochastic_rounding: false", "IN_BACKWARD"),
            ("update: IN_BACKWARD", "IN_BACKWARD"),
        ],
    )
    def test_a_kernel_that_rounds_to_the_nearest_is_used_only_on_request(self, setting, update):
        assert self.ends(f"{self.SGD} {setting}", "table_wise")[0] == {update}

    def test_true_takes_at_step_with_the_same_draws_on_any_sharding(self):
        text = f"{self.SGD} stochastic_rounding: true"
        updates, by_table = self.ends(text, "table_wise")
        assert updates == {"AT_STEP"}
        assert_same(self.ends(text, "column_wise")[1], by_table, 1e-6)
        nearest = self.ends(f"{self.SGD} stochastic_rounding: false update: AT_STEP", "table_wise")
        assert not torch.equal(nearest[1]["item"], by_table["item"])


def test_a_frozen_table_that_its_lookup_would_change_is_reported():
    model = nn.ModuleList([nn.Embedding(2, 4, max_norm=1, sparse=True), nn.Linear(4, 1)])
    with pytest.warns(tzopt.ConfigWarning, match="`max_norm` changes it"):
        tzopt.build(tzopt.loads(config_text('table_optimizers { table: "0" frozen: true }')), model)


def test_a_write_that_a_fused_kernel_cannot_follow_is_reported():
    model, optimizer = built(config_text(SPARSE["adagrad"]), "table_wise")
    optimizer.param_groups[-1]["eps"] = 1.0
    with pytest.warns(tzopt.ConfigWarning, match="(?s)`eps` of `sparse`.*AT_STEP"):
        train(model, optimizer, BATCHES[:1])


@pytest.mark.parametrize("rule", ["", 'table_optimizers { table: "user" frozen: true }'])
@pytest.mark.parametrize("pooling", ["SUM", "MEAN"])
def test_per_sample_weights_get_their_gradient(pooling, rule):
    torchrec = need_torchrec()
    config = tzopt.loads(config_text(f"{SPARSE['sgd']} update: AT_STEP {rule}"))
    model = Recommender("weighted", torch.device("meta"))
    for table in model.tables.embedding_bag_configs():
        table.pooling = torchrec.PoolingType[pooling]
    tzopt.attach(config, model, device=CPU)
    model = shard(model, "table_wise")
    for name, value in model.module.tables.state_dict().items():
        value.local_shards()[0].tensor.copy_(start_weights()[name.split(".")[1]])
    tzopt.build(config, model)
    features = jagged(BATCHES[0], weighted=True)
    weights = features.weights().requires_grad_()
    model.module.tables(features).values().square().sum().backward()

    expected = []
    for feature, table in TABLE_OF.items():
        for bag in filter(None, (sample[feature] for sample in BATCHES[0])):
            ids, own = map(torch.tensor, zip(*bag, strict=True))
            rows = start_weights()[table][ids] / (len(bag) if pooling == "MEAN" else 1)
            expected.append(2 * rows @ (own @ rows))
    assert_same(weights.grad, torch.cat(expected))


def test_a_batch_size_for_each_feature():
    torchrec = need_torchrec()
    sizes = {"u": 2, "seen": 3, "shown": 1, "t": 3}
    model, optimizer = built(config_text(f"{SPARSE['sgd']} update: AT_STEP"), "table_wise")
    features = torchrec.KeyedJaggedTensor(
        list(sizes),
        values=torch.arange(9),
        lengths=torch.ones(9, dtype=torch.long),
        stride_per_key_per_rank=[[size] for size in sizes.values()],
        inverse_indices=(list(sizes), torch.tensor([[0, 1, 1], [0, 1, 2], [0, 0, 0], [2, 1, 0]])),
    )
    model.module.tables(features).values().square().sum().backward()
    optimizer.step()
    wanted = start_weights()
    for table, row, uses in [("user", 0, 1), ("user", 1, 2), ("item", 5, 3)]:
        wanted[table][row] *= 1 - 0.1 * 2 * uses
    wanted["item"][2:5] *= 0.8
    wanted["tag"][6:9] *= 0.8
    assert_same(weights_of(model), wanted)


def test_a_copy_of_the_model_leaves_the_optimizer_behind():
    model, optimizer = built(config_text(ADAM), "unsharded")
    train(model, optimizer, BATCHES[:2])
    assert b"Parts" not in pickle.dumps(model)
    copy.deepcopy(model)(BATCHES[0]).backward()
    train(model, optimizer, BATCHES[2:])
    assert_same(weights_of(model), expected(ADAM, BATCHES))
    with pytest.raises(RuntimeError, match="is a copy"):
        train(*copy.deepcopy((model, optimizer)), BATCHES)


def test_a_sparse_embedding_tied_to_a_dense_layer_is_one_table():
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    optimizer = tzopt.build(tzopt.loads("sparse_optimizer { sgd_optimizer { lr: 0.1 } }"), model)
    model(torch.tensor([1])).square().sum().backward()
    wanted = model[0].weight - 0.1 * model[0].weight.grad
    optimizer.step()
    assert_same(model[0].weight, wanted)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_outside_scaler_works_at_step(unscale_first, placement):
    model, optimizer = built(config_text(f"{SPARSE['sgd']} update: AT_STEP"), placement)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for batch, factor in zip([BATCHES[0], *BATCHES], [torch.inf, 1, 1, 1, 1], strict=True):
        optimizer.zero_grad()
        scaler.scale(model(batch) * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_same(weights_of(model), expected(SPARSE["sgd"], BATCHES))
    assert (optimizer.updates, scaler.get_scale()) == (4, 512)


def test_an_outside_scaler_is_refused_in_backward():
    model, optimizer = built(config_text(SPARSE["sgd"]), "table_wise")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(BATCHES[0])).backward()
    with pytest.raises(RuntimeError, match=r"IN_BACKWARD.*grad_scaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("sparse", "rest", "placement", "update", "reason"),
    [
        (SPARSE["adagrad"], "", "table_wise", "IN_BACKWARD", "honours every setting"),
        (SPARSE["adagrad"], "", "data_parallel", "AT_STEP", "data-parallel"),
        (SPARSE["adagrad"], "", "unsharded", "AT_STEP", "not sharded"),
        (ADAM, "", "table_wise", "AT_STEP", "no fused adam on cpu"),
        (SPARSE["sgd"], "grad_scaler {}", "table_wise", "AT_STEP", "unscale"),
        (SPARSE["sgd"], "gradient_accumulation_steps: 2", "table_wise", "AT_STEP", "accumulate"),
    ],
)
def test_the_plan_says_how_and_why(sparse, rest, placement, update, reason):
    _, optimizer = built(config_text(sparse, rest), placement)
    assert set(updates_of(optimizer).values()) == {update}
    assert reason in str(optimizer.plan)


@pytest.mark.parametrize(("name", "placement"), [("adam", "table_wise"), ("sgd", "data_parallel")])
def test_in_backward_is_refused_where_it_cannot_run(name, placement):
    with pytest.raises(tzopt.ConfigError, match="IN_BACKWARD` cannot train table `user`"):
        built(config_text(f"{SPARSE[name]} update: IN_BACKWARD"), placement)


class TestMisuse:
    config = tzopt.loads(config_text(SPARSE["adagrad"]))

    @pytest.fixture
    def model(self):
        return Recommender(device=torch.device("meta"))

    def test_missing_attach(self, model):
        with pytest.raises(tzopt.ConfigError, match="sharded without `attach`"):
            tzopt.build(self.config, shard(model, "data_parallel"))

    def test_late_attach(self, model):
        with pytest.raises(tzopt.ConfigError, match="too late"):
            tzopt.attach(self.config, shard(model, "data_parallel"), device=CPU)

    def test_repeated_attach(self, model):
        tzopt.attach(self.config, model, device=CPU)
        with pytest.raises(tzopt.ConfigError, match="already have an optimizer"):
            tzopt.attach(self.config, model, device=CPU)

    def test_build_before_sharding(self, model):
        with pytest.raises(tzopt.ConfigError, match="meta device"):
            tzopt.build(self.config, model)

    @pytest.mark.parametrize("wrapped_first", [False, True])
    def test_attached_but_only_wrapped_in_ddp(self, wrapped_first):
        model = Recommender(device=CPU)
        tzopt.attach(self.config, model, device=CPU)
        if wrapped_first:
            with pytest.raises(tzopt.ConfigError, match="attached but not sharded"):
                tzopt.build(self.config, nn.parallel.DistributedDataParallel(model))
            return
        optimizer, before = tzopt.build(self.config, model), weights_of(model)
        train(nn.parallel.DistributedDataParallel(model), optimizer, BATCHES)
        assert not any(torch.equal(weights_of(model)[name], before[name]) for name in before)

    def test_freezing_between_attach_and_sharding(self, model):
        tzopt.attach(self.config, model, device=CPU)
        model.tables.embedding_bags["item"].requires_grad_(False)
        with pytest.raises(tzopt.ConfigError, match="`item` was changed after `attach`"):
            tzopt.build(self.config, shard(model, "table_wise"))

    def test_thawing_after_the_build(self):
        model, twin = (make_model(self.config, "plain") for _ in range(2))
        model.item.requires_grad_(False)
        optimizer = tzopt.build(self.config, model)
        model.item.requires_grad_(True)
        train(model, optimizer, BATCHES)
        train(twin, tzopt.build(self.config, twin), BATCHES)
        assert_same(weights_of(model), weights_of(twin))

    def test_a_second_build_drops_the_clipping_of_the_first(self):
        clipped = "sgd_optimizer { lr: 0.1 gradient_clipping: true max_gradient: 0.01 }"
        model, _ = built(config_text(clipped), "plain")
        train(model, tzopt.build(tzopt.loads(config_text(SPARSE["sgd"])), model), BATCHES)
        assert_same(weights_of(model), expected(SPARSE["sgd"], BATCHES))

    def test_another_device(self, model):
        tzopt.attach(self.config, model, device="cuda")
        with pytest.raises(tzopt.ConfigError, match=r"promised cuda, but .* is on cpu"):
            tzopt.build(self.config, shard(model, "table_wise"))

    @pytest.mark.parametrize(
        "other",
        [
            SPARSE["sgd"],
            "adagrad_optimizer { lr: 0.1 eps: 0.1 }",
            SPARSE["adagrad"] + 'table_optimizers { table: "item" lr: 0.5 }',
        ],
    )
    def test_another_config(self, model, other):
        tzopt.attach(self.config, model, device=CPU)
        with pytest.raises(tzopt.ConfigError, match="sharded for another config"):
            tzopt.build(tzopt.loads(config_text(other)), shard(model, "table_wise"))

    def test_a_copy_between_attach_and_sharding(self, model):
        from torchrec.distributed import DistributedModelParallel, planner

        tzopt.attach(self.config, model, device=CPU)
        model, only = copy.deepcopy(model), planner.ParameterConstraints(["table_wise"])
        plan = planner.EmbeddingShardingPlanner(
            planner.Topology(1, "cpu"), constraints=dict.fromkeys(DIMS, only)
        ).collective_plan(model)
        with pytest.raises(tzopt.ConfigError, match="do not copy the model"):
            tzopt.build(self.config, DistributedModelParallel(model, device=CPU, plan=plan))

    def test_tables_with_no_block(self):
        with pytest.raises(tzopt.ConfigError, match="nothing trains the tables `user`"):
            tzopt.build(tzopt.loads("dense_optimizer { sgd_optimizer { lr: 1 } }"), Recommender())

    def test_a_block_with_no_table(self):
        with pytest.warns(tzopt.ConfigWarning, match="no table to train"):
            tzopt.build(self.config, nn.Embedding(3, 4))

    def test_a_misspelt_table(self):
        text = config_text(SPARSE["sgd"] + 'table_optimizers { table: "itme" lr: 0.5 }')
        with pytest.warns(tzopt.ConfigWarning, match="(?s)matches no table.*`item`"):
            tzopt.build(tzopt.loads(text), Recommender())

    def test_a_second_build_retires_the_first(self):
        model, first = built(config_text(ADAM), "table_wise")
        train(model, tzopt.build(tzopt.loads(config_text(ADAM)), model), BATCHES)
        assert_same(weights_of(model), expected(ADAM, BATCHES))
        with pytest.raises(RuntimeError, match="taken over"):
            first.step()
