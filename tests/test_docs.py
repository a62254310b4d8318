"""Runs each page's code blocks in order, in one folder and one namespace.

A block that starts with `# NAME.config`, `.yaml` or `.py` is also saved as that file. A `console`
block is a `$ tzopt` command with what it prints, and may be preceded by a config with mistakes.
"""

import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch.distributed as dist
from optional import need_torchrec

import tzopt
from tzopt.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = (ROOT / "docs/reference/api.md").read_text("utf-8")
# These install, build or take minutes. CI and the other tests run them.
RUN_ELSEWHERE = ("make ", "pip ", "git ", "python ", "torchrun ", "cd ", "scripts/")
RUN_ELSEWHERE += ("mkdir ", "python3 ", "STOP_AT=")


def short(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=short)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": f"docs_{page.stem}"}
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    if any("torchrec" in code for kind, code in blocks if kind == "python"):
        need_torchrec()
    for (kind, code), (next_kind, _) in pairwise([*blocks, ("", "")]):
        assert kind in ("textproto", "python", "sh", "console", "text", "yaml", "toml", "lua")
        if name := re.match(r"# (\w+\.(config|yaml|py))\n", code):
            Path(name[1]).write_text(code)
        if kind == "textproto" and next_kind != "console":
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


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=short)
def test_links(page):
    broken = []
    for path, anchor in set(re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = prose(PAGES[0])
    assert [page for page in PAGES[1:] if f"]({short(page)})" not in readme] == []


def test_the_api_reference_has_every_public_name():
    used = {name for page in PAGES for name in re.findall(r"tzopt\.([\w.]+)\(", page.read_text())}
    names = {*tzopt._HOMES, *used}
    assert [name for name in names if f"`tzopt.{name}`" not in API] == []
    for cls in (tzopt.Optimizer, tzopt.Plan):
        members = [name for name, value in vars(cls).items() if name[0] != "_"]
        members = [m for m in members if m not in getattr(cls, "__dataclass_fields__", ())]
        assert [name for name in members if not re.search(rf"\| `{name}[`(]", API)] == []
