"""A setting that comes from Python is checked like one from a file, and a model's mistakes too."""

import weakref

import pytest
import torch
from dense import assert_same, by_hand, make_batches, make_model, train

import tzopt
from tzopt.resolve import loaded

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
        original = tzopt.loads("dense_optimizer { rmsprop_optimizer {} }")
    twin = tzopt.TrainConfig()
    twin.CopyFrom(original)
    with pytest.warns(tzopt.ConfigWarning, match="default-lr"):
        tzopt.build(twin, make_model())


def test_a_held_config_or_block_keeps_its_file_however_many_are_loaded(tmp_path):
    (path := tmp_path / "a.config").write_text(
        f"dense_optimizer {{ {SGD} enable_state_sharding: true }}"
    )
    config, lone_block = tzopt.load(path), tzopt.load(path).dense_optimizer
    sweep = [tzopt.load(path, [f"num_steps={trial + 1}"]) for trial in range(300)]
    for block in config.dense_optimizer, lone_block, sweep[0].dense_optimizer:
        with pytest.raises(tzopt.ConfigError) as caught:
            tzopt.create_dense_optimizer(block)
        assert [found.path for found in caught.value.diagnostics] == [str(path)]


def test_the_text_of_a_dropped_config_is_let_go():
    text = f"dense_optimizer {{ {SGD} }}"
    section, *_ = loaded.recall(tzopt.loads(text))
    source = weakref.ref(section.span.source)
    del section
    assert any(tzopt.loads(text) and source() is None for _ in range(5000))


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
