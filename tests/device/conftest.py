"""These tests run on the device that `DEVICE` names, or else on a simulated one.

That changes the process for good, so `make test` runs them apart from the others.
"""

import os

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    if name := os.environ.get("DEVICE"):
        yield torch.empty(0, device=name).device
        return
    from simulated import SimulatedDevice

    with SimulatedDevice() as simulated:
        yield simulated.device
