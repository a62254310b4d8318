"""gloo with one worker thread, for DDP over tables with sparse gradients.

torch's two workers each record the name of the collective that they have finished, in one string
and with no lock. The name of a sparse all-reduce is long enough to live on the heap, so sooner or
later both free it, and the process aborts.
"""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

BACKEND = "serial_gloo"
"""For `init_process_group`, which gives no way to pass options to its own gloo."""


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    # The public constructor picks the devices, and heeds GLOO_SOCKET_IFNAME.
    options = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout).options
    options._threads = 1
    return dist.ProcessGroupGloo(store, rank, size, options)


dist.Backend.register_backend(BACKEND, _create, devices=["cpu"])
