"""Large configs: what would take long is refused, and the rest takes a bounded number of points."""

import csv
import json
from pathlib import Path

import pytest

import tzopt
from tzopt.cli import main
from tzopt.cli.chart import Line
from tzopt.plan.trace import RateTrace
from tzopt.resolve.read import read

SGD = "sgd_optimizer { lr: 1 }"
RESTARTS = "cosine_annealing_warm_restarts_learning_rate { T_0: 7 }"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(block, rules, each=lambda index: f"lr_scale: {1 / (index + 2)}"):
    parts = "".join(f'part_optimizers {{ module: "m{i}" {each(i)} }}\n' for i in range(rules))
    Path("a.config").write_text(f"num_steps: 100000 dense_optimizer {{ {block}\n{parts} }}")
    return "a.config"


def sawtooth(teeth):
    return "segments { to_factor: 0.5 size: 2 } segments { to_factor: 1 size: 2 } " * teeth


TOO_LARGE = {
    "segments": ("check", f"{SGD} segmented_learning_rate {{ {sawtooth(150)} }}", 500, "inherit"),
    "vary": ("show", f"{SGD} vary {{ setting: 'lr_scale' {sawtooth(150)} }}", 500, "inherit"),
    "params": (
        "check",
        f"custom_optimizer {{ type: 'SGD' lr: 1 params: 'a=[{'1,' * 4000}]' }}",
        60,
        "inherit",
    ),
    "blocks": ("check", f"{SGD} segmented_learning_rate {{ {'segments{}' * 20_000} }}", 0, "block"),
    "turns": ("explain", f"{SGD} segmented_learning_rate {{ {sawtooth(150)} }}", 170, "turns"),
    "lines": ("plot", SGD, 100, "`-o rates.csv`"),
}


@pytest.mark.parametrize(("command", "block", "rules", "said"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_would_take_long_is_refused(command, block, rules, said, capsys):
    assert main([command, write(block, rules)]) == 1
    assert said in "".join(capsys.readouterr())


def test_rules_in_json_are_counted_too():
    schedule = {"boundaries": list(range(1, 501)), "factors": [1] * 500}
    block = {"sgdOptimizer": {"lr": 1}, "piecewiseConstantLearningRate": schedule}
    block["partOptimizers"] = [{"module": [f"m{i}"], "lr": 0.5} for i in range(500)]
    Path("a.json").write_text(json.dumps({"denseOptimizer": block}))
    assert [found.code for found in tzopt.check("a.json")] == ["too-large"]


def test_a_training_run_still_opens_such_a_config():
    plugin = f"custom_optimizer {{ type: 'SGD' lr: 1 params: 'a=\"{'x' * 8000}\"' }}"
    assert [found.code for found in tzopt.check(write(plugin, 60))] == ["too-large"]
    assert len(tzopt.load("a.config").dense_optimizer.part_optimizers) == 60


def test_a_chart_with_too_many_axes_is_refused(capsys):
    assert main(["plot", write(SGD, 16, lambda i: f"lr_scale: 1e-{2 * i + 2}")]) == 1
    assert "17 sets of axes" in capsys.readouterr().err


def test_many_rules_share_a_bounded_number_of_rows():
    assert main(["plot", write(f"{SGD} {RESTARTS}", 200), "-o", "a.csv"]) == 0
    with open("a.csv", newline="") as file:
        _, *rows = csv.reader(file)
    assert len({row[1] for row in rows}) == 201 and len(rows) < 160_000


def test_a_thinned_line_keeps_its_extremes_and_their_order():
    recipe = read(write(f"{SGD} segmented_learning_rate {{ {sawtooth(500)} }}", 29)).recipe
    steps, rates = Line("", RateTrace.of(recipe.rules[-1], recipe), 0).points(2000)
    assert len(steps) < 410 and steps == sorted(steps) and (steps[0], steps[-1]) == (0, 2000)
    for start in range(0, len(rates) - 5, 5):
        assert {0.5, 1} <= set(rates[start : start + 5])
