"""Replacing the checkpoint in a folder, on a disk or in an object store.

A save writes its files beside the old ones, under names that begin with its *stamp*. It takes
effect by replacing the index, and only then removes the old files. While it runs it has a *claim*:
a file without which it does not go on.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.location import Location
from tzopt.snapshot import CheckpointError

_CLAIM = ".tzopt-saving"
_OURS = re.compile(r"(?P<stamp>[0-9a-f]{12,20})(_\d+\.distcp|_\d+\.tzopt-receipt|\.tzopt-saving)")
_LONGEST_SAVE_SECONDS = 24 * 3600


def new_stamp() -> str:
    """It begins with the time, in eight digits."""
    return f"{int(time.time()):08x}{uuid.uuid4().hex[:12]}"


def _stamp_of(name: str) -> str | None:
    """That of the save which has made this file, if one has."""
    match = _OURS.fullmatch(name)
    return match["stamp"] if match else None


def has_checkpoint(folder: Location) -> bool:
    """Without one, it must have no more than a new disk or an interrupted save has."""
    if has_index := (folder / index.NAME).is_file():
        is_free = index.looks_like_one((folder / index.NAME).read())
    else:
        others = {name for name in folder.names() if not _stamp_of(name)}
        is_free = not folder.is_file() and others <= {"lost+found"}
    if not is_free:
        raise CheckpointError(f"{folder} holds something other than a checkpoint: name another")
    return has_index


@dataclass(frozen=True)
class Save:
    """One into an object store, which has no rename, but where an object appears whole or not.

    It cannot stop another save from taking effect later. So it removes only the files of the
    checkpoint that it has replaced, and those of saves that began too long ago to be still running.
    """

    folder: Location
    stamp: str

    @property
    def place(self) -> Location:
        """Where it writes its files."""
        return self.folder

    @property
    def claim(self) -> Location:
        return self.place / f"{self.stamp}{_CLAIM}"

    def file_of(self, rank: int) -> Location:
        return self.place / f"{self.stamp}_{rank}.distcp"

    def receipt_of(self, rank: int) -> Location:
        return self.place / f"{self.stamp}_{rank}.tzopt-receipt"

    def begin(self) -> None:
        # Only a store with real folders needs one. With its parents, s3fs would make the bucket.
        with suppress(OSError):
            self.folder.filesystem.mkdir(self.folder.path, create_parents=False)
        self.claim.write(b"")

    def commit(self, new_index: bytes) -> None:
        others = [name for name in self.folder.names() if _stamp_of(name) not in (None, self.stamp)]
        long_ago = time.time() - _LONGEST_SAVE_SECONDS
        old = {name for name in others if int(name[:8], 16) < long_ago} | self._indexed_files()
        self.check_claim()
        (self.folder / index.NAME).write(new_index)
        self.remove([*sorted(old), self.claim.name])

    def is_under_way(self) -> bool:
        return self.claim.is_file()

    def check_claim(self) -> None:
        if not self.claim.is_file():
            raise CheckpointError(
                f"the save that was begun in {self.folder} is not there: either the ranks do not "
                "share that folder, or it has failed on another, or another job has begun to save "
                "into it. Give each job a folder of its own, in a place that all its ranks see"
            )

    def has_taken_effect(self) -> bool:
        file = self.folder / index.NAME
        return file.is_file() and self.stamp.encode() in file.read()

    def abandon(self) -> None:
        """Remove what it has written, unless it has taken effect."""
        with suppress(Exception):  # what has made it fail may well persist
            self.remove([self.claim.name])
            if not self.has_taken_effect():
                self.remove(name for name in self.place.names() if _stamp_of(name) == self.stamp)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(Exception):  # it is gone, or the next save tries again
                (self.place / name).remove()

    def _indexed_files(self) -> set[str]:
        """Those of the checkpoint that is to be replaced, whoever wrote it."""
        try:
            return set(index.Index.from_bytes((self.place / index.NAME).read()).file_sizes())
        except Exception:  # there is none, or it is damaged
            return set()


class DiskSave(Save):
    """It begins by removing other saves' claims, and takes effect by renaming its own to the index.

    Whether those were killed or are still running, they can then never take effect, so their files
    can go. That needs no lock, which a killed job could leave behind and many shared disks lack.
    """

    def begin(self) -> None:
        folder = Path(self.folder.path)
        for stamp in _claims_in(self.folder):
            DiskSave(self.folder, stamp).abandon()
        for beside in folder.parent.glob(f".{glob.escape(folder.name)}.*{_CLAIM}"):
            NewFolderSave(self.folder, beside.stem.rpartition(".")[2]).abandon()
        Path(self.place.path).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # `check_claim` says why
            Path(self.claim.path).touch()

    def commit(self, new_index: bytes) -> None:
        # In this order: a file that is listed before its claim is found gone is of a finished save.
        old = set(filter(_stamp_of, self.place.names())) | self._indexed_files()
        running, place = _claims_in(self.place), Path(self.place.path)
        try:
            with open(self.claim.path, "r+b") as claim:  # which does not create it
                claim.write(new_index)
                claim.flush()
                os.fsync(claim.fileno())
            Path(self.claim.path).replace(place / index.NAME)
        except FileNotFoundError:
            self.check_claim()
            raise
        _sync(place)
        self.remove(name for name in old if _stamp_of(name) not in running)


class NewFolderSave(DiskSave):
    """It is written beside `folder`, which so never exists without a checkpoint in it."""

    @property
    def place(self) -> Location:
        beside = Path(self.folder.path).with_name(f".{self.folder.name}.{self.stamp}{_CLAIM}")
        return Location(self.folder.filesystem, beside.as_posix())

    def commit(self, new_index: bytes) -> None:
        super().commit(new_index)
        place, folder = Path(self.place.path), Path(self.folder.path)
        try:
            place.rename(folder)
        except OSError:
            if folder.exists() or not place.exists():
                raise CheckpointError(
                    f"another job is saving into {folder}: give each a folder of its own"
                ) from None
            raise
        _sync(folder.parent)

    def is_under_way(self) -> bool:
        return os.path.exists(self.place.path)

    def abandon(self) -> None:
        with suppress(OSError):  # renamed first, so that no half of it can take effect
            discarded = NewFolderSave(self.folder, new_stamp()).place
            shutil.rmtree(Path(self.place.path).rename(discarded.path))


def _claims_in(folder: Location) -> list[str]:
    """The stamps of the saves that are running, or were killed."""
    claims = (name for name in folder.names() if name.endswith(_CLAIM))
    return list(filter(None, map(_stamp_of, claims)))


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
