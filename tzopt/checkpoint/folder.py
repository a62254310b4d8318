"""A checkpoint's folder on disk: replacing it in one step, and reading its index."""

from __future__ import annotations

import dataclasses
import os
import pickle
import shutil
import uuid
from pathlib import Path

import torch.distributed.checkpoint as dcp

from tzopt.stateful import CheckpointError

_METADATA = ".metadata"
_DATA = "*.distcp"


def read_metadata(folder: Path) -> dcp.Metadata:
    if not (folder / _METADATA).is_file():
        raise CheckpointError(f"there is no checkpoint in {folder}")
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"the checkpoint in {folder} is damaged: {error}") from error
    sizes = {file.name: file.stat().st_size for file in folder.glob(_DATA)}
    for item in metadata.storage_data.values():
        if sizes.get(item.relative_path, -1) < item.offset + item.length:
            raise CheckpointError(f"{folder / item.relative_path} is missing or cut short")
    return metadata


def prepare(folder: Path, staging: Path) -> None:
    if folder.exists() and not ((folder / _METADATA).is_file() or _is_debris(folder)):
        raise CheckpointError(f"{folder} holds something other than a checkpoint: name another")
    if staging.exists():
        if not _is_debris(staging):
            raise CheckpointError(f"{staging} is in the way of the save: move it")
        shutil.rmtree(staging)


def _is_debris(folder: Path) -> bool:
    """Whether a folder has nothing but what an interrupted save may leave."""
    return folder.is_dir() and all(
        file.match(_DATA) or file.name.startswith(_METADATA) for file in folder.iterdir()
    )


def commit(staging: Path, folder: Path) -> None:
    """One rename takes effect: of the folder, or over an old checkpoint that of its index."""
    if not folder.exists():
        staging.rename(folder)
        return
    metadata, stamp = dcp.FileSystemReader(staging).read_metadata(), uuid.uuid4().hex[:8]
    for key, item in metadata.storage_data.items():
        metadata.storage_data[key] = dataclasses.replace(
            item, relative_path=stamp + item.relative_path
        )
    with open(staging / _METADATA, "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    old = list(folder.glob(_DATA))
    for data in list(staging.glob(_DATA)):
        data.rename(folder / (stamp + data.name))
    (staging / _METADATA).replace(folder / _METADATA)
    for data in old:
        data.unlink()
    shutil.rmtree(staging)
