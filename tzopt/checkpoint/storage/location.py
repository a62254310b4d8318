"""A file or folder, on a disk or in any store that fsspec knows."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tzopt.snapshot import CheckpointError

_PROTOCOL = re.compile(r"^([A-Za-z][\w+.-]+):/(?!/)")  # `Path` leaves one of the two slashes


@dataclass(frozen=True)
class Location:
    filesystem: Any
    path: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Location:
        url = os.fspath(path)
        url = url if url.startswith("file:") else _PROTOCOL.sub(r"\1://", url)
        if "://" not in url and not url.startswith("file:"):
            return cls(LocalFileSystem(), Path(url).expanduser().resolve().as_posix())
        try:
            filesystem, inside = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:  # fsspec names the package
            raise CheckpointError(f"{url} cannot be reached: {error}") from error
        return cls(filesystem, inside.rstrip("/"))

    def __truediv__(self, name: str) -> Location:
        return Location(self.filesystem, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.filesystem.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def _fresh(self) -> Any:
        """A store's driver remembers listings, which another process may have outdated."""
        self.filesystem.invalidate_cache()
        return self.filesystem

    def is_file(self) -> bool:
        """fsspec's own `isfile` would take any failure of the store for a no."""
        try:
            path = os.path.realpath(self.path) if self.is_local else self.path
            return bool(self._fresh.info(path)["type"] == "file")
        except (FileNotFoundError, NotADirectoryError):
            return False

    def names(self) -> list[str]:
        """Of what is directly inside. A folder that does not exist has none."""
        if not self._fresh.isdir(self.path):
            return []
        found = (posixpath.basename(p.rstrip("/")) for p in self._fresh.ls(self.path, detail=False))
        return sorted(found)

    def size(self) -> int:
        return int(self._fresh.size(self.path))

    def open(self, mode: str) -> IO[bytes]:
        if self.is_local:
            return open(self.path, mode)
        # Reads are of pieces far apart, so a large read-ahead would be wasted.
        options = {"block_size": 2**20} if mode == "rb" else {}
        file: IO[bytes] = self.filesystem.open(self.path, mode, **options)
        return file

    def read(self) -> bytes:
        return bytes(self._fresh.cat_file(self.path))

    def write(self, data: bytes) -> None:
        self.filesystem.pipe_file(self.path, data)

    def remove(self) -> None:
        self.filesystem.rm_file(self.path)
