"""`tzopt list`, and the reference page that comes from the same words."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import tzopt
from tzopt.catalog.dense import DENSE as DENSE_SPECS
from tzopt.catalog.sparse import SPARSE as SPARSE_SPECS
from tzopt.cli import main
from tzopt.diagnostics import Source
from tzopt.protos.schedule_pb2 import Phase
from tzopt.resolve import reference
from tzopt.resolve.read import read
from tzopt.syntax import schema

ROOT = Path(__file__).parents[2]
SCHEDULES = [
    name.removesuffix("_learning_rate")
    for name in schema.members(Phase.DESCRIPTOR, "learning_rate")
]


@pytest.fixture
def listed(capsys):
    def run(*arguments):
        assert main(["list", *arguments]) == 0
        return capsys.readouterr().out

    return run


def first_rule(text):
    _, recipe, report = read(Source("snippet", text))
    assert report.diagnostics == []
    return recipe.rules[0]


def snippets(text):
    return re.findall(r"(?ms)^(?:dense|sparse)_optimizer \{.*?^\}\n(?:num_steps: \d+)?", text)


def test_every_built_in_is_listed(listed):
    sections = [re.findall(r"(?m)^  (\w+) ", part) for part in listed().split("\n\n")[:3]]
    expected = [DENSE_SPECS, SPARSE_SPECS, SCHEDULES]
    assert list(map(sorted, sections)) == list(map(sorted, expected))


@pytest.mark.parametrize("name", sorted({*DENSE_SPECS, *SPARSE_SPECS} - {"custom"}))
def test_an_optimizer_has_a_clean_snippet_for_each_side_that_it_is_on(name, listed):
    rules = [first_rule(text) for text in snippets(listed(name))]
    sides = ["dense"] * (name in DENSE_SPECS) + ["sparse"] * (name in SPARSE_SPECS)
    assert [(rule.side, rule.optimizer) for rule in rules] == [(side, name) for side in sides]


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "custom"])
def test_a_schedule_has_a_clean_snippet(name, listed):
    (text,) = snippets(listed(name))
    assert first_rule(text).schedule.kind == name


def test_the_custom_snippets_pass_check(listed, tmp_path):
    for index, text in enumerate(snippets(listed("custom"))):
        (tmp_path / f"{index}.config").write_text(text)
    assert len(list(tmp_path.iterdir())) == 2
    assert main(["check", str(tmp_path)]) == 0


def test_a_field_has_its_range_default_and_meaning(listed):
    assert re.search(r"beta2 +a number, at least 0 and below 1 +0.999 +Decay per", listed("adamw"))
    assert re.search(r"T_0 +a whole number, above 0 +required", listed(SCHEDULES[4]))


def test_the_field_and_the_message_are_names_too(listed):
    assert listed("adamw_optimizer") == listed("AdamWOptimizer") == listed("AdamW")


def test_plugins_are_listed(listed, tmp_path, monkeypatch):
    (tmp_path / "listed_plugins.py").write_text(
        "import torch, tzopt\n"
        "@tzopt.register_optimizer('ListedLion')\n"
        "class Lion(torch.optim.SGD): pass\n"
        "class ListedLR(tzopt.BaseLR): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = listed("--import", "listed_plugins")
    assert re.search("plugin optimizers .*ListedLion", text)
    assert re.search("plugin schedules .*ListedLR", text) and "JoinedLR" not in text
    (snippet,) = snippets(listed("ListedLR"))
    assert tzopt.loads(snippet).dense_optimizer.custom_learning_rate.type == "ListedLR"


def test_an_unknown_name_gets_near_ones(capsys):
    assert main(["list", "cosine"]) == 1
    assert "`cosine_annealing`, `cosine_annealing_warm_restarts`" in capsys.readouterr().err


def test_every_message_and_field_has_a_comment():
    for _, message in schema.messages():
        for part in (message, *message.fields, *message.oneofs):
            assert reference.comment(part.full_name).endswith("."), part.full_name


def test_the_reference_page_is_current_and_a_stale_one_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gen_docs.py", "--check"])
    monkeypatch.syspath_prepend(ROOT / "scripts")
    runpy.run_path(str(ROOT / "scripts/gen_docs.py"), run_name="__main__")
    for folder in ("scripts", "docs/reference"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "docs/reference/config.md").write_text("# Config reference\n")
    (script := tmp_path / "scripts/gen_docs.py").write_text(
        (ROOT / "scripts/gen_docs.py").read_text()
    )
    with pytest.raises(SystemExit, match="stale"):
        runpy.run_path(str(script), run_name="__main__")
