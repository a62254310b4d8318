"""`tzopt check`: its exit status and its output."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tzopt.cli import main

ADAM = "adam_optimizer { lr: 0.1 }"


def dense(inside):
    return f"dense_optimizer {{ {inside} }}"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("deep/er").mkdir(parents=True)
    Path("deep/er/clean.config").write_text(dense(ADAM))
    Path("deep/tokenizer.json").write_text('{"vocab": []}')
    Path("warned.config").write_text(dense("adam_optimizer {}"))
    Path("a,b: 5%.config").write_text("dense_optimizer {\n  adam_optimizer { lr: -1 }\n}\n")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["deep"], 0),
        (["warned.config"], 0),
        (["--strict", "warned.config"], 1),
        (["--strict", "--ignore", "default-lr", "warned.config"], 0),
        (["deep", "--set", "num_steps=-1"], 1),
        (["."], 1),
    ],
)
def test_exit_status(arguments, status):
    assert main(["check", *arguments]) == status


@pytest.mark.parametrize("arguments", [[], ["nowhere"], ["--ignore", "syntax", "."]])
def test_wrong_use(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])


def test_an_error_that_allow_lifts_is_still_called_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--ignore", "changes-result", "."])
    assert "is an error" in capsys.readouterr().err


def test_text(capsys):
    main(["check", "a,b: 5%.config"])
    assert capsys.readouterr().out == (
        "a,b: 5%.config:2:24: error[out-of-range]: `lr` is `-1`\n"
        " 2 |   adam_optimizer { lr: -1 }\n"
        "   |                        ^^\n"
        "   = help: it must be at least 0\n\n"
        "Checked 1 file: 1 error, 0 warnings.\n"
    )


def test_json(capsys):
    main(["check", "--format", "json", "."])
    error, warning = json.loads(capsys.readouterr().out)
    assert list(error)[:7] == ["path", "line", "column", "severity", "code", "message", "help"]
    assert list(error.items())[7:] == [("end_line", 2), ("end_column", 26)]
    assert (error["line"], warning["severity"]) == (2, "warning")


def test_github_annotations_escape_what_would_end_them(capsys):
    main(["check", "--format", "github", "a,b: 5%.config"])
    assert capsys.readouterr().out == (
        "::error file=a%2Cb%3A 5%25.config,line=2,col=24,title=out-of-range::"
        "`lr` is `-1`%0Ait must be at least 0\n"
    )


def test_it_imports_nothing_slow():
    Path("custom.config").write_text(dense('custom_optimizer { type: "Lion" lr: 1 }'))
    code = "import sys, tzopt.cli; tzopt.cli.main(['check', '.']); "
    code += "print(sys.modules.keys() & {'torch', 'rich', 'tzopt.plan'})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("2 warnings.\nset()\n")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ('type: "Adamax" params: "beta=(0.9, 0.9)"', "did you mean `betas`"),
        ('type: "Adamax" params: "eps=-1"', "Invalid epsilon"),
        ('type: "Nowhere"', "no optimizer has the `type`"),
    ],
)
def test_deep_holds_params_against_the_class(capsys, fields, words):
    Path("custom.config").write_text(dense(f"custom_optimizer {{ lr: 1 {fields} }}"))
    assert main(["check", "custom.config"]) == 0
    assert main(["check", "--deep", "custom.config"]) == 1
    assert words in capsys.readouterr().out


def test_deep_imports_what_it_is_told_to(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("checked_plugin.py").write_text(
        "import torch, tzopt\n"
        "@tzopt.register_optimizer('Imported')\n"
        "class Imported(torch.optim.SGD): ...\n"
    )
    Path("custom.config").write_text(dense('custom_optimizer { type: "Imported" lr: 1 }'))
    assert main(["check", "--strict", "--deep", "--import", "checked_plugin", "custom.config"]) == 0
    assert main(["check", "--deep", "--import", "no_such_module", "custom.config"]) == 1
