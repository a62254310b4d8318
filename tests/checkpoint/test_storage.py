"""Disks that flip bits or fill up, jobs that race or are killed, and paths as people write them."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dense import build
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tzopt

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets limits")


def filled(value, width=16):
    """A pair in which every weight and moment has this value."""
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    optimizer = build("adam_optimizer { lr: 0.01 } ema {}", model)
    for tensor in tensors_of(model, optimizer):
        nn.init.constant_(tensor, value)
    return model, optimizer


def tensors_of(model, optimizer):
    return [*model.parameters(), *(t for entry in optimizer.state.values() for t in entry.values())]


def values(model, optimizer):
    return {value for tensor in tensors_of(model, optimizer) for value in tensor.unique().tolist()}


def save(path, value, width=16):
    tzopt.save_checkpoint(path, *filled(value, width), extra={"value": value})


def value_in(path, width=16):
    pair = filled(-1.0, width)
    value = tzopt.load_checkpoint(path, *pair)["value"]
    assert values(*pair) == {value}
    return value


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def test_every_flipped_bit_is_found_before_anything_changes(tmp_path):
    save(tmp_path, 1.0)
    rng, pair = random.Random(0), filled(5.0)
    for file in tmp_path.iterdir():
        clean = file.read_bytes()
        for at in [*rng.sample(range(len(clean)), 60), *range(len(clean) - 32, len(clean))]:
            damaged = bytearray(clean)
            damaged[at] ^= 1 << rng.randrange(8)
            file.write_bytes(damaged)
            with pytest.raises(tzopt.CheckpointError, match="is damaged"):
                tzopt.load_checkpoint(tmp_path, *pair)
        file.write_bytes(clean)
    assert values(*pair) == {5.0}


def test_the_weights_still_load_when_only_the_state_is_damaged(tmp_path):
    save(tmp_path, 1.0)
    stored = dcp.FileSystemReader(tmp_path).read_metadata().storage_data
    place = next(place for item, place in stored.items() if item.fqn.endswith("exp_avg"))
    with open(tmp_path / place.relative_path, "r+b") as file:
        file.seek(place.offset)
        file.write(bytes(place.length))
    model, optimizer = filled(5.0)
    with pytest.raises(tzopt.CheckpointError, match=r"`optimizer\.state\..*exp_avg`"):
        tzopt.load_checkpoint(tmp_path, model, optimizer)
    tzopt.load_checkpoint(tmp_path, model, None)
    assert model[0].weight.unique().tolist() == [1.0]


def test_bare_dcp_reads_tensors_that_were_stored_in_pieces(tmp_path):
    model = nn.Linear(1000, 2501)
    tzopt.save_checkpoint(tmp_path, model, build("sgd_optimizer { lr: 1 }", model))
    stored = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    other = nn.Linear(1000, 2501)
    dcp.load({"model": other}, checkpoint_id=tmp_path)
    assert len(stored["model.weight"].chunks) == 3 and torch.equal(other.weight, model.weight)


def test_a_bare_save_over_ours_leaves_no_stale_checksums(tmp_path):
    save(tmp_path, 1.0)
    model, optimizer = filled(2.0)
    both = {"model": model, "optimizer": optimizer, "extra": ({"value": 2.0},)}
    dcp.async_save(both, checkpoint_id=tmp_path).result()
    assert value_in(tmp_path) == 2.0


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made inside it have held at once."""

    def __init__(self, known):
        super().__init__()
        self.known, self.made, self.peak = {t.untyped_storage().data_ptr() for t in known}, {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.known:
                reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
                self.made[storage.data_ptr()] = reference, storage.nbytes()
        self.peak = max(self.peak, sum(n for ref, n in self.made.values() if not ref.expired()))
        return result


def test_a_save_and_a_load_need_room_for_a_fraction_of_one_table(tmp_path):
    model = nn.Embedding(2**18, 32, sparse=True)
    config = tzopt.loads("sparse_optimizer { adagrad_optimizer { lr: 0.1 } }")
    optimizer = tzopt.build(config, model)
    for call in (tzopt.save_checkpoint, tzopt.load_checkpoint):
        with LiveBytes([model.weight, optimizer.state[model.weight]["sum"]]) as meter:
            call(tmp_path, model, optimizer)
        assert 0 < meter.peak <= model.weight.nbytes / 4


def in_child(function, *args):
    def run():
        torch.set_num_threads(1)
        function(*args)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def save_for_ever(path):
    for value in range(2, 10**6):
        save(path, float(value))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("has_old", [False, True])
def test_a_killed_save_leaves_a_whole_checkpoint_and_the_next_clears_up(tmp_path, has_old):
    rng = random.Random(0)
    for trial in range(8):
        folder = tmp_path / str(trial) / "saved"
        folder.parent.mkdir()
        if has_old:
            save(folder, 1.0)
        child = in_child(save_for_ever, folder)
        while not any(folder.parent.rglob("*.tzopt-saving")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.03))
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        if has_old or folder.exists():
            assert value_in(folder) >= 1
        save(folder, 0.5)
        assert value_in(folder) == 0.5 and len(files_in(folder.parent)) == 3


@pytest.mark.parametrize(("dies_in", "survivor"), [("replace", 1.0), ("remove", 2.0)])
def test_ctrl_c_before_and_after_the_save_takes_effect(tmp_path, monkeypatch, dies_in, survivor):
    def die(*args, **kwargs):
        monkeypatch.undo()
        raise KeyboardInterrupt

    save(tmp_path, 1.0)
    monkeypatch.setattr(Path if dies_in == "replace" else os, dies_in, die)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 2.0)
    assert value_in(tmp_path) == survivor


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("has_old", [False, True])
def test_of_two_jobs_that_race_one_at_least_is_saved_whole(tmp_path, has_old):
    def race(folder, value, delay):
        pair = filled(value)
        start.wait()
        time.sleep(delay)
        try:
            tzopt.save_checkpoint(folder, *pair, extra={"value": value})
        except tzopt.CheckpointError as error:
            sys.exit(3 if "another job" in str(error) else 1)

    rng, start = random.Random(0), multiprocessing.get_context("fork").Barrier(2)
    for trial in range(10):
        folder = tmp_path / str(trial) / "saved"
        if has_old:
            save(folder, 1.0)
        jobs = {
            value: in_child(race, folder, value, rng.random() ** 4 / 20) for value in (2.0, 3.0)
        }
        for job in jobs.values():
            job.join()
        assert {job.exitcode for job in jobs.values()} <= {0, 3}
        assert jobs[value_in(folder)].exitcode == 0
        assert os.listdir(folder.parent) == ["saved"]


def test_a_load_goes_on_reading_the_checkpoint_that_a_save_has_replaced(tmp_path, monkeypatch):
    def then_another_job_saves(*args, **kwargs):
        monkeypatch.undo()
        dcp.load(*args, **kwargs)
        with ThreadPoolExecutor() as other_job:
            other_job.submit(save, tmp_path, 2.0).result()

    save(tmp_path, 1.0)
    monkeypatch.setattr(dcp, "load", then_another_job_saves)
    assert (value_in(tmp_path), value_in(tmp_path)) == (1.0, 2.0)


def save_onto_a_full_disk(folder, full_rank):
    """A limit on the size of files stands for the disk. It fails a write in the same way."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == full_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(tzopt.CheckpointError, match=r"nothing was saved.*File too large"):
            save(folder, 2.0, width=256)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@needs_fork
@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_full_disk_fails_every_rank_and_leaves_nothing(two_ranks, tmp_path, full_rank):
    two_ranks(save, tmp_path / "old", 1.0, 256)
    before = files_in(tmp_path)
    for name in ("old", "new"):
        two_ranks(save_onto_a_full_disk, tmp_path / name, full_rank)
    assert files_in(tmp_path) == before and value_in(tmp_path / "old", 256) == 1.0


def fails_on_every_rank(function, paths, words, *args):
    with pytest.raises(tzopt.CheckpointError, match=words):
        function(paths[dist.get_rank()], *args)


def test_ranks_that_do_not_share_the_folder(two_ranks, tmp_path):
    paths = [tmp_path / "first", tmp_path / "second"]
    two_ranks(save, paths[0], 1.0)
    before = files_in(tmp_path)
    two_ranks(fails_on_every_rank, save, paths, "do not share", 2.0)
    two_ranks(fails_on_every_rank, value_in, paths, "on rank 1: there is no checkpoint")
    assert files_in(tmp_path) == before and value_in(paths[0]) == 1.0
    save(paths[1], 2.0)
    two_ranks(fails_on_every_rank, value_in, paths, "different checkpoints")


def test_damage_in_one_ranks_share_stops_every_rank(two_ranks, tmp_path):
    two_ranks(save, tmp_path, 1.0)
    for file in tmp_path.glob("*.distcp"):
        clean = file.read_bytes()
        file.write_bytes(clean[:-1] + bytes([clean[-1] ^ 1]))
        two_ranks(fails_on_every_rank, value_in, [tmp_path] * 2, "damaged")
        file.write_bytes(clean)


def test_what_cannot_be_pickled_is_our_error_and_leaves_nothing(tmp_path):
    with pytest.raises(tzopt.CheckpointError, match=r"nothing was saved.*lambda"):
        tzopt.save_checkpoint(tmp_path / "saved", *filled(1.0), extra={"f": lambda: 0})
    assert files_in(tmp_path) == []


def test_a_save_touches_nothing_but_its_own_files(tmp_path):
    save(tmp_path / "run.partial", 1.0)
    (tmp_path / "run" / "lost+found").mkdir(parents=True)  # as a mount point has
    inode = (tmp_path / "run").stat().st_ino
    for value in (2.0, 3.0):
        save(tmp_path / "run", value)
        (tmp_path / "run" / "notes.txt").touch(exist_ok=value == 3.0)
    assert (value_in(tmp_path / "run.partial"), value_in(tmp_path / "run")) == (1.0, 3.0)
    assert (tmp_path / "run").stat().st_ino == inode and len(files_in(tmp_path / "run")) == 4
    with pytest.raises(tzopt.CheckpointError, match="other than a checkpoint"):
        save(tmp_path, 4.0)
    with pytest.raises(tzopt.CheckpointError, match="name one of those inside it"):
        value_in(tmp_path)


def test_a_home_is_expanded_and_a_missing_driver_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save("~/saved", 1.0)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for url in ("gs://bucket/saved", Path("gs://bucket/saved")):
        with pytest.raises(tzopt.CheckpointError, match="gcsfs"):
            save(url, 1.0)
    assert value_in("~/saved") == 1.0 and os.listdir(tmp_path) == ["saved"]


def test_no_way_of_loading_works_among_the_averages(tmp_path):
    save(tmp_path, 1.0)
    model, optimizer = filled(5.0)
    state, plain = optimizer.state_dict(), torch.optim.Adam(model.parameters())
    for load in (
        lambda: tzopt.load_checkpoint(tmp_path, model, optimizer),
        lambda: tzopt.load_checkpoint(tmp_path, model, None),
        lambda: optimizer.load_state_dict(state),
        lambda: optimizer.import_state(plain),
    ):
        with optimizer.averaged_weights(), pytest.raises(tzopt.CheckpointError, match="outside"):
            load()
    assert values(model, optimizer) == {5.0}


def test_gloo_may_finish_its_work_as_a_process_that_saved_exits(tmp_path):
    """Its thread is held until Python is done, and aborts the process if it wakes any later."""
    code = """
import atexit, os, sys, threading, torch, torch.distributed as dist, tzopt
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
optimizer = tzopt.build(tzopt.loads("dense_optimizer { sgd_optimizer { lr: 0.1 } }"), model)
save, is_held, may_go_on, is_done = tzopt.save_checkpoint, *(threading.Event() for _ in range(3))
atexit.register(lambda: os.write(1, b"done" if is_done.is_set() else b"still working"))
save(sys.argv[1], model, optimizer)

def in_gloo(_):
    if threading.current_thread() is not threading.main_thread():
        is_held.set()
        may_go_on.wait()
        is_done.set()

while not is_held.is_set():
    work = dist.all_gather([torch.ones(2**22)], torch.ones(2**22), async_op=True)
    called = work.get_future().then(in_gloo)
    while not (is_held.wait(0.01) or called.done()):  # a second one could outlast the exit
        pass
sys.setswitchinterval(100)  # so that only a pause lets another thread run
atexit.register(may_go_on.set)
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "c"]) == b"done"
