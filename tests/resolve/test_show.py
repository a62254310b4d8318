"""`show` is the record of a run: it loads again, and nothing about the run has changed."""

import json
import random
import warnings

import pytest
import torch

import tzopt
from tzopt.cli import main
from tzopt.diagnostics import Source
from tzopt.resolve.messages import as_text
from tzopt.resolve.read import read
from tzopt.syntax import schema

STRINGS = {
    "library": ["timm"],
    "regex_pattern": ["enc\\..*", '[a"]+', "名前.*", "x\x1b\x9b\u202e\xa0“y”", "a#b\n'"],
    "module": ["head", "body.0"],
    "table": ["user", "item"],
    "also": ["pos.*"],
    "allow": ["above-lr", "no-effect"],
    "layers": ["blocks"],
    "metric": ["auc"],
    "module_type": ["Linear"],
    "setting": ["lr_scale", "weight_decay", "decay"],
    "type": ["Adamax"],
    "params": ["", "eps=1e-6"],
    "clipping_type": ["none", "Norm", "value"],
}
LISTS = {
    "row_blocks": [2, 1],
    "boundaries": [2, 5],
    "schedule_sizes": [2, 5],
    "factors": [0.5, 0.1],
}


def diagnose(text):
    config, _, report = read(Source("<test>", text))
    found = report.diagnostics
    return config, {(d.severity, d.code, d.message) for d in found if d.code != "hidden-rule"}


def fill_at_random(message, rng):
    for oneof in message.DESCRIPTOR.oneofs:
        if rng.random() < (0.9 if message.DESCRIPTOR.name.startswith(("Dense", "Sparse")) else 0.4):
            field = rng.choice([f for f in oneof.fields if f.name != "custom_learning_rate"])
            getattr(message, field.name).SetInParent()
            fill_at_random(getattr(message, field.name), rng)
    for field in message.DESCRIPTOR.fields:
        is_likely = field.name.endswith(("optimizer", "optimizers", "regex_pattern", "factors"))
        chance = 1 if schema.limits_of(field).needed else 0.55 if is_likely else 0.25
        if not field.containing_oneof and field.name != "extends" and rng.random() < chance:
            set_at_random(message, field, rng)


def set_at_random(message, field, rng):
    held = getattr(message, field.name)
    if field.name == "phases":
        for is_last in (False, True):
            fill_at_random(phase := held.add(), rng)
            phase.ClearField("size") if is_last else setattr(phase, "size", 5)
    elif field.message_type:
        inner = held.add() if schema.is_repeated(field) else held
        inner.SetInParent()
        fill_at_random(inner, rng)
    elif field.name in STRINGS:
        text = rng.choice(STRINGS[field.name])
        held.append(text) if schema.is_repeated(field) else setattr(message, field.name, text)
    elif schema.is_repeated(field):
        held.extend(LISTS.get(field.name) or [0.3, 0.2, 0.1][: 2 + hasattr(message, "factors")])
    else:
        values = {field.TYPE_DOUBLE: [0, 0.1 + 0.2, 1e-7, 0.5], field.TYPE_UINT32: [4, 7, 20]}
        values[field.TYPE_UINT64] = [1, 3, 20]
        setattr(message, field.name, rng.choice(values.get(field.type, [0, 1])))


def generated_configs(count):
    rng = random.Random(0)
    while count:
        fill_at_random(config := tzopt.TrainConfig(), rng)
        config, found = diagnose(as_text(config))
        if all(severity == "warning" for severity, *_ in found):
            count -= 1
            yield config, found


def plan_of(config):
    copy = tzopt.TrainConfig(num_steps=60, num_epochs=9)
    copy.MergeFrom(config)
    return read(Source("<test>", as_text(copy))).recipe


def test_output_loads_again_as_the_same_run_with_no_new_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for config, warned in generated_configs(100):
            text = tzopt.show(config)
            for format in ("text", "json"):
                shown = tzopt.show(config, format)
                again, found = diagnose(shown)
                assert found <= warned, text
                assert plan_of(again) == plan_of(config), text
                assert (tzopt.show(again, format), tzopt.show(again)) == (shown, text)
                assert shown.replace("\n", "").isprintable()


def test_defaults_and_overrides_are_written_out(tmp_path, capsys):
    path = tmp_path / "pipeline.config"
    path.write_text("model_dir: 'x' train_config { dense_optimizer { adam_optimizer {} ema {} } }")
    override = "dense_optimizer.adam_optimizer.beta2=0.9"
    assert main(["show", str(path), "--format", "json", "--set", override]) == 0
    out, err = capsys.readouterr()
    dense = json.loads(out)["dense_optimizer"]
    assert dense["adam_optimizer"] == {
        "lr": 0.002,
        "beta1": 0.9,
        "beta2": 0.9,
        "weight_decay": 0,
        "eps": 1e-8,
        "amsgrad": False,
        "eps_style": "TORCH",
    }
    assert dense["ema"] == {
        "decay": 0.999,
        "buffers": False,
        "start": "FIRST_UPDATE",
        "ramp": "NONE",
    }
    assert err.startswith(f"{path}:1:") and err.count("warning[default-lr]") == 1
    assert "ConfigWarning" not in err


PIECEWISE = "piecewise_constant_learning_rate { boundaries: 1 learning_rates: [0.2, 0.1] }"


@pytest.mark.parametrize(
    ("block", "left_out"),
    [
        ("adam_optimizer { lr: 0.1 }", "fused"),
        ("adafactor_optimizer { lr: 0.1 }", "eps2"),
        ("adafactor_optimizer { lr: 0.1 }", "beta1"),
        ("adafactor_optimizer { relative_step: true }", "lr:"),
        (f"sgd_optimizer {{ }} {PIECEWISE}", "lr:"),
        ("sgd_optimizer { lr: 0.1 } cosine_annealing_learning_rate { }", "T_max"),
        ("sgd_optimizer { lr: 0.1 } part_optimizers { module: 'a' frozen: true }", "lr_scale"),
    ],
)
def test_a_field_whose_presence_means_something_stays_out(block, left_out):
    assert left_out not in tzopt.show(tzopt.loads(f"dense_optimizer {{ {block} }}"))


def test_the_default_lr_is_written_where_only_a_rule_uses_it():
    rule = "part_optimizers { module: 'a' constant_learning_rate { } }"
    with pytest.warns(tzopt.ConfigWarning, match="default-lr"):
        config = tzopt.loads(f"dense_optimizer {{ sgd_optimizer {{ }} {PIECEWISE} {rule} }}")
    assert tzopt.loads(tzopt.show(config)).dense_optimizer.sgd_optimizer.HasField("lr")


def test_an_empty_constant_schedule_still_reports_by_epoch():
    config = tzopt.loads("dense_optimizer { sgd_optimizer { lr: 1 } constant_learning_rate { } }")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    assert tzopt.create_scheduler(
        optimizer, tzopt.loads(tzopt.show(config)).dense_optimizer
    ).by_epoch


def test_an_infinite_norm_survives_json():
    config = tzopt.loads(
        "dense_optimizer { sgd_optimizer { lr: 1 } }"
        "grad_clipping { clipping_type: 'norm' norm_type: inf }"
    )
    assert tzopt.loads(tzopt.show(config, "json")).grad_clipping.norm_type == float("inf")


def test_bad_input_is_refused(tmp_path, capsys):
    assert main(["show", str(tmp_path / "absent.config")]) == 1
    out, err = capsys.readouterr()
    assert not out and "error[unreadable]" in err
    with pytest.raises(tzopt.ConfigError, match="empty"):
        tzopt.show(tzopt.TrainConfig())
    with pytest.raises(ValueError, match="yaml"):
        tzopt.show(tzopt.TrainConfig(), "yaml")


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_count_of_64_bits_keeps_every_digit(form, tmp_path, capsys):
    (path := tmp_path / "a.config").write_text(f"""schedule_unit: TOKENS num_tokens: {2**64 - 1}
        dense_optimizer {{ sgd_optimizer {{ lr: 1 }} constant_learning_rate {{
            warmup_size: {2**53 + 1} }} }}""")
    assert main(["show", str(path), "--format", form]) == 0
    config = tzopt.loads(capsys.readouterr().out)
    assert config.num_tokens == 2**64 - 1
    assert config.dense_optimizer.constant_learning_rate.warmup_size == 2**53 + 1
