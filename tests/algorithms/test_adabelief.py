"""AdaBelief against optax's recorded results, and as an ordinary torch optimizer."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

from tzopt.algorithms.adabelief import AdaBelief
from tzopt.model import batches

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "optax.json").read_text())["adabelief"]
SETTINGS = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-3, "eps_root": 1e-8, "weight_decay": 0.1}
EXACTLY = {"rtol": 0, "atol": 0}


def adabelief(params, **changes):
    return AdaBelief(params, **SETTINGS | changes)


def noise(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def train(optimizer, seeds=(1, 2, 3)):
    for seed in seeds:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = noise(param.shape, seed).bfloat16().to(param)
        optimizer.step()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("name", RECORDED)
def test_equals_optax(name, dtype, tolerance):
    case = RECORDED[name]
    params = {key: Parameter(torch.tensor(w, dtype=dtype)) for key, w in case["weights"].items()}
    optimizer = AdaBelief(params.values(), **case["settings"])
    for gradients in case["gradients"]:
        for key, param in params.items():
            param.grad = torch.tensor(gradients[key], dtype=dtype)
        optimizer.step()
    expected = {key: torch.tensor(w, dtype=dtype) for key, w in case["expected"].items()}
    assert_close(params, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (101,), (13, 7), (2, 90), (5, 3, 2, 4)])
@pytest.mark.parametrize("strided", [False, True])
def test_shape_strides_and_blocks_do_not_matter(shape, strided, monkeypatch):
    flat = Parameter(noise(shape).flatten())
    train(adabelief([flat]))
    monkeypatch.setattr(batches, "_CPU_BATCH", 16)
    param = Parameter(torch.stack([noise(shape)] * 2, -1)[..., 0] if strided else noise(shape))
    train(adabelief([param]))
    assert_close(param.flatten(), flat)


@pytest.mark.parametrize("betas", [(0, 0), (0, 0.999), (0.9, 0), (1e-4, 0.9), (0.99, 0.9999)])
@pytest.mark.parametrize("strided", [False, True])
def test_extreme_betas_follow_the_formula(betas, strided):
    start = noise((40, 2)).double()[:, 0]
    param = Parameter(noise((40, 2)).double()[:, 0] if strided else start.clone())
    train(adabelief([param], betas=betas))
    (beta1, beta2), w, m, s = betas, start, 0, 0
    for t in 1, 2, 3:
        g = noise(40, t).bfloat16().double()
        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m) ** 2 + SETTINGS["eps_root"]
        u = m / (1 - beta1**t) / ((s / (1 - beta2**t)).sqrt() + SETTINGS["eps"])
        w = w - SETTINGS["lr"] * (u + SETTINGS["weight_decay"] * w)
    assert_close(param.detach(), w, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_weights_once_an_update(dtype):
    half = Parameter(noise((6, 5)).to(dtype))
    full = Parameter(half.detach().float())
    ours, reference = adabelief([half]), adabelief([full])
    for seed in range(1, 4):
        train(ours, [seed])
        train(reference, [seed])
        full.data = full.data.to(dtype).float()
    assert_close(half.float(), full, **EXACTLY)
    assert_close(ours.state[half], reference.state[full], **EXACTLY)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_resumes_bit_for_bit_from_its_own_copy_of_the_state(dtype):
    param = Parameter(noise((6, 5)).to(dtype))
    optimizer = adabelief([param])
    train(optimizer)
    twin = copy.deepcopy(param)
    resumed = adabelief([twin], lr=7.0)
    resumed.load_state_dict(optimizer.state_dict())
    train(optimizer)
    train(resumed)
    assert_close(twin, param, **EXACTLY)
    assert_close(resumed.state[twin], optimizer.state[param], **EXACTLY)


def test_load_hooks_see_the_state_and_a_mismatch_changes_nothing():
    param = Parameter(noise(3).bfloat16())
    optimizer = adabelief([param])
    train(optimizer)
    saved, seen = copy.deepcopy(optimizer.state_dict()), []
    optimizer.register_load_state_dict_pre_hook(lambda _, given: seen.append(given["state"][0]))
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(it.state[param]))
    optimizer.load_state_dict(saved)
    assert_close(seen, [saved["state"][0]] * 2, **EXACTLY)

    with pytest.raises(ValueError, match="size"):
        optimizer.load_state_dict({**saved, "param_groups": [{"params": [0, 1]}]})
    assert_close(optimizer.state[param], saved["state"][0], **EXACTLY)


def test_initial_state_is_on_the_parameters_device_and_the_count_on_the_cpu():
    param = Parameter(torch.empty(2, 3, dtype=torch.bfloat16, device="meta"))
    optimizer = adabelief([param])
    state = optimizer.initial_state(param, optimizer.param_groups[0])
    assert {name: (t.shape, t.dtype, t.device.type) for name, t in state.items()} == {
        "step": ((), torch.int64, "cpu"),
        "exp_avg": ((2, 3), torch.float32, "meta"),
        "exp_avg_var": ((2, 3), torch.float32, "meta"),
    }
    # A meta tensor has no values, so this also shows that a step reads none back.
    train(optimizer)


def test_a_group_at_rate_zero_keeps_its_bits_while_its_moments_advance():
    still, moving = Parameter(torch.tensor([-0.0, 1.0])), Parameter(torch.tensor([-0.0, 1.0]))
    bits = still.detach().view(torch.int32).clone()
    optimizer = adabelief([{"params": [still], "lr": 0.0}, {"params": [moving]}])
    train(optimizer)
    assert torch.equal(still.detach().view(torch.int32), bits)
    assert not torch.equal(moving, still)
    assert_close(optimizer.state[still], optimizer.state[moving], **EXACTLY)


def test_runs_the_closure_keeps_gradients_and_skips_parameters_without_one():
    used, unused = Parameter(torch.ones(3)), Parameter(torch.ones(3))
    optimizer = adabelief([used, unused])

    def closure():
        loss = used.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 3
    assert used.grad.tolist() == [2, 2, 2]
    assert (used < 1).all()
    assert (unused == 1).all()
    assert unused not in optimizer.state


def test_refuses_a_sparse_gradient_before_changing_anything():
    good, bad = Parameter(torch.ones(2)), Parameter(torch.ones(2, 2))
    good.grad, bad.grad = torch.ones(2), torch.eye(2).to_sparse()
    optimizer = adabelief([good, bad])
    with pytest.raises(RuntimeError, match=r"AdaBelief .* sparse gradient .*\(2, 2\)"):
        optimizer.step()
    assert (good == 1).all()
    assert not optimizer.state
