"""Two ranks must end with the weights of one, on the same global batches."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from optional import need_torchrec
from recommender import (
    CPU,
    SPARSE,
    TABLE_OF,
    assert_same,
    config_text,
    expected,
    jagged,
    lookups,
    make_batches,
    make_model,
    train,
    trained,
    weights_of,
)

import tzopt

torchrec = need_torchrec()
BATCHES = make_batches(4)
SHARDED = ["table_wise", "column_wise", "data_parallel"]
MIXED = {"user": "table_wise", "item": "column_wise", "tag": "data_parallel"}


def check(results, optimizer, placement, **more):
    shards = 2 if placement == "column_wise" else 1
    for weights in results:
        assert_same(weights, expected(optimizer, BATCHES, column_shards=shards, **more))


@pytest.mark.parametrize("placement", SHARDED)
@pytest.mark.parametrize("name", SPARSE)
def test_every_optimizer(two_ranks, name, placement):
    check(
        two_ranks(trained, config_text(SPARSE[name]), placement, BATCHES), SPARSE[name], placement
    )


@pytest.mark.parametrize(
    ("lookup", "placement"),
    lookups(["mean", "weighted", "sequence"], [*SHARDED, "row_wise", "plain", "unsharded"]),
)
def test_every_kind_of_lookup(two_ranks, lookup, placement):
    results = two_ranks(trained, config_text(SPARSE["adam"]), placement, BATCHES, lookup)
    check(results, SPARSE["adam"], placement, lookup=lookup)


@pytest.mark.parametrize("update", ["IN_BACKWARD", "AT_STEP"])
def test_row_statistics_are_per_column_shard_as_in_fbgemm(two_ranks, update):
    text = config_text(f"{SPARSE['rowwise_adagrad']} update: {update}")
    check(
        two_ranks(trained, text, "column_wise", BATCHES), SPARSE["rowwise_adagrad"], "column_wise"
    )
    assert "each of its 2 column shards" in two_ranks(plan_text, text, "column_wise")[0]


def plan_text(text, placement):
    config = tzopt.loads(text)
    return str(tzopt.build(config, make_model(config, placement)).plan)


@pytest.mark.parametrize("placement", [*SHARDED, "plain", "unsharded"])
@pytest.mark.parametrize("update", ["AUTO", "AT_STEP"])
def test_gradient_clipping_does_not_depend_on_the_ranks(two_ranks, update, placement):
    text = "sgd_optimizer { lr: 0.5 gradient_clipping: true max_gradient: 0.05 }"
    results = two_ranks(trained, config_text(f"{text} update: {update}"), placement, BATCHES)
    check(results, text, placement)


@pytest.mark.parametrize("placement", [*SHARDED, MIXED], ids=str)
def test_accumulation_scaling_and_one_global_norm(two_ranks, placement):
    rest = """gradient_accumulation_steps: 2 grad_scaler { init_scale: 256 growth_interval: 2 }
        grad_clipping { clipping_type: "norm" max_gradient: 0.5 include_tables: true }"""
    micro = [half for batch in BATCHES for half in (batch[:4], batch[4:])]
    results = two_ranks(trained, config_text(SPARSE["adagrad"], rest), placement, micro)
    check(results, SPARSE["adagrad"], placement, max_norm=0.5)


def trained_in_unseen_ddp(text, placement):
    config = tzopt.loads(text)
    model = make_model(config, placement)
    train(model, tzopt.build(config, model.module), BATCHES)
    return weights_of(model)


@pytest.mark.parametrize("placement", ["plain", "unsharded"])
def test_a_ddp_that_the_host_adds_and_build_never_sees(two_ranks, placement):
    text = "adam_optimizer { lr: 0.1 eps: 0.1 gradient_clipping: true max_gradient: 0.05 }"
    check(two_ranks(trained_in_unseen_ddp, config_text(text), placement), text, placement)


class Towers(torch.nn.ModuleList):
    def forward(self, features, used):
        return sum(tower(features).values().sum() for tower in self[:used])


def skip_a_tower_on_rank_1():
    table = torchrec.EmbeddingBagConfig(
        4, 1, "t", feature_names=["id"], init_fn=torch.nn.init.zeros_
    )
    towers = Towers(torchrec.EmbeddingBagCollection([table]) for _ in range(2))
    optimizer = tzopt.build(tzopt.loads(f"sparse_optimizer {{ {SPARSE['sgd']} }}"), towers)
    model = torch.nn.parallel.DistributedDataParallel(towers, find_unused_parameters=True)
    ids = torch.tensor([rank := dist.get_rank()])
    features = torchrec.KeyedJaggedTensor.from_lengths_sync(["id"], ids, torch.tensor([1]))
    model(features, used=2 - rank).backward()
    optimizer.step()
    return torch.cat([weight.detach().T for weight in towers.parameters()])


def test_a_rank_may_skip_a_collection_in_a_ddp_that_build_never_sees(two_ranks):
    for weights in two_ranks(skip_a_tower_on_rank_1):
        assert_same(weights, torch.tensor([[-0.05, -0.05, 0, 0], [-0.05, 0, 0, 0]]))


def overflow_in_a_table_of_rank_0():
    config = tzopt.loads(config_text(SPARSE["adam"], "grad_scaler { init_scale: 8 }"))
    model = make_model(config, "table_wise")
    optimizer = tzopt.build(config, model)
    factor = torch.inf if dist.get_rank() == 1 else 1.0
    pooled = model.module.tables(jagged(BATCHES[0])).values()
    optimizer.scale(pooled.sum() * factor).backward()
    optimizer.step()
    after_overflow = optimizer.updates, optimizer.scale(torch.ones(())).item()
    train(model, optimizer, BATCHES)
    return after_overflow, weights_of(model)


def test_an_overflow_on_one_rank_skips_the_update_on_all(two_ranks):
    for after_overflow, weights in two_ranks(overflow_in_a_table_of_rank_0):
        assert after_overflow == (0, 4)
        assert_same(weights, expected(SPARSE["adam"], BATCHES))


def test_frozen_tables_beside_trained_ones(two_ranks):
    rules = SPARSE["adam"] + 'table_optimizers { table: ["item", "tag"] frozen: true }'
    results = two_ranks(trained, config_text(rules), MIXED, BATCHES)
    check(results, {"user": SPARSE["adam"], "item": None, "tag": None}, None)


@dataclass
class Batch(torchrec.streamable.Pipelineable):
    features: torchrec.KeyedJaggedTensor
    targets: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Task(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tables, self.head = model.tables, model.head

    def forward(self, batch):
        pooled = self.tables(batch.features)
        inputs = torch.cat([pooled[feature] for feature in TABLE_OF], dim=1)
        loss = (self.head(inputs)[:, 0] - batch.targets).square().mean()
        return loss, loss.detach()


def through_pipeline(pipeline, text, options=()):
    from torchrec.distributed.train_pipeline import train_pipelines

    config = tzopt.loads(text)
    model = make_model(config, MIXED, wrap=Task)
    mine = [batch[dist.get_rank() :: 2] for batch in BATCHES]
    batches = iter([Batch(jagged(b), torch.tensor([s["target"] for s in b])) for b in mine])
    runner = getattr(train_pipelines, pipeline)(
        model, tzopt.build(config, model), CPU, **dict(options)
    )
    with (  # two of the pipelines take CUDA's streams for granted
        mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
        mock.patch.object(torch.cuda, "current_stream", torch.cpu.current_stream),
    ):
        for _ in mine:
            runner.progress(batches)
    return weights_of(model)


@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        ("TrainPipelineBase", {}),
        ("TrainPipelineSparseDist", {}),
        ("TrainPipelineFusedSparseDist", {"emb_lookup_stream": "current"}),
        ("TrainPipelineSemiSync", {}),
    ],
)
@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_torchrecs_own_pipelines(two_ranks, name, pipeline, options):
    text = config_text(SPARSE[name] + "constant_learning_rate { warmup_size: 4 }")
    lr = 0.1 if name == "adagrad" else 0.05
    rates = dict.fromkeys(MIXED, tuple(lr * t / 4 for t in range(4)))
    check(two_ranks(through_pipeline, pipeline, text, options), SPARSE[name], None, rates=rates)


def test_semi_sync_lookups_are_as_stale_at_step_as_in_the_fused_kernel(two_ranks):
    def semi_sync(update):
        # The pipeline leaves a data-parallel table's last gradient unaveraged.
        text = config_text(f"{SPARSE['adagrad']} update: {update}") + ' allow: "drift"'
        return two_ranks(through_pipeline, "TrainPipelineSemiSync", text, {"start_batch": 1})

    fused = semi_sync("AUTO")
    assert_same(semi_sync("AT_STEP"), fused)
    assert not torch.allclose(
        fused[0]["user"].double(), expected(SPARSE["adagrad"], BATCHES)["user"], atol=1e-3
    )
