"""bf16 and fp16 weights, against the same optimizer on fp32 ones."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dense import BUILT_IN, assert_same, build, make_batches, make_model, ones, push, train, wrap
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tzopt
from tzopt.algorithms.rounding import draws_at, draws_from, round_at_random

HALVES = [torch.bfloat16, torch.float16]
MODES = ["MASTER_WEIGHTS", "STOCHASTIC"]
ADAMW = "adamw_optimizer { lr: 0.003 weight_decay: 0.1 }"
STAGES = """gradient_accumulation_steps: 2 grad_scaler { init_scale: 64 }
            grad_clipping { clipping_type: "norm" max_gradient: 0.5 }"""
LARGE = (601, 1003)
BATCHES = make_batches(12)


def state_of(optimizer, name="w"):
    return optimizer.state_dict()["state"][name]


def small_gradients(count):
    """They are exact in both halves, so an fp32 run gets the very same."""
    return torch.randint(0, 8, (count, 64, 64), generator=torch.Generator().manual_seed(3)) / 256


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1.001, -0.3337, 3e-6, 1e-7, 60001.0])
def test_rounding_goes_to_the_two_neighbours_without_bias(dtype, value):
    exact = torch.tensor(value)
    nearest = exact.to(dtype)
    other = torch.nextafter(
        nearest, torch.tensor(torch.inf if nearest.float() < exact else -torch.inf, dtype=dtype)
    )
    values = exact.repeat(200_000)
    round_at_random(values, dtype, [*draws_from(0, len(values), values.device)])
    assert set(values.tolist()) == {nearest.item(), other.item()}
    assert abs(values.double().mean() - exact) < 0.005 * abs(other.item() - nearest.item())


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_leaves_alone_what_the_dtype_holds(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    values = every.clone()
    round_at_random(values, dtype, [*draws_from(0, len(values), values.device)])
    torch.testing.assert_close(values, every, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("first", [0, -70_001, 2**31 - 1000])
def test_consecutive_draws_are_those_of_their_counters(first):
    counters = torch.arange(first, first + 600_000).int()
    assert torch.equal(
        torch.cat([*draws_from(first, 600_000, counters.device)]), draws_at(counters)
    )


def test_every_draw_is_as_likely_as_any_other():
    draws = draws_at(torch.arange(7 << 18, 8 << 18, dtype=torch.int32))
    assert draws.bincount().tolist() == [4] * 2**16


def moves_at_random(model, updates):
    """Whether each weight went down by a gap. Each does with a chance of 1 in 4."""
    text = f"sgd_optimizer {{ lr: {2**-10} momentum: 1e-30 }} half_precision: STOCHASTIC"
    optimizer, moves = build(text, model), []
    for _ in range(updates):
        model.w.detach().fill_(1)
        model.w.grad = torch.ones_like(model.w)
        optimizer.step()
        moves.append(model.w.detach() < 1)
    return torch.stack(moves)


def test_draws_are_unbiased_and_independent_over_updates_and_over_blocks():
    moves = moves_at_random(ones(8, 2**18, dtype=torch.bfloat16), 8).float()
    assert moves.mean((1, 2)).tolist() == pytest.approx([0.25] * 8, abs=0.002)
    for dim in (0, 1):
        correlations = moves.movedim(dim, 0).flatten(1).corrcoef() - torch.eye(8)
        assert correlations.abs().max() < 0.01
    neighbours = torch.stack([moves[..., 1:].flatten(), moves[..., :-1].flatten()])
    assert neighbours.corrcoef()[0, 1].abs() < 0.02


def moves_on_each_layout():
    whole, other = (ones(*LARGE, dtype=torch.bfloat16) for _ in range(2))
    expected, mesh = moves_at_random(whole, 2), init_device_mesh("cpu", (2,))
    other.w = nn.Parameter(whole.w.detach().T.contiguous().T)
    assert torch.equal(moves_at_random(other, 2), expected)
    for dim in (0, 1):
        other.w = nn.Parameter(distribute_tensor(whole.w.detach(), mesh, [Shard(dim)]))
        assert torch.equal(moves_at_random(other, 2).full_tensor(), expected)


def test_draws_are_the_same_on_any_layout(two_ranks):
    two_ranks(moves_on_each_layout)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "muon"])
def test_a_weight_of_several_blocks_moves_as_in_fp32_and_may_be_written_to(name):
    full, half = ones(*LARGE), ones(*LARGE, dtype=torch.bfloat16)
    rest = STAGES.replace("0.5", "5")
    reference, optimizer = (
        build(f"{name}_optimizer {{ lr: 1e-3 }}", m, rest) for m in (full, half)
    )
    for gradient in torch.randint(0, 8, (4, *LARGE)) / 256:
        for model, its_optimizer in ((full, reference), (half, optimizer)):
            model.w.data[-1, -1] = 0.5
            push(its_optimizer, model.w, gradient)
    state = state_of(optimizer)
    master = state.pop("tzopt_master")
    assert torch.equal(half.w, master.bfloat16())
    assert master[-1, -1].item() == pytest.approx(full.w[-1, -1].item(), abs=2**-8)
    assert_same([master[:-1], state], [full.w.detach()[:-1], state_of(reference)])


@pytest.mark.parametrize("rest", ["", STAGES])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", [*BUILT_IN, "custom"])
def test_master_weights_move_as_fp32_weights_do(name, dtype, rest):
    fields = 'type: "NAdam"' if name == "custom" else ""
    text = f"{name}_optimizer {{ lr: 1e-4 {fields} }} ema {{ decay: 0.5 }}"
    full, half = ones(64, 64), ones(64, 64, dtype=dtype)
    reference = build(text, full, rest)
    optimizer = build(f"{text} half_precision: MASTER_WEIGHTS", half, rest)
    for gradient in small_gradients(10):
        push(reference, full.w, gradient)
        push(optimizer, half.w, gradient)
    state = state_of(optimizer)
    assert_same(state["tzopt_master"], full.w.detach(), 2e-7)
    assert_same(state["ema"], state_of(reference)["ema"], 2e-7)
    assert torch.equal(half.w, state["tzopt_master"].to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_stochastic_weights_move_as_fp32_weights_do_on_average(name, dtype):
    lr = {"sgd": 1e-2, "adadelta": 0.3, "adagrad": 2e-3, "muon": 0.1}.get(name, 5e-4)
    text = f"{name}_optimizer {{ lr: {lr} }}"
    full, half = ones(64, 64), ones(64, 64, dtype=dtype)
    reference, optimizer = build(text, full), build(f"{text} half_precision: STOCHASTIC", half)
    generator = torch.random.get_rng_state()
    for gradient in small_gradients(40):
        push(reference, full.w, gradient)
        push(optimizer, half.w, gradient)
    assert 1 - half.w.float().mean().item() == pytest.approx(1 - full.w.mean().item(), rel=0.03)
    assert torch.equal(torch.random.get_rng_state(), generator)


def test_a_stochastic_second_moment_decays_where_a_native_one_is_stuck():
    model = ones(64, 64, dtype=torch.bfloat16)
    optimizer = build("adam_optimizer { lr: 0 } half_precision: STOCHASTIC", model)
    state_of(optimizer)["exp_avg_sq"].fill_(1)
    push(optimizer, model.w, 0.0, 200)
    square = state_of(optimizer)["exp_avg_sq"]
    assert square.dtype == torch.bfloat16 and (model.w == 1).all()
    assert square.float().mean().item() == pytest.approx(0.999**200, rel=0.005)


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_scaled_fp16_gradient_is_unscaled_in_fp32(mode, outside):
    """A gradient that equals `eps` moves by half the rate, and one of 0 not at all."""
    model, text = (
        ones(2, dtype=torch.float16),
        f"adam_optimizer {{ lr: 0.25 }} half_precision: {mode}",
    )
    optimizer = build(text, model, "" if outside else "grad_scaler {}")
    scaler = torch.amp.GradScaler("cpu", enabled=outside)
    scaler.scale(optimizer.scale((model.w.float() * torch.tensor([0, 1e-8])).sum())).backward()
    scaler.step(optimizer)
    assert model.w.tolist() == pytest.approx([1, 0.875], abs=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mode", ["NATIVE", *MODES])
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_plan_counts_the_real_bytes(name, mode, dtype):
    optimizer = build(
        f"{name}_optimizer {{ lr: 1 }} half_precision: {mode}", ones(8, 8, dtype=dtype)
    )
    assert optimizer.plan.state_bytes == sum(t.nbytes for t in state_of(optimizer).values())
    assert optimizer.plan.bytes_by_kind.get("master_weights", 0) == (mode == MODES[0]) * 256


def test_a_write_from_outside_counts_only_where_it_changes_the_weight():
    model = ones(2, dtype=torch.bfloat16)
    optimizer = build(
        "sgd_optimizer { lr: 1e-4 momentum: 0 } half_precision: MASTER_WEIGHTS", model
    )
    push(optimizer, model.w, 1.0)
    model.w.data.copy_(torch.tensor([1.0, 5.0]))
    push(optimizer, model.w, 1.0)
    assert state_of(optimizer)["tzopt_master"].tolist() == pytest.approx([0.9998, 4.9999])


@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_is_cast_after_the_build_and_has_other_strides(mode):
    model = ones(8, 8, 8, 8)
    optimizer = build(f"adam_optimizer {{ lr: 1e-3 }} half_precision: {mode}", model)
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    signs = torch.randn(8, 8, 8, 8).sign()
    push(optimizer, model.w, signs, 50)
    assert ((1 - model.w.float()) * signs).mean().item() == pytest.approx(0.05, rel=0.03)


class TestWarnings:
    @pytest.mark.parametrize("name", ["adamw", "adabelief", "adafactor"])
    def test_a_decay_that_fp32_loses(self, name):
        model = ones(2)
        with pytest.warns(tzopt.ConfigWarning, match="rounds away even in fp32"):
            optimizer = build(f"{name}_optimizer {{ lr: 1e-4 weight_decay: 1e-4 }}", model)
        push(optimizer, model.w, 0.0, 10)
        assert (model.w == 1).all()
        push(build(f"{name}_optimizer {{ lr: 1e-5 weight_decay: 0.01 }}", model), model.w, 0.0, 10)
        assert (model.w < 1).all()

    def test_stochastic_refuses_a_plugin(self):
        with pytest.raises(tzopt.ConfigError, match="use MASTER_WEIGHTS"):
            build('custom_optimizer { type: "NAdam" lr: 1 } half_precision: STOCHASTIC', ones(1))


def pair(mode, host="plain", extra=""):
    model = wrap(make_model(16).bfloat16(), host)
    adafactor = 'part_optimizers { module: "encoder" adafactor_optimizer { lr: 0.003 } }'
    return model, build(f"{ADAMW} {adafactor} half_precision: {mode} {extra}", model, STAGES)


@pytest.mark.parametrize("how", ["tzopt", "dcp", "optimizer first"])
@pytest.mark.parametrize("mode", MODES)
def test_a_resume_is_exact(mode, how, tmp_path):
    (model, optimizer), (new_model, new) = pair(mode), pair(mode)
    train(model, optimizer, BATCHES[:6])
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    if how == "tzopt":
        tzopt.load_checkpoint(tmp_path, new_model, new)
    elif how == "dcp":
        dcp.load({"model": new_model, "optimizer": new}, checkpoint_id=tmp_path)
    else:
        new.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        new_model.load_state_dict(model.state_dict())
    assert_same(train(new_model, new, BATCHES[6:]), train(model, optimizer, BATCHES[6:]), 0)


@pytest.mark.parametrize("after", ["NATIVE", *MODES])
@pytest.mark.parametrize("before", ["NATIVE", *MODES])
def test_another_mode_on_a_resume_converts_the_state(before, after, tmp_path, caplog):
    (model, optimizer), (new_model, new) = pair(before), pair(after)
    train(model, optimizer, BATCHES[:6])
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    tzopt.load_checkpoint(tmp_path, new_model, new)
    old, loaded = (state_of(o, "decoder.weight")["exp_avg"] for o in (optimizer, new))
    assert torch.equal(loaded, old.to(torch.float32 if after == MODES[0] else torch.bfloat16))
    assert (f"half_precision: {before} -> {after}" in caplog.text) == (before != after)
    assert_same(train(new_model, new, BATCHES[6:]), train(model, optimizer, BATCHES[6:]), 0.03)


def over_ranks(mode, host, extra, folder):
    (model, optimizer), (new_model, new) = pair(mode, host, extra), pair(mode, host, extra)
    train(model, optimizer, BATCHES[:6])
    tzopt.save_checkpoint(folder, model, optimizer)
    tzopt.load_checkpoint(folder, new_model, new)
    weights = train(model, optimizer, BATCHES[6:])
    assert_same(train(new_model, new, BATCHES[6:]), weights, 0)
    return weights, state_of(optimizer, "norm.weight")["ema"] if "ema" in extra else None


@pytest.mark.parametrize("ema", ["", "ema { decay: 0.5 }"])
@pytest.mark.parametrize("mode", MODES)
def test_replicas_agree_and_state_sharding_changes_nothing(two_ranks, mode, ema, tmp_path):
    first, second = two_ranks(over_ranks, mode, "ddp", ema, tmp_path)
    sharded = two_ranks(over_ranks, mode, "ddp", f"{ema} enable_state_sharding: true", tmp_path)
    assert_same([second, *sharded], [first] * 3, 0)


@pytest.mark.parametrize("mode", MODES)
def test_under_fsdp(two_ranks, mode, tmp_path):
    (weights, _), _ = two_ranks(over_ranks, mode, "fsdp", "", tmp_path)
    start = torch.cat(
        [p.detach().flatten() for p in make_model(16).bfloat16().parameters()]
    ).float()
    moved, expected = (
        torch.cat([w.flatten() for w in end]).float() - start
        for end in (weights, train(*pair(MODES[0]), BATCHES))
    )
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("setting", "moved"), [("", 0.02), ("stochastic_rounding: false", 0)])
def test_small_updates_reach_a_tables_rows(dtype, setting, moved):
    table = nn.Embedding.from_pretrained(torch.ones(128, 64, dtype=dtype), False, sparse=True)
    config = tzopt.loads(f"sparse_optimizer {{ sgd_optimizer {{ lr: 2e-4 }} {setting} }}")
    optimizer = tzopt.build(config, table)
    for _ in range(100):
        table(torch.arange(100)).sum().backward()
        optimizer.step()
    assert 1 - table.weight[:100].float().mean().item() == pytest.approx(moved, rel=0.03)
    assert (table.weight[100:] == 1).all()
