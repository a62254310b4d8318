"""Everything that happens in `step()`, against the same wired by hand."""

import copy
import math

import pytest
import torch
import transformers.optimization
from dense import adam, assert_same, by_hand, loss_of, make_batches, make_model, train, weights_of
from torch import nn, optim

import tzopt

BATCHES = make_batches(4)
HALVES = [half for batch in BATCHES for half in batch.chunk(2)]
ADAM = "adam_optimizer { lr: 0.1 }"
WARMUP = "constant_learning_rate { warmup_size: 4 warmup_learning_rate: 0.02 }"
WARMUP_RATES = [0.02, 0.04, 0.06, 0.08]


def built(inside, rest=""):
    model = make_model()
    return model, tzopt.build(tzopt.loads(f"dense_optimizer {{ {inside} }} {rest}"), model)


@pytest.mark.parametrize(
    ("text", "cls", "kwargs"),
    [
        ("sgd_optimizer { nesterov: true", optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("sgd_optimizer { dampening: 0.5", optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (
            "adagrad_optimizer { initial_accumulator_value: 2",
            optim.Adagrad,
            {"initial_accumulator_value": 2},
        ),
        (
            "adam_optimizer { amsgrad: true weight_decay: 1",
            optim.Adam,
            {"amsgrad": True, "weight_decay": 1},
        ),
        ("adamw_optimizer { fused: false", optim.AdamW, {"weight_decay": 0}),
        ("adadelta_optimizer {", optim.Adadelta, {"rho": 0.95}),
        ("rmsprop_optimizer {", optim.RMSprop, {}),
        (
            "adafactor_optimizer {",
            transformers.optimization.Adafactor,
            {"relative_step": False, "scale_parameter": False},
        ),
        *[
            (f'custom_optimizer {{ type: "{name}"', getattr(optim, name), {})
            for name in ("AdamW", "NAdam", "Rprop", "ASGD", "Adagrad", "Adafactor")
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_eager_state_changes_no_result(text, cls, kwargs):
    model, optimizer = built(text + " lr: 0.01 }")
    assert all(optimizer.state[parameter] for parameter in model.parameters())
    wanted = by_hand(lambda model: cls(model.parameters(), lr=0.01, **kwargs), BATCHES)
    assert_same(train(model, optimizer, BATCHES), wanted)


def test_a_parameter_may_get_its_first_gradient_late():
    model, optimizer = built("sgd_optimizer { lr: 1 }")
    before = model.norm.bias.detach().clone()
    for parameters in ([model.encoder.bias], [model.encoder.bias, model.norm.bias]):
        optimizer.zero_grad()
        sum(parameter.sum() for parameter in parameters).backward()
        optimizer.step()
    assert_same(model.norm.bias, before - 1)


def test_relative_step_logs_the_rate_that_it_uses():
    model, optimizer = built(
        """adafactor_optimizer { relative_step: true warmup_init: true }
        part_optimizers { module: "norm" lr_scale: 1000 }"""
    )
    for step in (1, 2, 3):
        wanted = {"dense": 1e-6 * step, "dense/norm": 1e-3 * step}
        assert optimizer.learning_rates() == pytest.approx(wanted)
        model.norm.bias.grad = torch.ones(5)
        optimizer.step()
    assert model.norm.bias.tolist() == pytest.approx([-6e-3] * 5)


@tzopt.register_optimizer("Sign")
class Sign(optim.Optimizer):
    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, {"lr": lr, "gain": gain})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * group["gain"] * parameter.grad.sign()


class TestPlugins:
    def test_a_registered_class_trains_under_a_schedule(self):
        model, optimizer = built(
            f'custom_optimizer {{ type: "Sign" lr: 0.1 params: "gain=2" }} {WARMUP}'
        )
        wanted = by_hand(lambda m: Sign(m.parameters(), 0.1, gain=2), BATCHES, WARMUP_RATES)
        assert_same(train(model, optimizer, BATCHES), wanted)

    @pytest.mark.parametrize("name", ["Adam", "Sign"])
    def test_a_taken_name_is_refused(self, name):
        with pytest.raises(ValueError, match="taken"):
            tzopt.register_optimizer(name)(type("Other", (Sign,), {}))

    def test_an_entry_point(self, tmp_path, monkeypatch):
        (info := tmp_path / "plug-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[tzopt.optimizers]\nPlugged = torch.optim:RAdam\n")
        monkeypatch.syspath_prepend(tmp_path)
        actual = train(*built('custom_optimizer { type: "Plugged" lr: 0.1 }'), BATCHES)
        assert_same(actual, by_hand(lambda model: optim.RAdam(model.parameters(), 0.1), BATCHES))

    def test_an_unknown_type_lists_the_near_names(self):
        with pytest.warns(tzopt.ConfigWarning), pytest.raises(tzopt.ConfigError, match="`Adamax`"):
            built('custom_optimizer { type: "adamax" lr: 1 }')

    def test_a_decay_that_the_class_lacks_is_refused(self):
        with pytest.raises(tzopt.ConfigError, match="no argument `weight_decay`"):
            built(
                'custom_optimizer { type: "Sign" lr: 1 }'
                'part_optimizers { module: "norm" weight_decay: 1 }'
            )


def step_with_closure(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        return loss

    return optimizer.step(closure)


@pytest.mark.parametrize("name", ["Adam", "LBFGS"])
def test_closures(name):
    model, optimizer = built(f'custom_optimizer {{ type: "{name}" lr: 0.1 }}')
    twin = make_model()
    reference = getattr(optim, name)(twin.parameters(), lr=0.1)
    for batch in BATCHES[:2]:
        assert step_with_closure(model, optimizer, batch) == step_with_closure(
            twin, reference, batch
        )
    assert_same(weights_of(model), weights_of(twin))
    assert optimizer.updates == 2


def test_lbfgs_refuses_what_it_would_bypass():
    with pytest.raises(tzopt.ConfigError, match="its own gradients"):
        built('custom_optimizer { type: "LBFGS" lr: 1 }', "gradient_accumulation_steps: 2")


@pytest.mark.parametrize(
    ("fields", "clip"),
    [
        ('"norm"', lambda params: nn.utils.clip_grad_norm_(params, 0.05)),
        ('"Norm" norm_type: inf', lambda params: nn.utils.clip_grad_norm_(params, 0.05, math.inf)),
        ('"value"', lambda params: nn.utils.clip_grad_value_(params, 0.05)),
    ],
)
@pytest.mark.parametrize("rest", ["", "gradient_accumulation_steps: 2 grad_scaler {}"])
def test_clipping_is_of_the_unscaled_mean_and_counts_no_frozen_weight(rest, fields, clip):
    model, optimizer = built(
        'sgd_optimizer { lr: 1 } part_optimizers { module: "decoder" frozen: true }',
        f"grad_clipping {{ max_gradient: 0.05 clipping_type: {fields} }} {rest}",
    )
    wanted = by_hand(
        lambda m: optim.SGD(m[:2].parameters(), 1, 0.9),
        BATCHES,
        None,
        lambda m: clip(m[:2].parameters()),
    )
    assert_same(train(model, optimizer, HALVES if rest else BATCHES), wanted)


def test_accumulation_applies_the_mean_and_the_schedule_counts_updates():
    model, optimizer = built(ADAM + WARMUP, "gradient_accumulation_steps: 2")
    for half in HALVES:
        model.zero_grad()
        loss_of(model, half).backward()
        optimizer.step()
        optimizer.scheduler.step()
    assert_same(weights_of(model), by_hand(adam, BATCHES, WARMUP_RATES))
    assert optimizer.updates == 4


def test_half_precision_gradients_accumulate_in_fp32():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    model.weight.data.zero_()
    config = "dense_optimizer { sgd_optimizer { lr: 1 } half_precision: NATIVE }"
    config += " gradient_accumulation_steps: 1024"
    optimizer = tzopt.build(tzopt.loads(config), model)
    for _ in range(1024):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    assert model.weight.item() == -1


class TestLossScaling:
    FACTORS = (1, math.inf, 1, 1, math.nan, 1)

    def batches(self):
        remaining = iter(BATCHES)
        return [(next(remaining) if f == 1 else BATCHES[0], f) for f in self.FACTORS]

    def test_it_follows_torchs_scaler_and_an_overflow_moves_nothing(self):
        model, optimizer = built(ADAM + WARMUP, "grad_scaler { init_scale: 64 growth_interval: 2 }")
        scaler, scales = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2), []
        stand_in = optim.SGD([weight := torch.ones(1, requires_grad=True)])
        for batch, factor in self.batches():
            optimizer.zero_grad()
            optimizer.scale(loss_of(model, batch) * factor).backward()
            optimizer.step()
            stand_in.zero_grad()
            scaler.scale(weight * factor).backward()
            scaler.step(stand_in)
            scaler.update()
            scales.append((optimizer.scale(torch.ones(())).item(), scaler.get_scale()))
        assert all(ours == theirs for ours, theirs in scales)
        assert_same(weights_of(model), by_hand(adam, BATCHES, WARMUP_RATES))

    @pytest.mark.parametrize("unscale_first", [False, True])
    @pytest.mark.parametrize("window", [1, 2])
    def test_an_outside_scaler_whose_scale_changes_inside_a_window(self, window, unscale_first):
        model, optimizer = built(ADAM + WARMUP, f"gradient_accumulation_steps: {window}")
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=1)
        for batch, factor in self.batches():
            for index, micro in enumerate(batch.chunk(window)):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, micro) * (1 if index else factor)).backward()
                if unscale_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
        assert_same(weights_of(model), by_hand(adam, BATCHES, WARMUP_RATES))

    def test_a_loop_that_forgets_to_scale_or_scales_twice_is_stopped(self):
        model, optimizer = built(ADAM, "grad_scaler {}")
        loss_of(model, BATCHES[0]).backward()
        with pytest.raises(RuntimeError, match=r"optimizer\.scale\(loss\)"):
            optimizer.step()
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(optimizer.scale(loss_of(model, BATCHES[0]))).backward()
        with pytest.raises(RuntimeError, match="keep one"):
            scaler.step(optimizer)
        assert_same(weights_of(model), weights_of(make_model()), 0)


def test_the_average_equals_torchs_and_is_swapped_in_and_out():
    model, optimizer = built(ADAM + "ema { decay: 0.7 }", "gradient_accumulation_steps: 2")
    reference = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.7)
    )
    for batch in BATCHES:
        weights = train(model, optimizer, batch.chunk(2))
        reference.update_parameters(model)
    with pytest.raises(RuntimeError, match="train the averages"), optimizer.averaged_weights():
        assert_same(weights_of(model), weights_of(reference))
        optimizer.step()
    assert_same(weights_of(model), weights, 0)


def test_only_end_epoch_moves_a_by_epoch_schedule():
    config = tzopt.loads(
        f"dense_optimizer {{ {ADAM} linear_decay_learning_rate {{ by_epoch: t }} }} num_epochs: 2"
    )
    optimizer = tzopt.build(config, model := make_model(), num_steps=4)
    with pytest.warns(tzopt.ConfigWarning, match="end_epoch"):
        optimizer.scheduler.step()
    train(model, optimizer, BATCHES[:2])
    optimizer.end_epoch()
    assert_same(
        train(model, optimizer, BATCHES[2:]), by_hand(adam, BATCHES, [0.1, 0.1, 0.05, 0.05])
    )


def test_a_write_to_a_scheduled_rate_is_overruled_with_one_warning():
    model, optimizer = built(ADAM + WARMUP)
    with pytest.warns(tzopt.ConfigWarning, match="overrules") as caught:
        for batch in BATCHES:
            optimizer.param_groups[0]["lr"] = 9
            train(model, optimizer, [batch])
    assert len([w for w in caught if w.category is tzopt.ConfigWarning]) == 1
    assert_same(weights_of(model), by_hand(adam, BATCHES, WARMUP_RATES))


def test_the_users_own_scheduler_works_where_there_is_no_schedule():
    model, optimizer = built(ADAM)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for batch in BATCHES:
        train(model, optimizer, [batch])
        scheduler.step()
    assert_same(weights_of(model), by_hand(adam, BATCHES, [0.1, 0.1, 0.05, 0.05]))


def test_a_copy_of_the_pair_trains_on_its_own():
    original = built(ADAM + WARMUP)
    train(*original, BATCHES[:2])
    assert_same(train(*copy.deepcopy(original), BATCHES[2:]), by_hand(adam, BATCHES, WARMUP_RATES))
    assert original[1].updates == 2


def test_state_follows_a_model_that_a_host_moves():
    model, optimizer = built("adam_optimizer { lr: 1 fused: false }", "on_nonfinite: APPLY")
    for parameter in model.parameters():  # as `model.to` does for a GPU, which is not here
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert all(entry["exp_avg"].is_meta for entry in optimizer.state.values())


@pytest.mark.parametrize(
    "convert", [lambda m: m.double(), lambda m: m.to(memory_format=torch.channels_last)]
)
def test_state_follows_a_model_that_is_converted_after_the_build(convert):
    def two_updates(make_optimizer):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2)
        optimizer = make_optimizer(model)
        convert(model)
        for batch in torch.randn(2, 3, 4, 4, dtype=model.weight.dtype):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
        return model.weight, optimizer.state[model.weight]["exp_avg"]

    config = tzopt.loads(f"dense_optimizer {{ {ADAM} }}")
    assert_same(two_updates(lambda model: tzopt.build(config, model)), two_updates(adam))


def test_a_norm_too_large_for_a_half_still_clips():
    model = nn.Linear(250_000, 1, bias=False, dtype=torch.float16)
    model.weight.data.zero_()
    model.weight.grad = torch.full_like(model.weight, 300)
    text = "dense_optimizer { sgd_optimizer { lr: 1 } half_precision: NATIVE }"
    clip = 'grad_clipping { clipping_type: "norm" max_gradient: 500 }'
    tzopt.build(tzopt.loads(text + clip), model).step()
    assert_same(model.weight, torch.full_like(model.weight, -1), 1e-2)


@pytest.mark.parametrize(
    ("fields", "words"), [("", "rate of `dense` is 0"), ("by_epoch: true", "still in epoch 0")]
)
def test_a_run_that_outlasts_its_schedule_is_reported(fields, words):
    run = "num_steps: 4 num_epochs: 1"
    model, optimizer = built(f"{ADAM} linear_decay_learning_rate {{ {fields} }}", run)
    train(model, optimizer, BATCHES)
    with pytest.warns(tzopt.ConfigWarning, match=words):
        train(model, optimizer, BATCHES[:1])


def test_a_run_that_outlasts_its_epochs_is_reported():
    schedule = "linear_decay_learning_rate { by_epoch: true }"
    model, optimizer = built(f"{ADAM} {schedule}", "num_epochs: 2")
    for _ in range(2):
        train(model, optimizer, BATCHES)
        optimizer.end_epoch()
    with pytest.warns(tzopt.ConfigWarning, match="(?s)is 0.*raise `num_epochs`"):
        train(model, optimizer, BATCHES[:1])


def test_a_by_epoch_rate_of_0_past_num_steps_is_reported():
    schedule = "linear_decay_learning_rate { by_epoch: true decay_size: 1 }"
    model, optimizer = built(f"{ADAM} {schedule}", f"num_steps: {len(BATCHES)}")
    with pytest.warns(tzopt.ConfigWarning, match="still in epoch 0"):
        train(model, optimizer, BATCHES)
    optimizer.end_epoch()
    with pytest.warns(tzopt.ConfigWarning, match="rate of `dense` is 0"):
        train(model, optimizer, BATCHES[:1])
