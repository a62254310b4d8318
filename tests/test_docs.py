"""Runs each page's code blocks in order, in one folder and one namespace.

A block that starts with `# NAME.config`, `.yaml` or `.py` is also saved as that file. A `console`
block is a `$ tzopt` command with what it prints, and may be preceded by a config with mistakes.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist
from optional import need_torchrec

import tzopt
from tzopt.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These install, build or take minutes. CI and the other tests run them.
RUN_ELSEWHERE = ("make ", "pip ", "git ", "python ", "torchrun ", "cd ", "scripts/")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": f"docs_{page.stem}"}
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    if any("torchrec" in code for kind, code in blocks if kind == "python"):
        need_torchrec()
    for kind, code in blocks:
        assert kind in ("textproto", "python", "sh", "console", "text", "yaml", "toml", "lua")
        if name := re.match(r"# (\w+\.(config|yaml|py))\n", code):
            Path(name[1]).write_text(code)
        if kind == "textproto" and not code.startswith("# broken.config"):
            tzopt.load(name[1]) if name else tzopt.loads(code)
        elif kind == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif kind == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_line(line, capsys)
        elif kind == "console":
            command, _, printed = code.partition("\n")
            capsys.readouterr()
            main(shlex.split(command.removeprefix("$ tzopt")))
            assert capsys.readouterr().out == printed
    if dist.is_initialized():
        dist.destroy_process_group()


def run_line(line, capsys):
    if line.startswith("tzopt "):
        command, _, output = line.partition(" > ")
        capsys.readouterr()
        assert main(shlex.split(command, comments=True)[1:]) == 0, line
        if output:
            Path(output.split()[0]).write_text(capsys.readouterr().out)
    else:
        assert not line or line.startswith(("#", *RUN_ELSEWHERE)), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
