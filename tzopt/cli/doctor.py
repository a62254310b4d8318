"""Check that the installed torch, TorchRec and FBGEMM fit together and load.

Exit status: 1 when something is broken. TorchRec may be absent: dense models do not need it.
"""

from __future__ import annotations

import argparse
import platform
import re
import signal
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

import tzopt
from tzopt.diagnostics import printable
from tzopt.tables.classes import install_advice, matching_series

EXAMPLE = "tzopt doctor"

_FBGEMMS = ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")
_PACKAGES = ("protobuf", "torch", "torchrec", *_FBGEMMS, "rich", "plotext", "matplotlib")
_PATIENCE = 300  # seconds; a first import from a network disk is slow
_PROBES = {
    "protobuf": "import tzopt.protos.train_pb2",
    "torch": "import torch",
    "FBGEMM": "import fbgemm_gpu.split_table_batched_embeddings_ops_training\n"
    "torch.ops.fbgemm.asynchronous_complete_cumsum(torch.arange(2))",
    "TorchRec": "import torchrec",
}

Versions = dict[str, str]
Problems = dict[str, str]
"""What is broken, and its remedy."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    versions = _installed()
    rows = {"python": platform.python_version(), "tzopt": tzopt.__version__}
    rows |= {n: versions.get(n, "absent") for n in _PACKAGES if n in versions or n not in _FBGEMMS}
    for name, version in rows.items():
        print(f"{name:16}{printable(version)}")
    print(flush=True)  # the probes take seconds
    problems = _too_old(versions) | _misfits(versions) | _load_failure(versions)
    for remedy in dict.fromkeys(problems.values()):
        for problem in problems:
            if problems[problem] == remedy:
                print(f"broken: {printable(problem)}")
        print(remedy, end="\n\n")
    if problems:
        return 1
    if "torchrec" in versions:
        print("All is well: torch, FBGEMM and TorchRec fit together and load.")
    else:
        print("All is well for dense models and plain sparse tables.")
        print(f"Only TorchRec's collections need TorchRec and FBGEMM. {install_advice()}")
    return 0


def _installed() -> Versions:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def _too_old(versions: Versions) -> Problems:
    """Held against tzopt's own requirements, less those of its extras."""
    ours = next(iter(metadata.distributions(name="tzopt")), None)
    problems = {}
    for requirement in map(Requirement, (ours and ours.requires) or ()):
        name, wanted = requirement.name, requirement.specifier
        if requirement.marker or name not in _PACKAGES:
            continue
        # A build from source, such as 2.7.0a0, counts as its release.
        if name not in versions or Version(versions[name]).base_version not in wanted:
            what = f"{name} is {versions.get(name, 'absent')}, and tzopt needs {wanted}"
            problems[what] = f"Run `pip install --upgrade '{requirement}'`"
    return problems


def _misfits(versions: Versions) -> Problems:
    if "torch" not in versions:
        return {}
    fbgemms = [name for name in _FBGEMMS if name in versions]
    found = []
    if len(fbgemms) > 1:
        found.append(f"{' and '.join(fbgemms)} are installed at once, and overwrite each other")
    series = matching_series(versions["torch"])
    for name in (*fbgemms, "torchrec"):
        release = Version(versions[name]).release[:2] if name in versions else ()
        # A nightly is numbered by its date, so only loading it can tell.
        if release and release[0] < 2000 and release != Version(series).release:
            torch = f"torch {versions['torch']}"
            found.append(f"{name} {versions[name]} does not go with {torch}, which needs {series}")
    return {what: install_advice() for what in found}


def _load_failure(versions: Versions) -> Problems:
    """Import in another process, since a library that does not fit may kill the one it is in."""
    names = ["protobuf", "torch"]
    if "torchrec" in versions:
        names += ["FBGEMM", "TorchRec"]
    elif versions.keys() & set(_FBGEMMS):
        names.append("FBGEMM")
    script = f"import sys\nsys.path[:] = {sys.path!r}\n" + "".join(
        f"{_PROBES[name]}\nprint('<{name} loads>', flush=True)\n" for name in names
    )
    try:
        probe = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, timeout=_PATIENCE
        )
        output, cause = probe.stdout, _cause(probe)
    except subprocess.TimeoutExpired as late:
        output, cause = late.stdout or b"", f"it hangs for over {_PATIENCE} seconds"
    failed = next((name for name in names if f"<{name} loads>".encode() not in output), None)
    if failed is None:
        return {}
    what = f"{failed} does not load: {cause}"
    if failed in ("FBGEMM", "TorchRec") and "torch" in versions:
        return {what: install_advice()}
    package = f"{failed}=={versions[failed].partition('+')[0]}" if failed in versions else failed
    return {what: f"Run `pip install --force-reinstall {package}`"}


def _cause(probe: subprocess.CompletedProcess[bytes]) -> str:
    if probe.returncode < 0:
        return f"it crashes Python ({signal.strsignal(-probe.returncode)})"
    lines = probe.stderr.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return (errors or lines or [f"it exits with status {probe.returncode}"])[-1][:300]
