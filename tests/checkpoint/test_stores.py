"""Object stores, against a real S3 server on loopback, and saves in the background."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
import uuid

import fsspec
import pytest
import torch
import torch.distributed as dist
from dense import assert_same, build, make_batches, make_model, train, weights_of, wrap
from ranks import Pool

import tzopt
from tzopt.checkpoint.storage.location import Location

BATCHES = make_batches(6)


def use_server(port):
    """Only this endpoint and these keys, with no search for any others."""
    fsspec.config.conf["s3"] = {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"proxies": {}, "retries": {"max_attempts": 1}},
    }
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ.update(AWS_SHARED_CREDENTIALS_FILE=os.devnull)


@pytest.fixture(scope="module")
def server():
    """It refuses each upload whose name has a word that is in `refused`."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    backend = DomainDispatcherApplication(create_backend_app)

    def application(request, respond):
        is_refused = any(word in request["PATH_INFO"] for word in found.refused)
        if is_refused and request["REQUEST_METHOD"] == "PUT":
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Length", "0")])
            return []
        return backend(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    found = make_server("127.0.0.1", 0, application, threaded=True)
    found.refused = []
    threading.Thread(target=found.serve_forever, daemon=True).start()
    use_server(found.port)
    fsspec.filesystem("s3").mkdir("bucket")
    yield found
    found.shutdown()


@pytest.fixture
def url(server):
    server.refused.clear()
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return request.getfixturevalue("url") if request.param == "s3" else str(tmp_path / "saved")


def pair(host=None):
    return (model := wrap(make_model(), host)), build("adam_optimizer { lr: 0.1 }", model)


def save(path, updates, host=None, **options):
    train(*(saved := pair(host)), BATCHES[:updates])
    return tzopt.save_checkpoint(path, *saved, **options)


def updates_in(path):
    tzopt.load_checkpoint(path, *(loaded := pair()))
    assert_same(weights_of(loaded[0]), train(*pair(), BATCHES[: loaded[1].updates]))
    return loaded[1].updates


def names_in(path):
    return Location.of(path).names()


def test_a_save_replaces_the_one_before_and_nothing_else(url):
    save(url, 1)
    (Location.of(url) / "best.distcp").write(b"mine")
    save(url, 2)
    assert updates_in(url) == 2 and len(names_in(url)) == 3 and "best.distcp" in names_in(url)
    with pytest.raises(tzopt.CheckpointError, match="name one of those inside it"):
        updates_in("s3://bucket")


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("refused", [".distcp", ".metadata"])
def test_a_failed_upload_leaves_the_old_checkpoint_and_nothing_else(server, url, refused, wait):
    save(url, 1)
    before = names_in(url)
    server.refused.append(refused)
    with pytest.raises(tzopt.CheckpointError, match="nothing was saved"):
        save(url, 2, wait=wait).result()
    assert updates_in(url) == 1 and names_in(url) == before


@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_a_damaged_object_is_found_before_anything_changes(url, damage):
    save(url, 1)
    for name in names_in(url):
        clean = (file := Location.of(url) / name).read()
        if damage == "gone":
            file.remove()
        else:
            file.write(clean[:-9] if damage == "cut" else bytes([clean[0] ^ 1]) + clean[1:])
        model, optimizer = pair()
        with pytest.raises(tzopt.CheckpointError, match=r"is damaged|no checkpoint"):
            tzopt.load_checkpoint(url, model, optimizer)
        assert_same(weights_of(model), weights_of(make_model()), 0)
        file.write(clean)


def test_a_misspelt_bucket_is_not_made(server):
    with pytest.raises(tzopt.CheckpointError, match="bucket does not exist"):
        save("s3://buckit/run", 1)
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


def test_of_two_jobs_that_overlap_one_is_saved_whole(place, monkeypatch):
    save(place, 1)
    may_write, original = threading.Event(), Location.open
    with monkeypatch.context() as patch:
        patch.setattr(Location, "open", lambda *args: may_write.wait() and original(*args))
        slow = save(place, 2, wait=False)
        time.sleep(0.05)
    save(place, 3)
    may_write.set()
    survivor = 3
    with contextlib.suppress(tzopt.CheckpointError):
        slow.result()
        survivor = 2
    assert updates_in(place) == survivor
    assert len(names_in(place)) == 2


def killed_after_writes(port, url, count):
    use_server(port)
    for method in ("write", "remove"):
        original = getattr(Location, method)

        def counted(*args, original=original):
            nonlocal count
            if (count := count - 1) < 0:
                os._exit(9)
            return original(*args)

        setattr(Location, method, counted)
    save(url, 2)


def test_a_killed_save_leaves_a_whole_checkpoint_and_a_later_one_clears_up(
    server, url, monkeypatch
):
    """It dies before it writes the index, and after that before it removes the old files."""
    for count, survivor in ((1, 1), (2, 2)):
        save(url, 1)
        with pytest.raises(EOFError), contextlib.closing(Pool(1)) as doomed:
            doomed.run(killed_after_writes, server.port, url, count)
        assert updates_in(url) == survivor
    save(url, 3)
    assert len(names_in(url)) > 2  # those saves might still be running
    monkeypatch.setattr("tzopt.checkpoint.storage.save._LONGEST_SAVE_SECONDS", -9)
    save(url, 4)
    assert updates_in(url) == 4 and len(names_in(url)) == 2


def saved_while_training_goes_on(port, path):
    use_server(port)
    train(*(saved := pair("fsdp")), BATCHES[:1])
    first = tzopt.save_checkpoint(path, *saved, wait=False)
    train(*saved, BATCHES[1:3])
    second = tzopt.save_checkpoint(path, *saved, wait=False)
    assert first.done()
    train(*saved, BATCHES[3:])
    second.result()


def test_two_ranks_save_in_the_background(two_ranks, server, place):
    two_ranks(saved_while_training_goes_on, server.port, place)
    assert updates_in(place) == 3 and len(names_in(place)) == 3


def test_the_call_returns_before_anything_is_written(tmp_path, monkeypatch):
    may_write, original = threading.Event(), Location.open
    monkeypatch.setattr(Location, "open", lambda *args: may_write.wait() and original(*args))
    train(*(saved := pair()), BATCHES[:2])
    saving = tzopt.save_checkpoint(tmp_path / "saved", *saved, wait=False)
    train(*saved, BATCHES)
    assert not saving.done()
    may_write.set()
    saving.result()
    assert updates_in(tmp_path / "saved") == 2


@pytest.mark.parametrize("load", [tzopt.load_checkpoint, tzopt.import_checkpoint])
def test_a_load_waits_for_the_save(tmp_path, monkeypatch, load):
    original = Location.open
    monkeypatch.setattr(Location, "open", lambda *args: time.sleep(0.1) or original(*args))
    train(*(saved := pair()), BATCHES[:1])
    tzopt.save_checkpoint(tmp_path / "saved", *saved, wait=False)
    train(*saved, BATCHES[1:2])
    load(tmp_path / "saved", *saved)
    assert saved[1].updates == 1


def test_a_failure_that_nobody_asked_about_is_raised_by_the_next_save(server, url):
    server.refused.append(".distcp")
    saving = tzopt.save_checkpoint(url, *(saved := pair()), wait=False)
    assert saving.exception()
    server.refused.clear()
    with pytest.raises(tzopt.CheckpointError, match="nothing was saved"):
        tzopt.save_checkpoint(url, *saved)
    tzopt.save_checkpoint(url, *saved)
    assert updates_in(url) == 0


def failing_on_the_second_rank(port, path):
    use_server(port)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tzopt.CheckpointError):
        if dist.get_rank() == 1:
            patch.setattr(os, "fsync", None)
        save(path, 2, "ddp", wait=False).result()


def test_in_the_background_one_ranks_failure_reaches_the_others(two_ranks, server, tmp_path):
    save(tmp_path, 1)
    two_ranks(failing_on_the_second_rank, server.port, tmp_path)
    assert updates_in(tmp_path) == 1 and len(names_in(tmp_path)) == 2


def giving_up_during_the_commit(port, url):
    """The second rank stops waiting just as the first is about to write the index."""
    use_server(port)
    rank, original = dist.get_rank(), Location.write

    def write(location, data):
        if location.name == ".metadata":
            dist.barrier()
            dist.barrier()  # until the other has given up
        original(location, data)
        if location.name.endswith("receipt"):
            dist.barrier()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "write", write)
        if rank == 1:
            patch.setattr("tzopt.checkpoint.storage.writer.PATIENCE_SECONDS", -1)
        failure = save(url, 2, "ddp", wait=False).exception()
    if rank == 1:
        dist.barrier()
    return failure is not None


def test_a_rank_that_gives_up_leaves_the_files_that_the_index_may_yet_name(two_ranks, server, url):
    save(url, 1)
    assert two_ranks(giving_up_during_the_commit, server.port, url) == [False, True]
    assert updates_in(url) == 2


DYING = """
import os, sys, torch, torch.distributed as dist, tzopt
from tzopt.checkpoint.storage import writer
rank, folder, how = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
model = torch.nn.Linear(2, 2)
optimizer = tzopt.build(tzopt.loads("dense_optimizer { sgd_optimizer { lr: 0.1 } }"), model)
tzopt.save_checkpoint(folder, model, optimizer, {"which": "first"}, wait=False)
if how == "exits":
    dist.destroy_process_group()
    sys.exit()
tzopt.load_checkpoint(folder, model, optimizer)
writer.PATIENCE_SECONDS = 1
if rank:
    os.fsync = lambda _: os._exit(9)
try:
    tzopt.save_checkpoint(folder, model, optimizer, {}, wait=how == "waits").result()
except tzopt.CheckpointError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("how", "words"), [("waits", "has died"), ("goes on", "has not done its part"), ("exits", "")]
)
def test_a_rank_dies_in_a_save_or_the_job_ends_during_one(tmp_path, how, words):
    commands = ([sys.executable, "-c", DYING, str(rank), tmp_path / "c", how] for rank in range(2))
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    said = [job.communicate()[0] for job in jobs]
    assert words in said[0] and jobs[0].returncode == 0
    model = torch.nn.Linear(2, 2)
    assert tzopt.load_checkpoint(tmp_path / "c", model, None, True) == {"which": "first"}
