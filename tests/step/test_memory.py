"""What a step may allocate and keep, counted exactly. `python -m benchmarks` has the timings."""

import gc
import sys
import tracemalloc
from itertools import accumulate

import pytest
import recommender
import torch
from optional import need_torchrec
from torch import nn

import tzopt

EVERYTHING = """
sparse_optimizer { adam_optimizer { lr: 0.01 gradient_clipping: true } }
dense_optimizer {
  adamw_optimizer { lr: 0.01 }
  cosine_annealing_learning_rate { T_max: 1000 }
  part_optimizers { module: "1" adafactor_optimizer { lr: 0.01 } }
  part_optimizers { module: "2" adabelief_optimizer { lr: 0.01 } }
  ema {}
}
gradient_accumulation_steps: 2
grad_scaler {}
grad_clipping { clipping_type: "norm" include_tables: true }
"""


def training(optimizer, loss):
    def step():
        optimizer.scale(loss()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def allocations(work):
    """The bytes of tensors made and not yet freed by `work`, from moment to moment."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(accumulate((event.nbytes() for event in events), initial=0))


def assert_nothing_grows(step, steps):
    """Even one pointer a step would show."""

    def bytes_after_a_run():
        for _ in range(steps - 1):
            step()
        gc.collect()  # or a dict from Python's free list would count for whoever first made it
        step()
        gc.collect()
        sys._clear_type_cache()  # it holds on to attribute names that C code has made
        ours = tracemalloc.Filter(True, f"{tzopt.__path__[0]}/*")
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    tracemalloc.start()
    try:
        first, second = bytes_after_a_run(), bytes_after_a_run()
    finally:
        tracemalloc.stop()
    assert second - first < 8 * steps
    held = allocations(lambda: [step() for _ in range(8)])
    assert max(held) == max(held[: len(held) * 3 // 4])


def test_nothing_grows_with_plain_tables_and_every_feature():
    layers = (nn.Linear(8, 8, bias=False) for _ in range(3))
    model = nn.Sequential(nn.EmbeddingBag(100, 8, sparse=True), *layers)
    ids = torch.randint(100, (4, 4))
    optimizer = tzopt.build(tzopt.loads(EVERYTHING), model)
    assert_nothing_grows(training(optimizer, lambda: model(ids).square().mean()), steps=100)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("placement", "update"),
    [("table_wise", "AT_STEP"), ("table_wise", "IN_BACKWARD"), ("data_parallel", "AT_STEP")],
)
def test_nothing_grows_with_torchrec_tables(placement, update):
    sparse = f"adagrad_optimizer {{ lr: 0.1 }} update: {update}"
    config = tzopt.loads(recommender.config_text(sparse))
    model, (batch,) = recommender.make_model(config, placement), recommender.make_batches(1)
    assert_nothing_grows(training(tzopt.build(config, model), lambda: model(batch)), steps=30)


@pytest.mark.parametrize("name", recommender.SPARSE)
def test_the_extra_memory_of_a_step_does_not_follow_the_table(name):
    config = tzopt.loads(f"sparse_optimizer {{ {recommender.SPARSE[name]} }}")
    ids = torch.randint(100, (16, 4))

    def peak(rows):
        table = nn.EmbeddingBag(rows, 8, sparse=True)
        return max(allocations(training(tzopt.build(config, table), lambda: table(ids).sum())))

    assert 0 < peak(100_000) < peak(100) + 10_000


@pytest.mark.usefixtures("one_rank")
def test_nor_does_it_follow_a_sharded_table():
    torchrec = need_torchrec()
    config = tzopt.loads(f"sparse_optimizer {{ {recommender.SPARSE['adam']} update: AT_STEP }}")
    ids = torch.randint(100, (64,))
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(["id"], ids, torch.full([16], 4))

    def peak(rows):
        table = torchrec.EmbeddingBagConfig(rows, 8, "table", feature_names=["id"])
        model = nn.Sequential(torchrec.EmbeddingBagCollection([table], device=torch.device("meta")))
        tzopt.attach(config, model, device="cpu")
        model = recommender.shard(model, "table_wise")
        step = training(tzopt.build(config, model), lambda: model(batch).values().sum())
        return max(allocations(step))

    assert 0 < peak(100_000) < peak(100) + 10_000


@pytest.mark.usefixtures("one_rank")
def test_long_bags_never_have_a_gradient_for_every_row():
    torchrec = need_torchrec()
    rows, dim, bags = 50_000, 128, 500
    config = tzopt.loads("sparse_optimizer { adagrad_optimizer { lr: 0.1 } update: AT_STEP }")
    table = torchrec.EmbeddingBagConfig(rows, dim, "table", feature_names=["id"])
    model = nn.Sequential(torchrec.EmbeddingBagCollection([table], device=torch.device("meta")))
    tzopt.attach(config, model, device="cpu")
    model = recommender.shard(model, "table_wise")
    lengths = torch.full([bags], rows // bags)
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(["id"], torch.randperm(rows), lengths)
    step = training(tzopt.build(config, model), lambda: model(batch).values().sum())
    step()  # the first is ready for an outside `GradScaler`, which needs the sums
    assert max(allocations(step)) < rows * dim * 4 / 5


@pytest.mark.parametrize("name", ["adabelief", "adafactor", "adamw"])
def test_a_dense_step_makes_no_copy_of_a_large_weight(name):
    model = nn.Linear(2048, 2048, bias=False)
    config = tzopt.loads(f"dense_optimizer {{ {name}_optimizer {{ lr: 0.01 }} }}")
    optimizer = tzopt.build(config, model)
    model.weight.grad = torch.ones_like(model.weight)
    assert max(allocations(optimizer.step)) < model.weight.nbytes / 10


@pytest.mark.parametrize("mode", ["MASTER_WEIGHTS", "STOCHASTIC"])
def test_nor_of_one_in_half_precision(mode):
    model = nn.Linear(4096, 4096, bias=False).bfloat16()
    config = tzopt.loads(
        f"dense_optimizer {{ adamw_optimizer {{ lr: 1 }} half_precision: {mode} }}"
    )
    optimizer = tzopt.build(config, model)
    model.weight.grad = torch.ones_like(model.weight)
    assert max(allocations(optimizer.step)) < model.weight.nbytes / 2


@pytest.mark.parametrize("scope", ["", "per_tensor: true"])
def test_clipping_makes_no_fp32_copy_of_a_large_half_precision_gradient(scope):
    model = nn.Linear(2048, 4096, bias=False).bfloat16()
    clipping = f'grad_clipping {{ clipping_type: "norm" max_gradient: 1 {scope} }}'
    sgd = "dense_optimizer { sgd_optimizer { lr: 0.01 momentum: 0 } half_precision: NATIVE }"
    optimizer = tzopt.build(tzopt.loads(f"{sgd} {clipping}"), model)
    model.weight.grad = torch.ones_like(model.weight)
    assert max(allocations(optimizer.step)) < model.weight.nbytes / 2
    assert optimizer.metrics()["grad_norm"] == pytest.approx((2048 * 4096) ** 0.5)
