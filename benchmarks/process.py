"""A fresh process for each row, since thread pools and the allocator remember what ran before."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.figures import Figure


def in_fresh_process(row: str, cores: list[int]) -> list[Figure]:
    """The figures of `row`, given as `module:function`, with one thread on each of `cores`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, row, cores).result()


def _run(row: str, cores: list[int]) -> list[Figure]:
    # Before any import of torch or jax. jax sizes its thread pool by the affinity.
    os.sched_setaffinity(0, cores)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(cores))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces each start and stop
    warnings.simplefilter("ignore")
    return list(pkgutil.resolve_name(row)())
