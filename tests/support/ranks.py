"""Real gloo ranks that stay up between tests, since importing TorchRec takes seconds."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

_SKIPPED = "skipped: "

if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    modules = 0
    while True:
        warnings.resetwarnings()
        warnings.filters[:] = pipe.recv()  # the test's own, so that a warning here fails it too
        torch.manual_seed(0)
        try:
            function, args = pipe.recv()
            if len(sys.modules) > modules:  # as in conftest.py
                modules = len(sys.modules)
                gc.freeze()
            pipe.send_bytes(pickle.dumps((function(*args), None)))
        except pytest.skip.Exception as skip:
            pipe.send_bytes(pickle.dumps((None, f"{_SKIPPED}{skip.msg}")))
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))


class Pool:
    def __init__(self, size):
        self.size, self.workers = size, {}

    def run(self, function, *args):
        if not self.workers:
            self._start()
        for pipe in self.workers:
            pipe.send(warnings.filters)
            pipe.send((function, args))
        results = {}
        while waiting := [pipe for pipe in self.workers if pipe not in results]:
            ready = wait(waiting, timeout=240)
            result, error = pickle.loads(ready[0].recv_bytes()) if ready else (None, "a rank hangs")
            if error:
                self.close()  # the others may be stuck in a collective
                if error.startswith(_SKIPPED):
                    pytest.skip(error.removeprefix(_SKIPPED))
                raise AssertionError(error)
            results[ready[0]] = result
        return [results[pipe] for pipe in self.workers]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, os.path.join(self.folder.name, "store"), theirs)
            self.workers[ours] = context.Process(target=_serve, args=args, daemon=True)
            self.workers[ours].start()

    def close(self):
        for process in self.workers.values():
            process.kill()
            process.join()
        if self.workers:
            self.folder.cleanup()
        self.workers = {}


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
