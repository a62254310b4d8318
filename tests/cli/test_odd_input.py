"""Files, folders and patterns that are odd: each ends in a result or a diagnostic."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import tzopt
from tzopt.cli import main

GOOD = "dense_optimizer { adam_optimizer { lr: 0.1 } }\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and limits")


def with_rule(selector):
    return f"{GOOD[:-2]} part_optimizers {{ lr: 0.01 {selector} }} }}"


def run(*arguments, **options):
    command = [sys.executable, "-m", "tzopt", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.config").write_text(GOOD)


LARGE = {
    "comment lines": (lambda: GOOD + "#\n" * 8_000_000, 0),
    "many strings": (lambda: with_rule("module: " + str([f"m{i}" for i in range(110_000)])), 0),
    "empty blocks": (lambda: "a{}" * 5_000_000, 1),
    "a costly pattern": (lambda: with_rule('regex_pattern: "%s"' % ("[Ā-\uffff]" * 15_000)), 1),
    "a lone surrogate": (lambda: '{"dense_optimizer": {"\\ud800": 1}}', 1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
@pytest.mark.parametrize(("text", "status"), LARGE.values(), ids=LARGE)
def test_a_file_is_checked_within_a_gibibyte(text, status):
    import resource

    Path("a.config").write_text(text(), encoding="utf-8")
    done = run(
        *("check", "a.config"),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert (done.returncode, done.stderr) == (status, "")


@posix
@pytest.mark.parametrize("command", ["check", "show", "explain"])
def test_with_stdout_closed_the_status_still_counts(command):
    done = run(command, "a.config", preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, "")


@posix
@pytest.mark.parametrize(
    "command",
    [
        *(f"check --format {form}" for form in ("text", "json", "github")),
        *("explain", "plot", "plot a.config --steps 9", "convert", "show a.config"),
    ],
)
def test_no_command_prints_the_control_characters_of_a_files_name(command, capsys):
    name = "odd\x1b]0;title\x07\x9b.config"
    Path(name).write_text("dense_optimizer { sgd_optimizer {} linear_decay_learning_rate {} }")
    with suppress(SystemExit):
        main([*command.split(), name])
    said = "".join(capsys.readouterr())
    assert "odd\\" in said and not set("\x1b\x07\x9b") & set(said)


@posix
def test_what_a_folder_check_passes_over_is_named(capsys):
    os.mkfifo("metrics.json")
    Path("linked").symlink_to(".")
    assert main(["check", "."]) == 0
    said = capsys.readouterr()
    assert "Checked 1 file" in said.out
    assert "linked, which is a linked folder" in said.err
    assert "metrics.json, which is a pipe" in said.err


@pytest.mark.skipif(sys.platform != "linux", reason="others have shorter paths")
def test_a_folder_deeper_than_pythons_stack(capsys):
    folders = ["d/" * depth for depth in range(1, 1200)]
    for folder in folders:
        os.mkdir(folder)
    os.rename("a.config", deepest := folders[-1] + "a.config")
    try:
        assert main(["check", "d"]) == 0
    finally:  # since pytest's own clean-up recurses
        os.remove(deepest)
        os.removedirs(folders[-1])
    assert "Checked 1 file" in capsys.readouterr().out


def test_a_pattern_that_backtracks_without_end_is_refused_at_its_place():
    config = tzopt.loads("\n" + with_rule(r'regex_pattern: "(\\w|\\w\\w|\\w\\w\\w)+\\d"'))
    with pytest.raises(tzopt.ConfigError, match=r"<string>:2:.*bad-regex.*more than 2 s"):
        tzopt.build(config, torch.nn.ParameterDict({"w" * 80: torch.ones(1)}))


@pytest.mark.parametrize(
    ("inside", "wrong_hint"),
    [
        ("sparse_optimizer { adagrad_optimizer { lr: 0.1 max_norm: 1 } }", "max_gradient"),
        ("dense_optimizer { adam_optimizer { lr: 0.1 beta3: 0.9 } }", "did you mean"),
        ("dense_optimizer { adam_optimizer { lr: 0.1 max_gradient: 1 } }", "belongs"),
        ("sparse_optimizer { sgd_optimizer { lr: 0.1 } no_decay {} }", "belongs"),
        (
            "dense_optimizer { sgd_optimizer {lr: 1} linear_decay_learning_rate {whole_size: 9} }",
            "hold_size`?",
        ),
    ],
)
def test_a_hint_offers_no_other_meaning_and_no_other_block(inside, wrong_hint):
    with pytest.raises(tzopt.ConfigError) as refusal:
        tzopt.loads(inside)
    (found,) = refusal.value.diagnostics
    assert found.code == "unknown-field" and wrong_hint not in found.help


@pytest.mark.parametrize(
    "text",
    [
        "model_name_or_path: gpt2\nlearning_rate: 2.0e-5\n",
        '{"learning_rate": 2e-5}',
        "train_config { optimizer_config { adam_optimizer { } } }",
    ],
)
def test_check_points_to_convert(text):
    Path("a.config").write_text(text)
    (found,) = tzopt.check("a.config")
    assert "`tzopt convert`" in found.help
