"""Running `tzopt convert` on a text."""

import io
import re
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch

import tzopt
from tzopt.cli import main


class Converted(NamedTuple):
    status: int
    text: str
    stderr: str

    @property
    def found(self):
        """Each diagnostic's line and code."""
        return [(int(n), code) for n, code in re.findall(r":(\d+):\d+: \w+\[(.*?)\]", self.stderr)]

    @property
    def config(self):
        assert self.status == 0, self.stderr
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tzopt.ConfigWarning)  # they are in `found`
            return tzopt.loads(self.text)

    def rates(self, updates):
        optimizer = tzopt.build(self.config, torch.nn.Linear(1, 1))
        rates = []
        for _ in range(updates):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
        return rates


def convert(text, *options, name="source"):
    out, err = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(out), redirect_stderr(err):
        Path(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())
        status = main(["convert", str(Path(folder, name)), *options])
    return Converted(status, out.getvalue(), err.getvalue())
