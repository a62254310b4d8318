"""Replacing a checkpoint on a disk, in one step.

A save writes files of its own beside the old ones, and takes effect by renaming its *claim*, a file
that it made at its start, over the index. A save begins by removing other saves' claims. Whether
those were killed or are still running, they can then never take effect, so their files can go. That
needs no lock, which a killed job could leave behind and many shared disks do not have.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.location import Location
from tzopt.checkpoint.storage.save import CLAIM, Save, new_stamp, stamp_of
from tzopt.snapshot import CheckpointError


@dataclass(frozen=True)
class DiskSave(Save):
    is_first: bool = False
    """Then it is written beside `folder`, which so never exists without a checkpoint in it."""

    @property
    def place(self) -> Location:
        return self._beside(self.stamp) if self.is_first else self.folder

    def _beside(self, stamp: str) -> Location:
        name = f".{self.folder.name}.{stamp}{CLAIM}"
        return Location(self.folder.filesystem, Path(self.folder.path).with_name(name).as_posix())

    def begin(self) -> None:
        folder = Path(self.folder.path)
        for stamp in self._running(self.folder):
            DiskSave(self.folder, stamp).abandon()
        for other in folder.parent.glob(f".{glob.escape(folder.name)}.*{CLAIM}"):
            if other.name == self._beside(stamp := other.stem.rpartition(".")[2]).name:
                DiskSave(self.folder, stamp, is_first=True).abandon()
        Path(self.place.path).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # `check_claim` says why
            Path(self.claim.path).touch()

    @staticmethod
    def _running(place: Location) -> list[str]:
        claims = (name for name in place.names() if name.endswith(CLAIM))
        return [stamp for name in claims if (stamp := stamp_of(name))]

    def commit(self, new_index: bytes) -> None:
        # In this order: a file that is listed before its claim is found gone is of a finished save.
        old = {name for name in self.place.names() if stamp_of(name)} | self.files_of_the_old()
        running, place = self._running(self.place), Path(self.place.path)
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
        if self.is_first:
            self._move_into_place()
        for name in old:
            if stamp_of(name) not in running:
                with contextlib.suppress(OSError):  # the save is done, and the next tries again
                    Path(self.folder.path, name).unlink()

    def is_under_way(self) -> bool:
        return os.path.exists(self.place.path) if self.is_first else super().is_under_way()

    def abandon(self) -> None:
        if not self.is_first:
            super().abandon()
            return
        with contextlib.suppress(OSError):  # renamed first, so that no half of it can take effect
            shutil.rmtree(Path(self.place.path).rename(self._beside(new_stamp()).path))

    def _move_into_place(self) -> None:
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


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
