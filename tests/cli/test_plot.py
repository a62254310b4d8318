"""`tzopt plot`: the numbers behind the picture, and what reaches the screen or the file."""

import csv
import math
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import tzopt
from tzopt.cli import main
from tzopt.cli.chart import Line
from tzopt.plan.trace import RateTrace
from tzopt.resolve.read import read

COSINE = "cosine_annealing_learning_rate { warmup_size: 10 }"
STAIRS = "exponential_decay_learning_rate { decay_size: 123456789 decay_factor: 0.5 }"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def write(body, name="a.config", run=""):
    Path(name).write_text(f"dense_optimizer {{ sgd_optimizer {{ lr: 0.1 }} {body} }} {run}")
    return name


def rows(*arguments):
    assert main(["plot", "-o", "out.csv", *arguments]) == 0
    with open("out.csv", newline="") as file:
        return list(csv.DictReader(file))


def rates(*arguments):
    return {int(row["step"]): float(row["lr"]) for row in rows(*arguments)}


def svg_texts(*arguments):
    assert main(["plot", "-o", "out.svg", *arguments]) == 0
    return [text.text for text in ElementTree.parse("out.svg").iterfind(".//{*}text")]


def warm_cosine(t, length):
    return 0.01 * t if t < 10 else 0.05 * (1 + math.cos(math.pi * (t - 10) / (length - 10)))


def test_a_short_run_has_every_update():
    found = rates(write(COSINE, run="gradient_accumulation_steps: 4"), "--steps", "400")
    assert found == pytest.approx({t: warm_cosine(t, 100) for t in range(100)})


def test_a_billion_steps_take_as_few_points_as_a_thousand():
    found = rates(write(COSINE), "--steps", "1e9")
    assert len(found) < 1100 and {0, 9, 10, 10**9 - 1} <= found.keys()
    assert found == pytest.approx({t: warm_cosine(t, 10**9) for t in found})


def test_millions_of_restarts_take_a_bounded_number_of_points():
    restarts = "cosine_annealing_warm_restarts_learning_rate { T_0: 7 }"
    assert len(rates(write(restarts), "--steps", "1e9")) < 6000


def test_each_jump_is_upright_and_on_its_very_step():
    recipe = read(write(STAIRS), [f"num_steps={10**9}"]).recipe
    trace = RateTrace.of(recipe.rules[0], recipe)
    points = list(zip(*Line("", trace, 0).points(10**9), strict=True))
    for drops in range(1, 8):
        at_jump = [rate for step, rate in points if step == drops * 123456789]
        assert at_jump == pytest.approx([0.1 / 2 ** (drops - 1), 0.1 / 2**drops])


def test_epochs_frozen_rules_and_several_files():
    rules = """
        part_optimizers { module: "a" frozen: true }
        part_optimizers { module: "b" linear_decay_learning_rate { by_epoch: true } }"""
    found = rows(write(rules), write(COSINE, "b.config"), "--steps", "20", "--epochs", "4")

    def of(file, rule):
        return [
            (r["unit"], float(r["lr"])) for r in found if (r["file"], r["rule"]) == (file, rule)
        ]

    assert of("a.config", "dense/a") == [("update", 0)] * 20
    assert of("a.config", "dense/b") == [("epoch", pytest.approx(n / 40)) for n in (4, 3, 2, 1)]
    assert of("a.config", "dense") == [("update", 0.1)] * 20
    assert of("b.config", "dense")[5] == ("update", pytest.approx(0.05))


def test_a_constant_rate_joins_the_axis_of_epochs():
    rule = "part_optimizers { module: 'b' linear_decay_learning_rate { by_epoch: true } }"
    found = rows(write(rule, run="num_epochs: 3"))
    assert [(row["unit"], row["step"]) for row in found] == [("epoch", t) for t in "012"] * 2


def test_a_short_warmup_gets_a_close_up_and_a_long_one_none(capsys):
    assert main(["plot", write(COSINE), "--steps", "1e9"]) == 0
    out = capsys.readouterr().out
    assert "the first 20 updates" in out and "dense: first 0, peak 0.1," in out
    assert "\x1b" not in out
    assert "the first 20 updates" in svg_texts("a.config", "--steps", "1e9")
    assert main(["plot", "a.config", "--steps", "100"]) == 0
    assert "the first" not in capsys.readouterr().out


def test_a_much_smaller_rate_gets_axes_of_its_own(capsys):
    assert main(["plot", write("part_optimizers { module: 'a' lr: 1e-5 }"), "--steps", "9"]) == 0
    assert capsys.readouterr().out.count("┌") == 2


def test_an_unknown_length_is_asked_for_or_guessed_aloud(capsys):
    assert main(["plot", write(COSINE)]) == 1
    assert "pass `--steps N`" in capsys.readouterr().err
    assert max(rates(write("constant_learning_rate { warmup_size: 5000 }"))) == 9999
    assert "shows 10,000 updates; pass `--steps N`" in capsys.readouterr().err


def test_a_configs_text_stays_text(capsys):
    name = write(r"part_optimizers { regex_pattern: '$x^$\033c' lr: 0.2 }", "=1+1.config")
    assert {row["file"] for row in rows(name)} == {"'=1+1.config"}
    assert r"dense/$x^$\x1bc" in svg_texts(name)
    assert r"_b.config: dense" in svg_texts(name, write("", "_b.config"))
    assert main(["plot", name]) == 0
    assert "\x1b" not in capsys.readouterr().out


def test_an_ascii_pipe_gets_an_ascii_chart(monkeypatch):
    with open("out.txt", "w", encoding="ascii") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["plot", write(COSINE), "--steps", "100"]) == 0
    chart = Path("out.txt").read_text()
    assert "+----" in chart and "***" in chart and "\\u" not in chart


def test_a_png_is_written():
    assert main(["plot", write(COSINE), "--steps", "100", "-o", "out.PNG"]) == 0
    assert Path("out.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_rate_that_overflows_is_reported(capsys):
    growth = "exponential_decay_learning_rate { decay_size: 1 decay_factor: 2 }"
    assert main(["plot", write(growth), "--steps", "5000"]) == 0
    assert "too far out to draw" in capsys.readouterr().err


def test_a_bad_output_is_reported(capsys):
    assert main(["plot", write(""), "-o", "absent/out.csv"]) == 1
    assert "cannot write `absent/out.csv`: No such file" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["plot", "a.config", "-o", "out.gif"])
    assert ".png, .svg, .csv" in capsys.readouterr().err


def test_a_missing_matplotlib_is_reported(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "tzopt.cli.chart_image", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["plot", write(""), "-o", "out.png"]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err


def test_a_plugins_schedule_is_drawn_and_its_failure_reported(capsys):
    Path("plotted_plugin.py").write_text(
        "import tzopt\n"
        "class CountdownLR(tzopt.BaseLR):\n"
        "    def _get_lr(self):\n"
        "        return [lr / (4 - self.last_epoch) for lr in self.base_lrs]\n"
    )
    name = write("custom_learning_rate { type: 'CountdownLR' }")
    assert main(["plot", name, "--steps", "3"]) == 1
    assert "pass `--import MODULE`" in capsys.readouterr().err
    found = rates(name, "--steps", "3", "--import", "plotted_plugin")
    assert found == pytest.approx({t: 0.1 / (4 - t) for t in range(3)})
    assert main(["plot", name, "--steps", "9"]) == 1
    error = capsys.readouterr().err
    assert "ZeroDivisionError" in error and "(at plotted_plugin.py:4)" in error


def test_settings_that_vary_are_drawn_and_a_plateau_is_not_foretold(tmp_path, capsys):
    (path := tmp_path / "a.config").write_text("""num_steps: 4 num_epochs: 2 dense_optimizer {
        sgd_optimizer { lr: 1 momentum: 0.5 } plateau_learning_rate {
            by_epoch: true warmup_size: 1 warmup_learning_rate: 0.5 }
        vary { setting: "momentum" segments { to: 0.25 size: 2 } }
        vary { setting: "lr_scale" start: 0 segments { to: 1 size: 2 } } }""")
    output = tmp_path / "a.csv"
    assert main(["plot", str(path), "-o", str(output)]) == 0
    assert "not known beforehand" in capsys.readouterr().err
    drawn = {}
    for _, name, _, _, value in (row.split(",") for row in output.read_text().splitlines()[1:]):
        drawn.setdefault(name, []).append(float(value))
    assert drawn == {
        "dense": [0, 0.25, 1, 1],
        "momentum/dense": [0.5, 0.375, 0.25, 0.25],
        "lr_scale/dense": [0, 0.5, 1, 1],
    }


LINEAR = "linear_decay_learning_rate {}"
PLAIN_SGD = "sgd_optimizer { lr: 0.1 momentum: 0 }"
WINDOWS = "gradient_accumulation_steps: 2"


@pytest.mark.parametrize(
    ("unit", "run", "block", "rule"),
    [
        ("update", "", "", "frozen_updates: 3"),
        ("update", "", LINEAR, "frozen_updates: 7 frozen_epochs: 1"),
        ("update", WINDOWS, LINEAR, "frozen_epochs: 1"),
        ("update", f"{WINDOWS} partial_window: FLUSH", LINEAR, "frozen_epochs: 2"),
        ("update", "", "linear_decay_learning_rate { by_epoch: true }", "frozen_updates: 2"),
        ("step", f"{WINDOWS} schedule_unit: STEPS", LINEAR, "frozen_updates: 2"),
        ("token", "schedule_unit: TOKENS num_tokens: 150", LINEAR, "frozen_updates: 4"),
        ("token", "schedule_unit: TOKENS num_tokens: 150", LINEAR, "frozen_epochs: 2"),
    ],
)
def test_the_rate_drawn_is_that_at_which_a_weight_moves(unit, run, block, rule):
    name = write(
        f"{block} part_optimizers {{ module: 'weight' {rule} {PLAIN_SGD} }}",
        run=f"num_steps: 15 num_epochs: 3 {run}",
    )
    drawn = [row for row in rows(name) if row["rule"] == "dense/weight"]
    assert {row["unit"] for row in drawn} == {unit}
    model = torch.nn.Linear(1, 1, dtype=torch.float64)
    optimizer, moves = tzopt.build(tzopt.load(name), model), {}
    for step in range(15):
        weight, bias = model.weight.item(), model.bias.item()
        optimizer.scale(model.weight.sum() + model.bias.sum(), weight=10).backward()
        optimizer.step()
        if step % 5 == 4:
            optimizer.end_epoch()
        optimizer.zero_grad()
        if model.bias.item() != bias:
            t = {"update": len(moves), "step": step, "token": 10 * step}[unit]
            moves[t] = weight - model.weight.item()
    assert 0 in moves.values() and any(moves.values())
    assert {t: float(drawn[t]["lr"]) for t in moves} == pytest.approx(moves)


def test_a_freeze_that_cannot_be_placed_is_reported(capsys):
    name = write(f"{LINEAR} part_optimizers {{ module: 'a' frozen_epochs: 1 }}", run="num_steps: 8")
    rows(name)
    assert "`dense/a` is drawn without its freezing" in (said := capsys.readouterr().err)
    assert "pass `--epochs N`" in said
    assert [float(row["lr"]) for row in rows(name, "--epochs", "4")[:3]] == [0, 0, 0.1 * 0.75]
    assert not capsys.readouterr().err


def test_a_run_in_tokens_has_an_axis_of_its_own(capsys):
    warmup = "cosine_annealing_learning_rate { warmup_size: 8000000000 }"
    name = write(warmup, run="schedule_unit: TOKENS num_steps: 1000")
    assert main(["plot", name]) == 1
    assert "pass `--tokens N`" in capsys.readouterr().err
    found = rates(name, "--tokens", "2e12")
    assert max(found) == 2 * 10**12 - 1 and found[8 * 10**9] == 0.1
    assert found[10**12 - 1] == pytest.approx(0.05 * (1 + math.cos(math.pi * 992 / 1992)))
    in_steps = write(COSINE, "b.config", "schedule_unit: STEPS num_steps: 100")
    assert main(["plot", name, in_steps, "--tokens", "2e12"]) == 0
    chart = capsys.readouterr().out
    assert "1.5T" in chart and "the first 16,000,000,000 tokens" in chart and " steps\n" in chart
