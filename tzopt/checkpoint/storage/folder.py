"""A checkpoint's folder on disk, and replacing what it holds in one step.

A save writes files of its own beside the old ones, and takes effect by renaming its *claim*, a file
that it made at its start, over the index. A save begins by removing other saves' claims. Whether
those were killed or are still running, they can then never take effect, so their files can go. That
needs no lock, which a killed job could leave behind and many shared disks do not have.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from tzopt.checkpoint.storage import index
from tzopt.snapshot import CheckpointError

_DATA, _CLAIM = ".distcp", ".tzopt-saving"
_URL = re.compile(r"[A-Za-z][\w+.-]+:/")  # `Path` leaves one of the two slashes


def local_folder(path: str | os.PathLike[str]) -> Path:
    if _URL.match(os.fspath(path)):
        raise CheckpointError(
            f"{os.fspath(path)} is a URL, and tzopt takes only a folder. torch's `dcp.save` and "
            '`dcp.load` take URLs: give them {"model": model, "optimizer": optimizer}'
        )
    return Path(path).expanduser().resolve()


@dataclass(frozen=True)
class Save:
    """One save. Every rank writes a file into `place`, and the first rank does the rest."""

    folder: Path
    stamp: str
    is_first: bool
    """Then it is written beside `folder`, which so never exists without a checkpoint in it."""

    @classmethod
    def into(cls, folder: Path) -> Save:
        if folder.exists() and not _is_ours(folder):
            raise CheckpointError(f"{folder} holds something other than a checkpoint: name another")
        return cls(folder, _new_stamp(), not folder.exists())

    @property
    def place(self) -> Path:
        return _beside(self.folder, self.stamp) if self.is_first else self.folder

    @property
    def claim(self) -> Path:
        return self.place / f"{self.stamp}{_CLAIM}"

    def file_of(self, rank: int) -> Path:
        return self.place / f"{self.stamp}_{rank}{_DATA}"

    def begin(self) -> None:
        for claim in self.folder.glob(f"*{_CLAIM}"):
            Save(self.folder, claim.stem, is_first=False).abandon()
        for other in self.folder.parent.glob(f".{glob.escape(self.folder.name)}.*{_CLAIM}"):
            if other == _beside(self.folder, stamp := other.stem.rpartition(".")[2]):
                Save(self.folder, stamp, is_first=True).abandon()
        self.place.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # `check_claim` says why
            self.claim.touch()

    def check_claim(self) -> None:
        if not self.claim.exists():
            raise CheckpointError(
                f"the save that was begun in {self.folder} is not there: either the ranks do not "
                "share that folder, or another job has begun to save into it. Give each job a "
                "folder of its own, on a disk that all its ranks see"
            )

    def commit(self, new_index: bytes) -> None:
        # In this order: a file that is listed before its claim is found gone is of a finished save.
        files = list(self.place.glob(f"*{_DATA}"))
        running = tuple(claim.stem for claim in self.place.glob(f"*{_CLAIM}"))
        try:
            with open(self.claim, "r+b") as claim:  # which does not create it
                claim.write(new_index)
                claim.flush()
                os.fsync(claim.fileno())
            self.claim.replace(self.place / index.NAME)
        except FileNotFoundError:
            self.check_claim()
            raise
        _sync(self.place)
        if self.is_first:
            self._move_into_place()
        for file in files:
            if not file.name.startswith(running):
                with contextlib.suppress(OSError):  # the save is done, and the next tries again
                    file.unlink()

    def abandon(self) -> None:
        """Remove what it has written, unless it has taken effect."""
        with contextlib.suppress(OSError):
            if self.is_first:  # renamed first, so that no half-removed folder can take effect
                shutil.rmtree(self.place.rename(_beside(self.folder, _new_stamp())))
                return
            self.claim.unlink(missing_ok=True)
            current = self.folder / index.NAME
            if not (current.exists() and self.stamp.encode() in current.read_bytes()):
                for file in self.folder.glob(f"{self.stamp}_*{_DATA}"):
                    file.unlink(missing_ok=True)

    def _move_into_place(self) -> None:
        try:
            self.place.rename(self.folder)
        except OSError:
            if self.folder.exists() or not self.place.exists():
                raise CheckpointError(
                    f"another job is saving into {self.folder}: give each a folder of its own"
                ) from None
            raise
        _sync(self.folder.parent)


def _new_stamp() -> str:
    return uuid.uuid4().hex[:12]


def _beside(folder: Path, stamp: str) -> Path:
    return folder.with_name(f".{folder.name}.{stamp}{_CLAIM}")


def _is_ours(folder: Path) -> bool:
    """Whether it has a checkpoint, or no more than a new disk or an interrupted save has."""
    return folder.is_dir() and (
        (folder / index.NAME).is_file()
        or all(
            file.suffix in (_DATA, _CLAIM) or file.name.startswith((index.NAME, "lost+found"))
            for file in folder.iterdir()
        )
    )


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
