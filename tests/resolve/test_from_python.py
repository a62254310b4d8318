"""A setting that comes from Python is checked like one from a file, and a model's mistakes too."""

import pytest
import torch
from dense import assert_same, by_hand, make_batches, make_model, train

import tzopt

BATCHES = make_batches(3)
SGD = "sgd_optimizer { lr: 0.1 momentum: 0 }"


def with_group(inside, **options):
    model, config = make_model(), tzopt.loads(f"num_steps: 10 dense_optimizer {{ {inside} }}")
    return model, tzopt.build(config, model, params=[{"params": model.parameters(), **options}])


def test_a_groups_lr_scale_multiplies_its_curve_once():
    model, optimizer = with_group(f"{SGD} linear_decay_learning_rate {{}}", lr_scale=0.5)
    expected = by_hand(lambda m: torch.optim.SGD(m.parameters()), BATCHES, [0.05, 0.045, 0.04])
    assert_same(train(model, optimizer, BATCHES), expected)
    assert "lr_scale" not in optimizer.param_groups[0]


@pytest.mark.parametrize(
    ("inside", "options", "words"),
    [
        (
            f"{SGD} linear_decay_learning_rate {{ min_learning_rate: 0.01 }}",
            {"lr": 1e-3},
            "above-lr",
        ),
        (f"{SGD} linear_decay_learning_rate {{}}", {"lr": 0}, "stays 0"),
        (SGD, {"lr": 1e4}, r"<params\[0\]>.*unlikely-value"),
        (SGD, {"dampening": 0.5}, "`dampening` does nothing"),
        ("adam_optimizer { lr: 0.1 }", {"betas": (0.9, 1.5)}, "out-of-range.*`beta2`"),
    ],
)
def test_a_group_is_checked_like_a_rule(inside, options, words):
    with pytest.warns(tzopt.ConfigWarning, match=words):
        with_group(inside, **options)


def test_each_config_gets_its_own_warning():
    with pytest.warns(tzopt.ConfigWarning, match="default-lr"):
        loaded = tzopt.loads("dense_optimizer { rmsprop_optimizer {} }")
    twin = tzopt.TrainConfig()
    twin.CopyFrom(loaded)
    with pytest.warns(tzopt.ConfigWarning, match="default-lr"):
        tzopt.build(twin, make_model())


def test_an_edit_after_loading_is_checked():
    config = tzopt.loads(f"dense_optimizer {{ {SGD} }}")
    config.dense_optimizer.sgd_optimizer.nesterov = True
    with pytest.raises(tzopt.ConfigError, match="`nesterov` needs `momentum`"):
        tzopt.build(config, make_model())


def test_the_dispatcher_holds_a_schedule_against_the_run_and_the_real_rate():
    curve = "linear_decay_learning_rate { warmup_size: 50 min_learning_rate: 0.01 }"
    block = tzopt.loads(f"dense_optimizer {{ {SGD} {curve} }}").dense_optimizer
    with pytest.warns(tzopt.ConfigWarning, match="the warmup never ends"):
        tzopt.create_scheduler(torch.optim.SGD(make_model().parameters(), 0.1), block, 20)
    with pytest.warns(tzopt.ConfigWarning, match="above-lr"):
        tzopt.create_scheduler(torch.optim.SGD(make_model().parameters(), 1e-3), block, 200)


@pytest.mark.parametrize(
    ("inside", "code", "text"),
    [
        (f'{SGD} strict_matching: true part_optimizers {{ module: "x" lr: 1 }}', "no-match", '"x"'),
        (f'part_optimizers {{ module: "norm" {SGD} }}', "untrained", "dense_optimizer"),
        (f"{SGD} enable_state_sharding: true", "wrong-order", "true"),
    ],
)
def test_a_mistake_against_the_model_has_a_code_and_a_place(inside, code, text, tmp_path):
    line = f"dense_optimizer {{ {inside} }}"
    (path := tmp_path / "a.config").write_text(f"\n{line}")
    with pytest.raises(tzopt.ConfigError) as caught:
        tzopt.build(tzopt.load(path), make_model())
    (found,) = caught.value.diagnostics
    assert (found.code, found.path, found.line, found.end_line) == (code, str(path), 2, 2)
    assert line[found.column - 1 : found.end_column - 1] == text
