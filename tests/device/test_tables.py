"""Tables against their formulas, and the waits of AT_STEP.

FBGEMM has no kernels for the simulated device, so without a GPU its tables are on the CPU.
"""

import pytest
import torch
import torch.distributed as dist
from meter import Meter
from optional import need_torchrec
from recommender import (
    SPARSE,
    assert_same,
    config_text,
    expected,
    make_batches,
    make_model,
    shard,
    train,
    weights_of,
)
from torch import nn

import tzopt

BATCHES = make_batches(4)
WHOLE_STEP = """gradient_accumulation_steps: 2 grad_scaler { init_scale: 64 }
    grad_clipping { clipping_type: "norm" max_gradient: 0.5 include_tables: true }"""


@pytest.fixture
def kernel_device(device):
    need_torchrec()
    backend, found = ("nccl", device) if device.type == "cuda" else ("gloo", torch.device("cpu"))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield found
    dist.destroy_process_group()


@pytest.mark.parametrize("moves", ["before the build", "after the build"])
@pytest.mark.parametrize("name", SPARSE)
def test_plain_tables_follow_their_formulas_across_a_resume(device, name, moves, tmp_path):
    config = tzopt.loads(config_text(SPARSE[name]))
    model = make_model(config, "plain", device=device if moves == "before the build" else "cpu")
    optimizer = tzopt.build(config, model)
    train(model.to(device), optimizer, BATCHES[:2])
    tzopt.save_checkpoint(tmp_path / "saved", model, optimizer)
    model = make_model(config, "plain", device=device)
    tzopt.load_checkpoint(tmp_path / "saved", model, optimizer := tzopt.build(config, model))
    train(model, optimizer, BATCHES[2:])
    assert_same(weights_of(model), expected(SPARSE[name], BATCHES))


def after_the_whole_step(placement, device):
    config = tzopt.loads(config_text(SPARSE["adam"], WHOLE_STEP))
    model = make_model(config, placement, device=device)
    train(model, tzopt.build(config, model), [b[start::2] for b in BATCHES for start in (0, 1)])
    return weights_of(model)


def test_plain_tables_in_every_stage_of_the_step(device):
    assert_same(
        after_the_whole_step("plain", device), expected(SPARSE["adam"], BATCHES, max_norm=0.5)
    )


@pytest.mark.parametrize("placement", ["unsharded", "table_wise", "data_parallel"])
def test_collections_in_every_stage_of_the_step(kernel_device, placement):
    actual = after_the_whole_step(placement, kernel_device)
    assert_same(actual, expected(SPARSE["adam"], BATCHES, max_norm=0.5))


@pytest.mark.parametrize("update", ["AUTO", "AT_STEP"])
@pytest.mark.parametrize("name", SPARSE)
def test_sharded_tables_follow_their_formulas_across_a_resume(
    kernel_device, name, update, tmp_path
):
    config = tzopt.loads(config_text(f"{SPARSE[name]} update: {update}"))
    model, twin = (make_model(config, "table_wise", device=kernel_device) for _ in range(2))
    train(model, optimizer := tzopt.build(config, model), BATCHES[:2])
    tzopt.save_checkpoint(tmp_path / "saved", model, optimizer)
    tzopt.load_checkpoint(tmp_path / "saved", twin, optimizer := tzopt.build(config, twin))
    train(twin, optimizer, BATCHES[2:])
    assert_same(weights_of(twin), expected(SPARSE[name], BATCHES), 1e-4)


def test_a_half_precision_table_draws_as_on_a_cpu_and_waits_once(device):
    def trained(target):
        table = nn.Embedding.from_pretrained(torch.ones(9, 8).bfloat16(), False, sparse=True)
        config = tzopt.loads(
            "sparse_optimizer { sgd_optimizer { lr: 0.001953125 } } on_nonfinite: APPLY"
        )
        optimizer = tzopt.build(config, table.to(target))
        table(torch.tensor([1, 5, 7]).to(target)).sum().backward()
        with Meter(device) as meter:
            optimizer.step()
        return table.weight.cpu(), meter.waits.total()

    (there, waits), (here, _) = trained(device), trained("cpu")
    assert torch.equal(there, here) and len(there.unique()) == 2 and waits == 1


def metered_kernel(widths, placement, device, rest=""):
    """The meters of a step without tzopt and with it."""
    torchrec, names = need_torchrec(), [f"t{index}" for index in range(len(widths))]
    tables = [
        torchrec.EmbeddingBagConfig(7 + index, width, name, feature_names=[name])
        for index, (name, width) in enumerate(zip(names, widths, strict=True))
    ]
    model = nn.Sequential(torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")))
    config = tzopt.loads(f"sparse_optimizer {{ {SPARSE['adam']} update: AT_STEP }} {rest}")
    tzopt.attach(config, model, device=device)
    model = shard(model, placement, device)
    lengths = torch.full([4 * len(names)], 2)
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(
        names, torch.randint(7, [8 * len(names)]), lengths
    )
    batch = batch.to(device)

    def fourth(step):
        for _ in range(4):
            with Meter(device) as meter:
                model(batch).values().square().sum().backward()
                step()
        return meter

    return fourth(lambda: None), fourth(tzopt.build(config, model).step)


@pytest.mark.parametrize("rest", ["", "gradient_accumulation_steps: 2"])
@pytest.mark.parametrize("placement", ["table_wise", "data_parallel"])
@pytest.mark.parametrize("widths", [[8, 16] * 13, [4, 32, 8, 32, 4, 8, 8] * 2, [16] * 9])
def test_at_step_waits_at_most_twice_for_each_width(kernel_device, widths, placement, rest):
    bare, ours = metered_kernel(widths, placement, kernel_device, f"{rest} on_nonfinite: APPLY")
    _, guarded = metered_kernel(widths, placement, kernel_device, rest)
    assert (guarded.waits - ours.waits).total() <= 1, guarded.waits
    # On a CPU, tzopt also looks whether the gradient was zeroed, which costs nothing there.
    free = kernel_device.type == "cpu" and placement == "table_wise"
    assert 0 < (ours.waits - bare.waits).total() - free <= 2 * len(set(widths)), ours.waits


def test_the_launches_of_a_kernel_follow_its_widths(kernel_device):
    few, many = (metered_kernel([8, 16] * n, "table_wise", kernel_device) for n in (2, 13))
    ours = [(with_us.launches - bare.launches).total() for bare, with_us in (few, many)]
    assert ours[1] <= ours[0] + 2  # a width may keep its gradient in either of two forms
