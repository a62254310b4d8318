"""The oldest release of each host that tzopt works with. `pyproject.toml` has the same."""

from __future__ import annotations

import sys

from packaging.version import Version

from tzopt.diagnostics import config_error

OLDEST = {
    "transformers": "5.3",
    "accelerate": "1.4",
    "trl": "0.29",
    "lightning": "2.5",
    "pytorch_lightning": "2.5",
}


def refuse_old_host(*classes: type) -> None:
    """Of the hosts that these classes, or their bases, are from."""
    packages = {base.__module__.partition(".")[0] for kind in classes for base in kind.__mro__}
    for name in sorted(packages & OLDEST.keys()):
        version, oldest = sys.modules[name].__version__, OLDEST[name]
        if Version(version).release < Version(oldest).release:  # so a nightly counts as its release
            message = f"{name} is {version}, and tzopt needs {oldest} or later"
            raise config_error("unsupported", message, f"run `pip install -U '{name}>={oldest}'`")


def refuse_old_accelerate() -> None:
    """It has no callback, so the only sign of its use is that an `Accelerator` has been made."""
    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized():
        refuse_old_host(state.AcceleratorState)
