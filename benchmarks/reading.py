"""Reading and checking config files."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import tzopt
from benchmarks.figures import Figure
from benchmarks.pipelines import pipeline
from benchmarks.timing import Work, race
from tzopt.protos.train_pb2 import TrainConfig

_LARGE, _USUAL = 650_000, 5_000


def check_one_file() -> Iterator[Figure]:
    work, protobuf = "`tzopt check`, one 5 kB file", "import google.protobuf.text_format"
    with TemporaryDirectory() as folder:
        check = _check(_write_pipelines(folder, count=1))
        times = race(check, _python("import torchrec"), rounds=3, warmup=1)
        yield Figure(work, "`import torchrec`", "speedup", 40, "s", *times)
        times = race(check, _python(protobuf), rounds=21)
        yield Figure(work, f"`{protobuf}`", "cost", 2.5, "s", *times)


def check_many_files() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        times = race(_check(_write_pipelines(folder, count=1000)), rounds=3, warmup=0)
    yield Figure("`tzopt check`, 1,000 files of 5 kB", "", "amount", 5, "s", *times)


def read_pipeline() -> Iterator[Figure]:
    text, message = pipeline(_LARGE), _pipeline_class()

    def merge() -> Any:
        return text_format.Merge(text, message(), allow_unknown_field=True).train_config

    if tzopt.loads(text) != merge():
        raise AssertionError("the two parsers read different configs")
    times = race(partial(tzopt.loads, text), merge, rounds=5, warmup=0)
    yield Figure("Reading a 650 kB pipeline", "`text_format.Merge`", "speedup", 5, "s", *times)


def recheck_in_the_editor() -> Iterator[Figure]:
    from tzopt.lsp.checking import check
    from tzopt.lsp.document import Document

    def recheck(text: str, mistakes: int) -> None:
        checked = check(Document("file:///pipeline.config", text, "utf-16"), {})
        if len([checked.for_editor(found) for found in checked.found]) != mistakes:
            raise AssertionError(f"expected {mistakes} diagnostics, found {checked.found}")

    clean = pipeline(_LARGE)
    unclosed = clean.replace("constant_learning_rate {}", "constant_learning_rate {")
    for state, text, mistakes in ("clean", clean, 0), ("with an open brace", unclosed, 1):
        times = race(partial(recheck, text, mistakes), rounds=11)
        yield Figure(f"The editor's check of 650 kB, {state}", "", "amount", 0.1, "s", *times)


def ten_times_the_file() -> Iterator[Figure]:
    work = "Reading a 6.5 MB pipeline"
    reads = [partial(tzopt.loads, pipeline(size)) for size in (10 * _LARGE, _LARGE)]
    yield Figure(work, "a tenth of it", "cost", 12, "s", *race(*reads, rounds=7, warmup=1))
    peaks = ([_python_peak(read)] for read in reads)
    yield Figure(f"{work}: peak extra memory", "a tenth of it", "cost", 12, "B", *peaks)


def _write_pipelines(folder: str, count: int) -> str:
    for seed in range(count):
        Path(folder, f"{seed}.config").write_text(pipeline(_USUAL, seed))
    return folder


def _check(path: str) -> Work:
    return _command(str(Path(sysconfig.get_path("scripts"), "tzopt")), "check", "--strict", path)


def _python(code: str) -> Work:
    return _command(sys.executable, "-c", code)


def _command(*words: str) -> Work:
    # Installed packages have their bytecode cached, so the warm-up must be free to write it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return partial(subprocess.run, words, env=environment, check=True, capture_output=True)


def _pipeline_class() -> Any:
    """A message with only `train_config`, so that protobuf skips all that tzopt skips."""
    root, pool = TrainConfig.DESCRIPTOR, descriptor_pool.Default()
    file = descriptor_pb2.FileDescriptorProto(name="pipeline.proto", dependency=[root.file.name])
    file.message_type.add(name="Pipeline").field.add(
        name="train_config", number=1, label="LABEL_OPTIONAL", type_name=f".{root.full_name}"
    )
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Pipeline"))


def _python_peak(work: Work) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak
