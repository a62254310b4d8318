"""A checkpoint's index: torch's pickle, and after its end, where torch does not look, checksums.

They are in one file so that one rename replaces both.
"""

from __future__ import annotations

import json
import pickle
import struct
import zlib
from pathlib import PurePosixPath
from typing import NamedTuple

from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from tzopt.checkpoint.storage.unpickling import load_index

NAME = ".metadata"

_MARK = b"\ntzopt checksums\n"
_FOOTER = struct.Struct("<QI")
"""The pickle's length, and the checksum of all that is before the footer."""


def looks_like_one(data: bytes) -> bool:
    """Even if it is damaged, so that a save can replace it."""
    return data.endswith(_MARK) or b"torch.distributed.checkpoint.metadata" in data[:200]


class Index(NamedTuple):
    metadata: Metadata
    checksums: dict[MetadataIndex, int]
    """The CRC-32 of each stored item; none in format 1, or from a bare `dcp.save`."""

    def file_sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for place in self.metadata.storage_data.values():
            if (name := place.relative_path) != PurePosixPath(name).name or name in ("..", NAME):
                raise ValueError(f"it names {name}, which is no file of a checkpoint")
            sizes[name] = max(place.offset + place.length, sizes.get(name, 0))
        return sizes

    def to_bytes(self) -> bytes:
        pickled = pickle.dumps(self.metadata)
        checksums = [self.checksums[item] for item in self.metadata.storage_data]
        body = pickled + json.dumps(checksums).encode()
        return body + _FOOTER.pack(len(pickled), zlib.crc32(body)) + _MARK

    @classmethod
    def from_bytes(cls, data: bytes) -> Index:
        if data.endswith(pickle.STOP):
            return cls(load_index(data), {})
        end = len(data) - len(_MARK) - _FOOTER.size
        if end < 0 or not data.endswith(_MARK):
            raise ValueError("it is cut short")
        length, checksum = _FOOTER.unpack_from(data, end)
        if zlib.crc32(data[:end]) != checksum:
            raise ValueError("it does not have its checksum")
        checksums, metadata = json.loads(data[length:end]), load_index(data[:length])
        return cls(metadata, dict(zip(metadata.storage_data, checksums, strict=True)))
