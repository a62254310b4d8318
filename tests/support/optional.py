"""TorchRec, which has no wheels for some systems."""

import os

import pytest

from tzopt.tables.classes import import_torchrec


def need_torchrec():
    """Only `TABLES=none` skips. Otherwise a broken TorchRec would pass, untested."""
    if os.environ.get("TABLES") == "none":
        pytest.skip("TABLES=none", allow_module_level=True)
    return import_torchrec("torchrec")
