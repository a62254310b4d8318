"""`extends`: each result is held to the flat config that one would write by hand."""

from pathlib import Path

import pytest

import tzopt
from tzopt.cli import main

ADAM = "adam_optimizer { lr: 0.1 }"
COSINE = "cosine_annealing_learning_rate"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


def dense(inside):
    return f"dense_optimizer {{ {inside} }}"


def rule(selector, scale):
    return f"part_optimizers {{ {selector} lr_scale: {scale} }} "


def vary(setting, to):
    return f'vary {{ setting: "{setting}" segments {{ to: {to} size: 5 }} }} '


MERGES = {
    "a value replaces, and a block merges": (
        "adam_optimizer { lr: 0.1 beta1: 0.8 }",
        "adam_optimizer { lr: 0.2 }",
        "adam_optimizer { lr: 0.2 beta1: 0.8 }",
    ),
    "another member of a oneof replaces": (
        "adam_optimizer { lr: 0.1 weight_decay: 0.1 }",
        "sgd_optimizer { lr: 0.2 }",
        "sgd_optimizer { lr: 0.2 }",
    ),
    "a value drops one that it excludes": (
        f"{ADAM} {COSINE} {{ warmup_size: 5 T_max: 9 }}",
        f"{COSINE} {{ warmup_ratio: 0.1 }}",
        f"{ADAM} {COSINE} {{ warmup_ratio: 0.1 T_max: 9 }}",
    ),
    "a switch drops what it excludes, once it is on": (
        "adafactor_optimizer { lr: 0.1 }",
        "adafactor_optimizer { relative_step: true }",
        "adafactor_optimizer { relative_step: true }",
    ),
    "and not while it is off": (
        "adafactor_optimizer { lr: 0.1 }",
        "adafactor_optimizer { relative_step: false }",
        "adafactor_optimizer { lr: 0.1 relative_step: false }",
    ),
    "segments are replaced whole": (
        ADAM + "segmented_learning_rate { start: 0 segments { to_factor: 1 } segments { size: 2 }}",
        "segmented_learning_rate { segments { to_factor: 0.5 } }",
        ADAM + "segmented_learning_rate { start: 0 segments { to_factor: 0.5 } }",
    ),
    "rules come first, and replace those with the same selector": (
        ADAM + rule('module: ["a", "b"]', 2) + rule('module: "c"', 3),
        rule('module: "d"', 4) + rule('module: "b" module: "a"', 5),
        ADAM + rule('module: "d"', 4) + rule('module: ["b", "a"]', 5) + rule('module: "c"', 3),
    ),
    "an empty list drops the rules": (ADAM + rule('module: "a"', 2), "part_optimizers: []", ADAM),
    "vary is replaced by its setting": (
        ADAM + vary("beta1", 0.5) + vary("beta2", 0.9),
        vary("beta2", 0.8),
        ADAM + vary("beta2", 0.8) + vary("beta1", 0.5),
    ),
}


@pytest.mark.parametrize(("base", "own", "flat"), MERGES.values(), ids=MERGES)
def test_merging(base, own, flat):
    write("base.config", dense(base))
    path = write("runs/a.config", f'extends: "../base.config" {dense(own)}')
    assert tzopt.load(path) == tzopt.loads(dense(flat))


def test_a_chain_of_json_text_and_overrides_is_shown_flat(capsys):
    write("base.json", '{"denseOptimizer": {"adamOptimizer": {"lr": 0.1}}, "numSteps": 5}')
    write("b.config", 'extends: "base.json" num_steps: 7 num_epochs: 2')
    write("a.json", '{"extends": "b.config", "num_epochs": 3}')
    assert main(["show", "a.json", "--set", "dense_optimizer.adam_optimizer.beta1=0.5"]) == 0
    flat = dense("adam_optimizer { lr: 0.1 beta1: 0.5 }") + "num_steps: 7 num_epochs: 3"
    assert capsys.readouterr().out == tzopt.show(tzopt.loads(flat))


def test_a_small_file_adds_table_rules_to_a_pipeline():
    block = "sparse_optimizer { adagrad_optimizer { lr: 0.1 } %s }"
    frozen = 'table_optimizers { table: "user" frozen: true }'
    write("p.config", f"model_config {{ }} train_config {{ use_tensorboard: true {block % ''} }}")
    path = write("a.config", f'extends: "p.config" sparse_optimizer {{ {frozen} }}')
    assert tzopt.load(path) == tzopt.loads(block % frozen)


def test_a_linked_file_finds_its_base_beside_its_target():
    write("shared/base.config", dense(ADAM))
    write("shared/a.config", 'extends: "base.config"')
    Path("link.config").symlink_to("shared/a.config")
    assert tzopt.load("link.config") == tzopt.loads(dense(ADAM))


def test_a_mistake_is_shown_in_its_file_with_the_chain():
    write("c.config", "\n\n" + dense("adam_optimizer { lr: -1 }"))
    write("b.config", 'extends: "c.config"')
    (found,) = tzopt.check(write("a.config", 'extends: "b.config"'))
    assert (found.path, found.line, found.code) == ("c.config", 3, "out-of-range")
    assert "a.config extends b.config extends c.config" in found.help


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('extends: "a.config"', "conflict"),
        ('extends: "back.config"', "conflict"),
        ('extends: "absent.config"', "unreadable"),
        ('extends: "."', "unreadable"),
        ('extends: "a\\0b"', "unreadable"),
        ('extends: "base.config" extends: "base.config"', "duplicate"),
        ('extends: ["base.config"]', "bad-value"),
        ("extends: []", "bad-value"),
        ("extends { }", "bad-value"),
    ],
)
def test_a_base_that_cannot_be_used(text, code):
    write("base.config", dense(ADAM))
    write("back.config", 'extends: "./a.config"')
    assert [found.code for found in tzopt.check(write("a.config", text))] == [code]


def test_the_limits_hold_for_a_whole_chain():
    write("1.config", dense(ADAM))
    for number in range(2, 34):
        write(f"{number}.config", f'extends: "{number - 1}.config"')
    assert tzopt.check("32.config") == []
    assert [found.code for found in tzopt.check("33.config")] == ["too-large"]
    padding = "#" * (9 << 20)
    write("1.config", dense(ADAM) + padding)
    write("2.config", 'extends: "1.config"' + padding)
    assert [found.code for found in tzopt.check("2.config")] == ["too-large"]


def test_only_a_file_can_extend():
    base = write("base.config", dense(ADAM))
    for attempt in (
        lambda: tzopt.loads('extends: "base.config"'),
        lambda: tzopt.loads({"extends": "base.config"}),
        lambda: tzopt.load(base, ["extends=base.config"]),
        lambda: tzopt.show(tzopt.TrainConfig(extends="base.config")),
    ):
        with pytest.raises(tzopt.ConfigError, match="only a file can have `extends`"):
            attempt()
