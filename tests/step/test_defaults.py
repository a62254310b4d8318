"""A config that names no safety option trains as one fp32 process would."""

import contextlib
import copy
import math

import pytest
import torch
from dense import (
    BUILT_IN,
    assert_same,
    build,
    loss_of,
    make_batches,
    make_model,
    ones,
    optimizer_text,
    push,
    train,
    weights_of,
    wrap,
)
from torch import nn
from torch.optim import swa_utils

import tzopt

SGD = "sgd_optimizer { lr: 0.1 momentum: 0 }"
EVERY = {name: optimizer_text(name, "lr: 1e-4") for name in BUILT_IN}
EVERY["plugin"] = 'custom_optimizer { type: "NAdam" lr: 1e-4 }'
BATCHES = make_batches(4)
every_optimizer = pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)


def says_it_skips():
    return pytest.warns(tzopt.ConfigWarning, match=r"\[nonfinite\]")


@every_optimizer
@pytest.mark.parametrize("is_cast_later", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_end_where_fp32_ones_do(text, dtype, is_cast_later):
    wide, half = ones(4, 4), ones(4, 4, dtype=torch.float32 if is_cast_later else dtype)
    for model in wide, half:
        optimizer = build(text, model)
        if model is half:
            model.to(dtype)
        push(optimizer, model.w, 2.0**-4, 60)
    assert torch.equal(optimizer.state_dict()["state"]["w"]["tzopt_master"], wide.w)
    assert torch.equal(half.w, wide.w.to(dtype))


def test_the_plan_shows_the_copies_and_their_memory():
    plan = build("adamw_optimizer { lr: 1e-4 }", ones(1000, dtype=torch.bfloat16)).plan
    assert plan.bytes_by_kind == {"moments": 8004, "master_weights": 4000}
    assert "through fp32 copies" in str(plan) and "skips its update" in str(plan)


def test_no_memory_for_the_copies_is_an_error_that_names_the_way_out():
    model = nn.ParameterDict({"w": nn.Parameter(torch.ones(1).bfloat16().expand(2**46))})
    with pytest.raises(tzopt.ConfigError, match="half_precision: STOCHASTIC"):
        build(SGD, model)


def test_a_run_saved_in_native_precision_goes_on_with_master_weights():
    text, model = "adamw_optimizer { lr: 1e-4 }", ones(4, dtype=torch.bfloat16)
    push(old := build(f"{text} half_precision: NATIVE", model), model.w, 1.0, 3)
    (new := build(text, model)).load_state_dict(old.state_dict())
    push(new, model.w, 1.0, 500)
    assert model.w[0].item() == pytest.approx(0.95, abs=2**-8)


@every_optimizer
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_batch_leaves_no_trace(text, bad):
    ends = []
    for batches in (BATCHES, [*BATCHES[:2], BATCHES[0] * bad, BATCHES[0] * bad, *BATCHES[2:]]):
        optimizer = build(
            f"{text} constant_learning_rate {{ warmup_size: 4 }}", model := make_model()
        )
        with says_it_skips() if batches is not BATCHES else contextlib.nullcontext([0]) as caught:
            ends.append(train(model, optimizer, batches))
        assert len(caught) == 1
    assert_same(*ends, 0)
    assert optimizer.metrics()["skipped_updates"] == 2


@pytest.mark.parametrize("rest", ["", "gradient_accumulation_steps: 2"])
def test_a_bad_batch_leaves_a_batch_norm_usable(rest):
    model = make_model()
    model.norm = nn.BatchNorm1d(5)
    train(model, optimizer := build(SGD, model, rest), BATCHES)
    before = model.norm.running_mean.clone(), model.norm.running_var.clone()
    with says_it_skips():
        train(model, optimizer, [BATCHES[0] * math.nan] * 2)
    assert_same((model.norm.running_mean, model.norm.running_var), before, 0)


def test_an_optimizer_that_runs_its_own_closure_skips_a_bad_batch_too():
    def fit(model, optimizer, batches):
        for batch in batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := loss_of(model, batch)).backward()
                return loss

            optimizer.step(closure)
        return weights_of(model)

    ours, twin = make_model(), make_model()
    optimizer = build('custom_optimizer { type: "LBFGS" lr: 0.1 }', ours)
    with says_it_skips():
        actual = fit(ours, optimizer, [BATCHES[0], BATCHES[0] * math.nan, BATCHES[1]])
    assert_same(actual, fit(twin, torch.optim.LBFGS(twin.parameters(), 0.1), BATCHES[:2]))


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("kind", ["constant", "normal", "bfloat16", "transposed"])
def test_the_norm_of_a_large_gradient_is_right(kind, order):
    gradient = torch.full((4099, 1021), 0.3) if kind == "constant" else torch.randn(4099, 1021)
    gradient = {"bfloat16": gradient.bfloat16(), "transposed": gradient.T}.get(kind, gradient)
    model = nn.ParameterDict({"w": nn.Parameter(torch.zeros_like(gradient))})
    right = torch.linalg.vector_norm(gradient.double(), order).item()
    optimizer = build(SGD, model, f'grad_clipping {{ clipping_type: "norm" norm_type: {order} }}')
    model.w.grad = gradient
    optimizer.step()
    assert optimizer.metrics()["grad_norm"] == pytest.approx(right, rel=1e-5)


def test_the_last_window_of_a_run_updates_from_its_own_mean_at_the_schedules_last_rate():
    text = f"{SGD} linear_decay_learning_rate {{}}"
    optimizer = build(text, model := ones(1), "gradient_accumulation_steps: 4", num_steps=7)
    for gradient in (1, 1, 1, 1, 2, 3, 4):
        push(optimizer, model.w, gradient)
    assert (optimizer.updates, model.w.item()) == (2, pytest.approx(1 - 0.1 * 1 - 0.05 * 3))


class TestRunningStatistics:
    @staticmethod
    def model():
        model = make_model()
        model.norm = nn.BatchNorm1d(5)
        model.register_buffer("count", torch.zeros(()))
        return model

    @pytest.mark.parametrize("start", ["FIRST_UPDATE", "INITIAL_WEIGHTS"])
    def test_they_are_averaged_and_other_buffers_are_not(self, start):
        optimizer = build(f"{SGD} ema {{ decay: 0.7 start: {start} }}", model := self.model())
        model.norm.running_mean.fill_(3)  # as pretrained weights that are loaded after the build
        blend = swa_utils.get_ema_multi_avg_fn(0.7)
        theirs = swa_utils.AveragedModel(model, multi_avg_fn=blend, use_buffers=True)
        if start == "INITIAL_WEIGHTS":
            theirs.update_parameters(model)
        for batch in BATCHES:
            model.count += 1
            train(model, optimizer, [batch])
            theirs.update_parameters(model)
        with optimizer.averaged_weights():
            assert_same(model.norm.running_mean, theirs.module.norm.running_mean)
            assert_same(model.norm.running_var, theirs.module.norm.running_var)
            assert model.count == 4

    def test_in_a_torcheasyrec_pipeline_they_are_not(self):
        config = tzopt.loads(f"train_config {{ dense_optimizer {{ {SGD} ema {{}} }} }}")
        train(model := self.model(), optimizer := tzopt.build(config, model), BATCHES)
        live = model.norm.running_mean.clone()
        with optimizer.averaged_weights():
            assert torch.equal(model.norm.running_mean, live)


def two_weighted_losses(is_one_pass):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    inner = nn.Linear(1, 1, bias=False)
    nn.init.ones_(inner.weight)
    model = wrap(inner, "ddp" if torch.distributed.is_initialized() else None)
    optimizer, losses = build(SGD, model), []
    for tokens, gradient in ((1 + rank, 1.0), (3, 2.0 + rank)):
        losses.append(optimizer.scale(model(torch.tensor([gradient])).sum(), weight=tokens))
        if not is_one_pass:
            losses.pop().backward()
    if is_one_pass:
        sum(losses).backward()
    optimizer.step()
    return inner.weight.item()


@pytest.mark.parametrize("is_one_pass", [False, True])
def test_several_weighted_losses_in_one_step_give_their_weighted_mean(two_ranks, is_one_pass):
    assert two_weighted_losses(is_one_pass) == pytest.approx(1 - 0.1 * 7 / 4)
    assert two_ranks(two_weighted_losses, False) == [pytest.approx(1 - 0.1 * 18 / 9)] * 2


def accumulate_twice(host, rest=""):
    model = wrap(make_model(), host)
    optimizer = build(SGD, model, f"gradient_accumulation_steps: 2 {rest}")
    for _ in range(2):
        for index, batch in enumerate(BATCHES[:2]):
            if host == "fsdp":
                model.set_requires_gradient_sync(index == 1)
            loss_of(model, batch).backward()
        optimizer.step()
    return optimizer.updates


def refusal_of_accumulating_twice(host):
    with pytest.raises(tzopt.ConfigError, match=r"accumulates-twice.*2 backward passes"):
        accumulate_twice(host)


def test_a_loop_that_accumulates_as_well_is_refused_unless_that_is_meant(two_ranks):
    refusal_of_accumulating_twice(None)
    two_ranks(refusal_of_accumulating_twice, "ddp")
    two_ranks(refusal_of_accumulating_twice, "fsdp")
    assert accumulate_twice(None, 'allow: "accumulates-twice"') == 1


def test_reentrant_checkpoints_of_a_shared_layer_are_not_taken_for_accumulation():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = build(SGD, model, "gradient_accumulation_steps: 2")
    for _ in range(2):
        hidden = torch.ones(4, requires_grad=True)
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(model[0], hidden, use_reentrant=True)
        model[1](hidden).backward()
        optimizer.step()
    assert optimizer.updates == 1


@pytest.mark.parametrize(
    "needs_epochs",
    [
        'part_optimizers { module: "w" frozen_epochs: 1 }',
        "linear_decay_learning_rate { by_epoch: true }",
    ],
)
@pytest.mark.parametrize(("epochs", "allowed_steps"), [(10, 4), (2, 19)])
def test_epochs_that_never_end_are_an_error(needs_epochs, epochs, allowed_steps):
    optimizer = build(
        f"{SGD} {needs_epochs}", model := ones(1), f"num_steps: 20 num_epochs: {epochs}"
    )
    push(optimizer, model.w, 1.0, allowed_steps)
    with pytest.raises(RuntimeError, match="end_epoch"):
        push(optimizer, model.w, 1.0)


def rounded_at_random(host):
    model = wrap(make_model(width=7).bfloat16(), host)
    optimizer = build("sgd_optimizer { lr: 1e-3 momentum: 0 } half_precision: STOCHASTIC", model)
    for _ in range(9):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    return weights_of(model)


def test_random_draws_do_not_depend_on_the_layout(two_ranks):
    assert_same(two_ranks(rounded_at_random, "fsdp")[1], rounded_at_random(None), 0)


def test_random_draws_do_not_repeat_after_the_schedules_restart():
    model = ones(4096, dtype=torch.bfloat16)
    text = "sgd_optimizer { lr: 1e-4 momentum: 0 } half_precision: STOCHASTIC"
    days, whole = build(text, model), build(text, twin := copy.deepcopy(model))
    for _ in range(5):
        push(days, model.w, 1.0, 3)
        days.load_state_dict(days.state_dict(), restart_schedules=True)
    push(whole, twin.w, 1.0, 15)
    assert torch.equal(model.w, twin.w) and (model.w != 1).any()
