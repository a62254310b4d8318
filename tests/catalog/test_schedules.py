"""Curves against torch, transformers and optax, through both `create_scheduler` and `build`."""

import io
import json
import math
from pathlib import Path

import pytest
import torch
import transformers.optimization as hf
from torch.optim import lr_scheduler as torch_lr

import tzopt
from tzopt import lr_scheduler

OPTAX = json.loads((Path(__file__).parents[1] / "data/optax.json").read_text())


def sgd(*rates):
    return torch.optim.SGD([{"params": torch.zeros(1), "lr": lr} for lr in rates or [0.1]], lr=0.1)


def rates_of(scheduler, count):
    rates = []
    for _ in range(count):
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def text(schedule, lr=0.1):
    return f"dense_optimizer {{ sgd_optimizer {{ lr: {lr} momentum: 0 }} {schedule} }}"


def assert_rates(config_text, wanted, num_steps=None):
    """With a gradient of 1, each update moves the weight by its rate."""
    config = tzopt.loads(config_text, ["dense_optimizer.sgd_optimizer.momentum=0"])
    dense = config.dense_optimizer
    scheduler = tzopt.create_scheduler(sgd(dense.sgd_optimizer.lr), dense, num_steps)
    assert rates_of(scheduler, len(wanted)) == pytest.approx(wanted, rel=1e-9, abs=1e-15)
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    optimizer, moves = tzopt.build(config, model, num_steps), []
    for _ in wanted:
        model.weight.data.zero_()
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        moves.append(-model.weight.item())
    assert moves == pytest.approx(wanted, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (
            "constant_learning_rate { warmup_size: 4 }",
            lambda o: hf.get_constant_schedule_with_warmup(o, 4),
        ),
        (
            "linear_decay_learning_rate { warmup_ratio: 0.11 }",
            lambda o: hf.get_linear_schedule_with_warmup(o, 3.3, 30),
        ),
        (
            "cosine_annealing_learning_rate { warmup_size: 4 }",
            lambda o: hf.get_cosine_schedule_with_warmup(o, 4, 30),
        ),
        (
            "inverse_sqrt_learning_rate { warmup_size: 4 }",
            lambda o: hf.get_inverse_sqrt_schedule(o, 4),
        ),
        (
            "polynomial_decay_learning_rate { warmup_size: 4 power: 3 min_learning_rate: 0.01 }",
            lambda o: hf.get_polynomial_decay_schedule_with_warmup(o, 4, 30, 0.01, 3),
        ),
        (
            "linear_decay_learning_rate { warmup_size: 4 hold_size: 6 }",
            lambda o: hf.get_wsd_schedule(o, 4, 20, num_stable_steps=6, decay_type="linear"),
        ),
        (
            "cosine_annealing_warm_restarts_learning_rate "
            "{ T_0: 2 T_mult: 3 min_learning_rate: 0.01 }",
            lambda o: torch_lr.CosineAnnealingWarmRestarts(o, 2, 3, 0.01),
        ),
        (
            "exponential_decay_learning_rate { decay_size: 7 decay_factor: 0.5 }",
            lambda o: torch_lr.StepLR(o, 7, 0.5),
        ),
        (
            "manual_step_learning_rate { schedule_sizes: [4, 9] learning_rates: [0.05, 0.025] }",
            lambda o: torch_lr.MultiStepLR(o, [5, 10], 0.5),
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_curves_equal_those_of_torch_and_transformers(schedule, reference):
    assert_rates(text(schedule), rates_of(reference(sgd()), 30), num_steps=30)


@pytest.mark.filterwarnings("ignore::tzopt.ConfigWarning")
@pytest.mark.parametrize("case", OPTAX["schedules"], ids=range(len(OPTAX["schedules"])))
def test_curves_equal_those_of_optax(case):
    assert_rates(case["config"], case["rates"])


def test_a_manual_warmup_goes_from_lr_to_the_first_rate():
    schedule = "manual_step_learning_rate { schedule_sizes: 2 learning_rates: 0.3 warmup: true }"
    assert_rates(text(schedule), [0.1, 0.2, 0.3, 0.3])


def test_a_phase_is_a_run_of_its_own():
    schedule = """joined_learning_rate {
        phases { size: 4 linear_decay_learning_rate { warmup_ratio: 0.5 } }
        phases { lr: 0.4 linear_decay_learning_rate {} } }"""
    assert_rates(text(schedule), [0, 0.05, 0.1, 0.05, 0.4, 0.3, 0.2, 0.1], num_steps=8)


def test_a_rate_of_zero_stays_zero():
    with pytest.warns(tzopt.ConfigWarning, match="stays 0"):
        assert_rates(
            text("cosine_annealing_learning_rate { T_max: 2 min_learning_rate: 1 }", 0), [0] * 4
        )
    scheduler = lr_scheduler.ManualStepLR(sgd(0.0, 0.1), [0], [0.5])
    scheduler.optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0, 0.5]


def test_a_restart_falls_on_its_step_however_late():
    scheduler = lr_scheduler.CosineAnnealingWarmRestartsLR(sgd(), 1, 10)
    scheduler.set_step(111_111_111)
    assert scheduler.get_last_lr() == [0.1]


def test_a_left_out_span_needs_the_length_of_the_run():
    dense = tzopt.loads(text("cosine_annealing_learning_rate {}")).dense_optimizer
    with pytest.raises(tzopt.ConfigError, match=r"`T_max`.*`num_steps`"):
        tzopt.create_scheduler(sgd(), dense)


def test_classes_take_torcheasyrecs_arguments_by_position_and_ours_by_keyword():
    scheduler = lr_scheduler.ExponentialDecayLR(
        sgd(), 2, 0.25, False, 0.02, 1, 0.03, True, hold_size=1
    )
    assert scheduler.by_epoch
    assert rates_of(scheduler, 5) == pytest.approx([0.02, 0.1, 0.1, 0.05, 0.03])
    assert lr_scheduler.ConstantLR(sgd()).by_epoch
    assert not lr_scheduler.ConstantLR(sgd(), warmup_size=3).by_epoch
    with pytest.raises(TypeError):
        lr_scheduler.LinearDecayLR(sgd(), 10)
    with pytest.raises(tzopt.ConfigError, match="above 0"):
        lr_scheduler.CosineAnnealingLR(sgd(), 0)


def test_a_scheduler_resumes_from_plain_values():
    first, second = (lr_scheduler.CosineAnnealingLR(sgd(), 10) for _ in range(2))
    rates_of(first, 5)
    torch.save(first.state_dict(), saved := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert rates_of(second, 1) == pytest.approx([0.05])


class RampLR(tzopt.BaseLR):
    def __init__(self, optimizer, period, by_epoch=False):
        self.period = period
        super().__init__(optimizer, by_epoch)

    def _get_lr(self):
        return [lr * ((self._step_count - 1) % self.period + 1) for lr in self.base_lrs]


def test_a_plugin_is_driven_by_the_clock_even_inside_a_phase():
    saw = 'custom_learning_rate { type: "RampLR" params: "period=2" }'
    assert_rates(text(saw), [0.1, 0.2, 0.1, 0.2])
    joined = f"joined_learning_rate {{ phases {{ size: 1 }} phases {{ lr: 1 {saw} }} }}"
    assert_rates(text(joined), [0.1, 1, 2, 1])


def test_a_plugin_with_wrong_params_or_a_taken_name_is_refused():
    config = tzopt.loads(text('custom_learning_rate { type: "RampLR" params: "peroid=2" }'))
    with pytest.raises(tzopt.ConfigError, match="peroid"):
        tzopt.build(config, torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="taken"):
        type("ConstantLR", (tzopt.BaseLR,), {})


def test_a_growing_rate_overflows_to_infinity_without_raising():
    scheduler = lr_scheduler.ExponentialDecayLR(sgd(), 1, 2)
    scheduler.set_step(10_000)
    assert scheduler.get_last_lr() == [math.inf]
