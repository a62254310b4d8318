"""Every dense optimizer and every stage of the step: the CPU's weights, at a GPU's costs."""

import copy

import pytest
import torch
from dense import (
    BUILT_IN,
    assert_same,
    build,
    loss_of,
    make_batches,
    make_model,
    optimizer_text,
    weights_of,
)
from meter import Meter
from torch import nn
from torch.utils._pytree import tree_map_only

import tzopt
from tzopt.dense import kernels

ADAMW = "adamw_optimizer { lr: 0.01 weight_decay: 0.1 }"
NORM = 'grad_clipping { clipping_type: "norm" max_gradient: 0.5 }'
APPLY = "on_nonfinite: APPLY"
WINDOW = "gradient_accumulation_steps: 2"
EVERYTHING = "lr: 0.01 beta1: 0.9 scale_parameter: true weight_decay: 0.1"
HALF = torch.bfloat16


def case(inside, rest="", dtype=torch.float32):
    return inside, rest, dtype


CASES = {
    **{name: case(optimizer_text(name, "lr: 0.01")) for name in BUILT_IN},
    **{
        f"adapting {n}": case(optimizer_text(n, "lr: 0.01 weight_decay: 0.1"))
        for n in ("lamb", "lars")
    },
    **{
        f"fused {name}": case(f"{name}_optimizer {{ lr: 0.01 fused: true }}")
        for name in ("sgd", "adam", "adamw")
    },
    "amsgrad": case("adam_optimizer { lr: 0.01 amsgrad: true }"),
    "dampening": case("sgd_optimizer { lr: 0.01 dampening: 0.5 }"),
    "all of adafactor": case(f"adafactor_optimizer {{ {EVERYTHING} }}"),
    "plugin": case('custom_optimizer { type: "Adamax" lr: 0.01 }'),
    "schedule": case(f"{ADAMW} cosine_annealing_learning_rate {{ T_max: 9 }} no_decay {{}}"),
    "averages": case(f"{ADAMW} ema {{ decay: 0.5 }}"),
    "window": case(ADAMW, WINDOW),
    "norm": case(ADAMW, NORM),
    "value": case(ADAMW, 'grad_clipping { clipping_type: "value" max_gradient: 0.1 }'),
    "each norm": case(ADAMW, NORM.replace("}", "per_tensor: true }")),
    "tensorflow": case("adam_optimizer { lr: 0.01 eps_style: TENSORFLOW amsgrad: true }"),
    "clamp": case(
        f"{ADAMW} part_optimizers {{ min_ndim: 2 clamp {{ max: 0.1 }} frozen_updates: 1 }}"
    ),
    "varying": case(f'{ADAMW} vary {{ setting: "beta1" segments {{ to: 0.5 size: 9 }} }}'),
    "tracked norms": case(ADAMW, "track_grad_norms: true"),
    "scaler": case(ADAMW, f"grad_scaler {{}} {NORM}"),
    "skip": case(ADAMW, f"on_nonfinite: SKIP {WINDOW}"),
    **{
        f"{mode} {name}": case(
            f"{name}_optimizer {{ lr: 0.01 }} half_precision: {mode} ema {{ decay: 0.5 }}",
            f"{NORM} {WINDOW if name == 'adamw' else ''}",
            HALF,
        )
        for mode in ("NATIVE", "MASTER_WEIGHTS", "STOCHASTIC")
        for name in ("adamw", "adabelief", "adafactor")
    },
}
BATCHES = make_batches(8)


def built(name, model, more=""):
    inside, rest, dtype = CASES[name]
    return build(inside, model.to(dtype), f"{rest} {more}")


def train(model, optimizer, batches):
    """The gradients are the CPU's, so that only the optimizer differs between devices."""
    for batch in batches:
        twin = make_model().to(next(model.parameters()).dtype)
        optimizer.scale(loss_of(twin, batch)).backward()
        for parameter, source in zip(model.parameters(), twin.parameters(), strict=True):
            parameter.grad = source.grad.to(parameter.device)
        optimizer.step()
    return [weight.cpu() for weight in weights_of(model)]


@pytest.mark.parametrize("moves", ["before the build", "after the build", "in mid-run"])
@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_those_of_a_cpu(device, name, moves):
    here, there = make_model(), make_model().to(device if moves == "before the build" else "cpu")
    expected, optimizer = train(here, built(name, here), BATCHES), built(name, there)
    early = 4 if moves == "in mid-run" else 0
    train(there, optimizer, BATCHES[:early])
    tolerance = 2e-2 if CASES[name][2] is HALF else 1e-5
    assert_same(train(there.to(device), optimizer, BATCHES[early:]), expected, tolerance)
    assert optimizer.metrics()["updates"] == optimizer.updates >= 4


@pytest.mark.parametrize("way", ["state dict", "state dict on the host", "folder"])
@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact(device, name, way, tmp_path):
    optimizer = built(name, model := make_model().to(device))
    train(model, optimizer, BATCHES[:4])
    resumed = built(name, twin := copy.deepcopy(model))
    if way == "folder":
        tzopt.save_checkpoint(tmp_path / "saved", model, optimizer)
        tzopt.load_checkpoint(tmp_path / "saved", twin, resumed)
    else:
        saved = optimizer.state_dict()
        resumed.load_state_dict(on_host(saved) if way.endswith("host") else saved)
    assert_same(train(twin, resumed, BATCHES[4:]), train(model, optimizer, BATCHES[4:]), 0)


def on_host(saved):
    return saved | {"state": tree_map_only(torch.Tensor, torch.Tensor.cpu, saved["state"])}


def layers(count, device, width=8):
    return nn.Sequential(*(nn.Linear(width + index % 2, width) for index in range(count))).to(
        device
    )


def metered_step(model, optimizer):
    """The fourth, which is an update under any of the cases."""
    for _ in range(4):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() / 2
        optimizer.scale(torch.ones(()))
        with Meter(parameter.device) as meter:
            optimizer.step()
    return meter


@pytest.mark.parametrize("name", CASES)
def test_launches_follow_shapes_and_the_guard_waits_once(device, name):
    few, many = (metered_step(m, built(name, m)) for m in (layers(4, device), layers(24, device)))
    assert many.launches == few.launches
    assert many.waits.total() == 1, many.waits


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"scaler", "skip"}))
def test_without_the_guard_nothing_waits(device, name):
    meter = metered_step(model := layers(4, device), built(name, model, APPLY))
    assert not meter.waits.total(), meter.waits


@pytest.mark.parametrize(("name", "norms"), [("norm", 1), ("each norm", 2)])
def test_beside_clipping_by_norm_the_guard_costs_no_pass(device, name, norms):
    """Under `per_tensor`, the second is the norm of the tensors' norms."""
    guarded, bare = (metered_step(m := layers(4, device), built(name, m, x)) for x in ("", APPLY))
    assert guarded.launches["_foreach_norm"] == bare.launches["_foreach_norm"] == norms


def test_an_outside_scaler_costs_one_wait(device):
    optimizer = built("window", model := layers(2, device), APPLY)
    optimizer.found_inf, optimizer.grad_scale = torch.tensor([0.0, 1.0]).to(device)
    assert metered_step(model, optimizer).waits.total() == 1


def test_a_rate_on_the_device_is_not_read_back(device):
    model, rate = layers(2, device), torch.tensor(0.25).to(device)
    groups = [{"params": model.parameters(), "lr": rate}]
    optimizer = build("adamw_optimizer { lr: 0.1 fused: true }", model, APPLY, params=groups)
    assert not metered_step(model, optimizer).waits.total()
    assert 0.25 in optimizer.metrics().values()


@pytest.mark.parametrize("name", ["adabelief", "all of adafactor", "STOCHASTIC adabelief"])
def test_the_scratch_of_a_step_is_bounded(device, name, monkeypatch):
    monkeypatch.setattr("tzopt.model.batches._ACCELERATOR_BATCH", 4096)
    few, many = (
        metered_step(model, built(name, model)).peak
        for model in (layers(16, device, 32), layers(48, device, 32))
    )
    assert many < 1.2 * few


@pytest.mark.parametrize("way", ["state dict", "accelerate's round trip", "folder"])
def test_a_resume_needs_no_second_copy_of_the_state(device, way, tmp_path):
    model = layers(20, "cpu", 64)
    first, weights = build(ADAMW, model), sum(p.nbytes for p in model.parameters())
    tzopt.save_checkpoint(tmp_path / "saved", model, first)
    saved = first.state_dict()
    model.to(device)
    with Meter(device) as meter:
        optimizer = build(ADAMW, model)
        if way == "folder":
            tzopt.load_checkpoint(tmp_path / "saved", model, optimizer)
        elif way == "state dict":
            optimizer.load_state_dict(saved)
        else:
            from accelerate.optimizer import move_to_device

            optimizer.load_state_dict(move_to_device(optimizer.state_dict(), device))
    assert 2 <= meter.peak / weights < 2.1


@pytest.mark.parametrize("name", ["fused adamw", "adagrad", "adafactor", "MASTER_WEIGHTS adamw"])
def test_state_that_starts_afresh_is_on_the_device(device, name):
    saved = built(name, make_model(width=3)).state_dict()
    here, there = make_model(), make_model().to(device)
    optimizer = built(name, there)
    optimizer.load_state_dict(saved, reset_mismatched=True)
    tolerance = 2e-2 if CASES[name][2] is HALF else 1e-5
    assert_same(
        train(there, optimizer, BATCHES), train(here, built(name, here), BATCHES), tolerance
    )


def test_averages_and_batch_norm_follow_a_move(device):
    def averaged(target):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer = build("sgd_optimizer { lr: 0.01 } ema { decay: 0.5 buffers: true }", model)
        model.to(target)
        for batch in BATCHES:
            optimizer.zero_grad()
            loss_of(model, batch.to(target)).backward()
            optimizer.step()
        with optimizer.averaged_weights():
            return {name: value.cpu().clone() for name, value in model.state_dict().items()}

    assert_same(averaged(device), averaged("cpu"), 1e-4)


def test_a_kernel_that_this_torch_lacks_is_not_chosen_and_is_refused_if_asked_for(
    device, monkeypatch, request
):
    def missing(*args, **kwargs):
        raise NotImplementedError("no kernel for this backend")

    monkeypatch.setattr(torch, "_fused_adagrad_", missing)
    kernels.missing_kernels.cache_clear()
    request.addfinalizer(kernels.missing_kernels.cache_clear)
    model = make_model().to(device)
    assert not built("adagrad", model).param_groups[0]["fused"]
    with pytest.raises(tzopt.ConfigError, match=r"(?s)no fused Adagrad on .*remove `fused`"):
        build("adagrad_optimizer { lr: 0.1 fused: true }", model)
