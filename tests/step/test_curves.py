"""Settings that vary, plateaus and ramps: on the weights, beside torch, and across a resume."""

import copy
import math
import random

import dense
import pytest
import recommender
import torch
from dense import assert_same, build, by_hand, make_model, ones, push

import tzopt

BATCHES = dense.make_batches(8)
SGD = "sgd_optimizer { lr: 1 momentum: 0 }"


def rates(inside, rest="", count=8):
    """As SGD's steps show them."""
    optimizer, seen = build(f"{SGD} {inside}", model := ones(1, dtype=torch.float64), rest), []
    for _ in range(count):
        before = model.w.item()
        push(optimizer, model.w, 1.0)
        seen.append(before - model.w.item())
    return pytest.approx(seen)


def test_one_cycle_is_torchs_with_its_momentum():
    def one_cycle(model):
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 8, pct_start=0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.last_epoch < 7 and scheduler.step())
        return optimizer

    up, down = "size: 3 shape: COSINE", "size: 4 shape: COSINE"
    text = f"""adamw_optimizer {{ lr: 0.1 beta1: 0.95 }}
        segmented_learning_rate {{ start_factor: 0.04 segments {{ to_factor: 1 {up} }}
                                   segments {{ to_factor: 4e-6 {down} }} }}
        vary {{ setting: "beta1" segments {{ to: 0.85 {up} }} segments {{ to: 0.95 {down} }} }}"""
    optimizer = build(text, model := make_model())
    assert_same(dense.train(model, optimizer, BATCHES), by_hand(one_cycle, BATCHES))
    assert optimizer.metrics()["beta1/dense"] == 0.95


def test_each_shape_a_hold_and_what_is_left_of_the_run():
    text = """segmented_learning_rate { start: 0 segments { to: 4 size: 2 shape: SQRT } segments {}
              segments { to: 1 ratio: 0.25 shape: EXPONENTIAL } segments { to: 3 size: 0 }
              segments { to: 0 size: 2 } }"""
    assert rates(text, "num_steps: 8") == [0, 4 * 0.5**0.5, 4, 4, 4, 2, 3, 1.5]


def test_first_step_shifts_its_schedule_and_not_a_curve_beside_it():
    warmup = "constant_learning_rate { warmup_size: 4 } first_step: 1"
    halved = 'vary { setting: "lr_scale" segments { to: 0.5 size: 1 } }'
    assert rates(f"{warmup} {halved}", count=5) == [0.25, 0.25, 0.375, 0.5, 0.5]


def test_who_inherits_a_curve():
    text = """adamw_optimizer { lr: 1 weight_decay: 0 } no_decay {}
        vary { setting: "weight_decay" segments { to: 0.5 size: 1 } }
        vary { setting: "lr_scale" segments { to: 0.5 size: 1 } }
        part_optimizers { module: "encoder" weight_decay: 0.1 lr_scale: 3 }
        part_optimizers { module: "norm" sgd_optimizer { lr: 1 } constant_learning_rate {} }"""
    optimizer = build(text, make_model())
    optimizer.step()
    assert {g["name"]: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups} == {
        "dense": (0.5, 0.5),
        "dense (no decay)": (0.5, 0),
        "dense/encoder": (1.5, 0.1),
        "dense/encoder (no decay)": (1.5, 0),
        "dense/norm": (1, 0),
    }


def test_a_plugins_option_varies_from_its_classs_default():
    plugin = (
        'custom_optimizer {{ type: "Adamax" lr: 0.1 }} vary {{ setting: "{}" segments {{ {} }} }}'
    )
    optimizer = build(plugin.format("beta2", "to_factor: 0.5 size: 1"), make_model())
    optimizer.step()
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.4995)
    with pytest.raises(tzopt.ConfigError, match="has no number `momentum`"):
        build(plugin.format("momentum", "to: 0.5 size: 1"), make_model())


@pytest.mark.parametrize(
    ("curve", "update"),
    [('setting: "lr_scale"', "IN_BACKWARD"), ('setting: "eps" start: 1', "AT_STEP")],
)
def test_a_table_is_at_step_only_where_its_kernel_cannot_follow(one_rank, curve, update):
    sparse = f"{recommender.SPARSE['adagrad']} vary {{ {curve} segments {{ to: 0.1 size: 2 }} }}"
    text, batches = recommender.config_text(sparse), recommender.make_batches(3)
    config = tzopt.loads(text)
    optimizer = tzopt.build(config, model := recommender.make_model(config, "table_wise"))
    recommender.train(model, optimizer, batches)
    assert optimizer.plan.assignments[0].update == update
    assert_same(recommender.weights_of(model), recommender.trained(text, "plain", batches))


@pytest.mark.parametrize("seed", range(12))
def test_a_plateau_is_torchs_and_resumes(seed):
    rng = random.Random(seed)
    mode, relative = rng.choice(["min", "max"]), rng.choice(["rel", "abs"])
    patience, cooldown = rng.randrange(3), rng.randrange(3)
    plain = torch.optim.SGD([torch.zeros(1)], 1)
    torchs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        plain, mode, 0.5, patience, 0.1, relative, cooldown, 0.02
    )
    text = f"""{SGD} plateau_learning_rate {{ mode: {mode.upper()} factor: 0.5 threshold: 0.1
        threshold_mode: {"RELATIVE" if relative == "rel" else "ABSOLUTE"} patience: {patience}
        cooldown: {cooldown} min_learning_rate: 0.02 }}"""
    optimizer = build(text, ones(1))
    for _ in range(30):
        torchs.step(metric := rng.choice([rng.gauss(0, 2), rng.gauss(0, 2), math.nan]))
        optimizer.report(metric)
        saved, optimizer = optimizer.state_dict(), build(text, ones(1))
        optimizer.load_state_dict(saved)
        assert optimizer.learning_rates()["dense"] == plain.param_groups[0]["lr"]
    optimizer.load_state_dict(saved, restart_schedules=True)
    assert optimizer.learning_rates()["dense"] == 1


def test_reports_in_a_warmup_or_another_phase_are_dropped():
    plateau = "plateau_learning_rate { patience: 0 factor: 0.5 warmup_size: 2 }"
    text = f"{SGD} joined_learning_rate {{ phases {{ size: 2 }} phases {{ {plateau} }} }}"
    optimizer, seen = build(text, ones(1)), []
    for _ in range(6):
        optimizer.step()
        optimizer.report(1.0)
        seen.append(optimizer.learning_rates()["dense"])
    assert seen == [1, 0, 0.5, 1, 0.5, 0.25]


def rate_after_reports():
    model = dense.wrap(make_model(), "ddp")
    optimizer = build(f"{SGD} plateau_learning_rate {{ patience: 0 }}", model)
    for metric in [[2, 1], [2, 4]][dense.rank_and_size()[0]]:
        optimizer.report(metric)
    return optimizer.learning_rates()["dense"]


def test_ranks_cut_together_by_their_mean(two_ranks):
    assert two_ranks(rate_after_reports) == [0.1, 0.1]


def test_a_plateau_without_reports_and_a_report_without_a_plateau_are_told():
    optimizer = build(f"{SGD} plateau_learning_rate {{}}", model := ones(1), "num_steps: 4")
    with pytest.warns(tzopt.ConfigWarning, match="nothing has been reported"):
        push(optimizer, model.w, 1.0, 4)
    with pytest.warns(tzopt.ConfigWarning, match="`report` does nothing"):
        build(SGD, model).report(1)


RAMPS = {
    "start: INITIAL_WEIGHTS": lambda k: 0.8,
    "ramp: POWER ramp_size: 2": lambda k: min(0.8, 1 - (1 + (k - 1) / 2) ** (-2 / 3)),
    "ramp: RATIO start: INITIAL_WEIGHTS": lambda k: min(0.8, (1 + k) / (10 + k)),
    "ramp: EXPONENTIAL ramp_size: 3": lambda k: 0.8 * (1 - math.exp(-k / 3)) * (k > 1),
    "ramp: DEBIASED": lambda k: 0.8 * (1 - 0.8 ** (k - 1)) / (1 - 0.8**k),
    'vary { setting: "decay" segments { to: 0.4 size: 8 } }': lambda k: (0.85 - k / 20) * (k > 1),
}


@pytest.mark.parametrize("fields", RAMPS)
def test_an_average_follows_its_ramp_across_a_resume(fields):
    text, model, expected = f"{SGD} ema {{ decay: 0.8 {fields} }}", ones(1), 5.0
    optimizer = build(text, model)
    model.w.data.fill_(5)  # as when weights are loaded after the build
    for k in range(1, 7):
        push(optimizer, model.w, 1.0)
        expected += (1 - RAMPS[fields](k)) * (5 - k - expected)
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), build(text, model)
        optimizer.load_state_dict(saved, restart_schedules="ramp" in fields)
    with optimizer.averaged_weights():
        assert model.w.item() == pytest.approx(expected, abs=1e-5)
