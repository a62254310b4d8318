"""The other tests here mean nothing unless the device refuses, and the meter counts."""

import pytest
import torch
from meter import Meter


def test_mixed_devices_are_refused(device):
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=device) + torch.ones(2)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x.unique_consecutive(),
        lambda x: x.repeat_interleave(x),
        lambda x: x.new_tensor([1]),
        lambda x: x[[0, 1]],
        lambda x: x[x > 0],
        lambda x: x.copy_(torch.ones(3)),
    ],
)
def test_a_wait_is_seen(device, work):
    values = torch.ones(3, dtype=torch.int64, device=device)
    with Meter(device) as meter:
        work(values)
    assert meter.waits.total() >= 1


def test_a_list_is_one_launch_only_if_cuda_would_make_it_one(device):
    halves = [torch.ones(2, dtype=torch.bfloat16, device=device) for _ in range(5)]
    factor = torch.ones((), device=device)
    for other, launches in [(2.0, 1), (halves, 1), (factor, 5)]:
        with Meter(device) as meter:
            torch._foreach_mul_(halves, other)
        assert (meter.launches.total(), meter.waits.total()) == (launches, 0)


def test_the_peak_is_of_new_tensors_that_live_at_once(device):
    old = torch.ones(1000, device=device)
    with Meter(device) as meter:
        for _ in range(3):
            old.add_(old * 2 + 1)
    assert meter.peak == 2 * old.nbytes
