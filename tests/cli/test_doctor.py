"""`tzopt doctor`, on this installation and on damaged ones laid over it."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

from tzopt.cli import main


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The real site-packages, less torch, TorchRec and FBGEMM."""
    real = Path(metadata.distribution("torch").locate_file(""))
    for entry in real.iterdir():
        if not entry.name.startswith(("torch", "fbgemm")):
            (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.setattr(sys, "path", [str(tmp_path) if Path(p) == real else p for p in sys.path])
    return tmp_path


def install(site, name, version, module=None, source=""):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    if module:
        (site / module).mkdir()
        (site / module / "__init__.py").write_text(source)


def doctor(capsys):
    return main(["doctor"]), capsys.readouterr().out


def test_this_installation_is_well(capsys):
    status, out = doctor(capsys)
    assert status == 0, out
    assert metadata.version("torch") in out and "All is well" in out


@pytest.mark.parametrize("version", ["2.13.0", "2.7.0a0+git1234abc"])
def test_absent_torchrec_is_no_failure(version, site, capsys):
    install(site, "torch", version, "torch")
    status, out = doctor(capsys)
    assert status == 0 and "broken" not in out
    assert "torchrec        absent" in out


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is for where there are wheels")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "it crashes Python (Killed"),
        ("import ctypes; ctypes.CDLL('libabsent.so.1')", "OSError: libabsent.so.1"),
    ],
)
def test_two_fbgemms_a_mismatch_and_a_failure_to_load_are_found(source, cause, site, capsys):
    install(site, "torch", "2.13.0+cpu", "torch")
    install(site, "fbgemm-gpu", "1.8.0", "fbgemm_gpu", source)
    install(site, "fbgemm-gpu-cpu", "1.8.0")
    install(site, "torchrec", "1.9.2")
    status, out = doctor(capsys)
    assert status == 1
    assert "fbgemm-gpu and fbgemm-gpu-cpu are installed at once" in out
    assert "torchrec 1.9.2 does not go with torch 2.13.0+cpu" in out
    assert out.count("does not go with") == 1
    assert f"FBGEMM does not load: {cause}" in out
    assert out.count("pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu") == 1
    assert "'fbgemm-gpu-cpu==1.8.*'" in out


def test_torchrec_without_fbgemm_is_broken(site, capsys):
    install(site, "torch", "2.13.0", "torch")
    install(site, "torchrec", "1.8.0")
    status, out = doctor(capsys)
    assert status == 1 and "No module named 'fbgemm_gpu'" in out


@pytest.mark.parametrize("version", [None, "2.1.0"])
def test_an_absent_or_old_torch_is_broken(version, site, capsys):
    if version:
        install(site, "torch", version, "torch")
    status, out = doctor(capsys)
    assert status == 1
    assert f"torch is {version or 'absent'}" in out and "pip install --upgrade 'torch>=" in out
