"""One save into a folder, and what is the same on a disk and in an object store."""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from dataclasses import dataclass

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.location import Location
from tzopt.snapshot import CheckpointError

CLAIM = ".tzopt-saving"
_OURS = re.compile(r"(?P<stamp>[0-9a-f]{12,20})(_\d+\.distcp|_\d+\.tzopt-receipt|\.tzopt-saving)")


def new_stamp() -> str:
    """It begins with the time, in eight digits."""
    return f"{int(time.time()):08x}{uuid.uuid4().hex[:12]}"


def stamp_of(name: str) -> str | None:
    """That of the save which has made this file, if one has."""
    match = _OURS.fullmatch(name)
    return match["stamp"] if match else None


def check_is_free(folder: Location) -> None:
    """It must have a checkpoint, or no more than a new disk or an interrupted save has."""
    if (file := folder / index.NAME).is_file():
        is_free = index.looks_like_one(file.read())
    else:
        others = (name for name in folder.names() if not stamp_of(name))
        is_free = not folder.is_file() and set(others) <= {"lost+found"}
    if not is_free:
        raise CheckpointError(f"{folder} holds something other than a checkpoint: name another")


@dataclass(frozen=True)
class Save:
    """Every rank writes a file into `place`, and the first rank does the rest."""

    folder: Location
    stamp: str

    @property
    def place(self) -> Location:
        return self.folder

    @property
    def claim(self) -> Location:
        """A file that is there from its beginning to its end."""
        return self.place / f"{self.stamp}{CLAIM}"

    def file_of(self, rank: int) -> Location:
        return self.place / f"{self.stamp}_{rank}.distcp"

    def receipt_of(self, rank: int) -> Location:
        return self.place / f"{self.stamp}_{rank}.tzopt-receipt"

    def begin(self) -> None:
        raise NotImplementedError

    def commit(self, new_index: bytes) -> None:
        raise NotImplementedError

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
        with contextlib.suppress(Exception):  # what has made it fail may well persist
            self.remove([self.claim.name])
            if not self.has_taken_effect():
                self.remove([name for name in self.place.names() if stamp_of(name) == self.stamp])

    def files_of_the_old(self) -> set[str]:
        """Those that the checkpoint which is to be replaced names, whoever wrote it."""
        try:
            return set(index.Index.from_bytes((self.place / index.NAME).read()).file_sizes())
        except Exception:  # there is none, or it is damaged
            return set()

    def remove(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(Exception):  # it is gone, or the next save tries again
                (self.place / name).remove()
