"""A torch.distributed.checkpoint held open, checked, and read into live tensors."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.futures import Future

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.location import Location
from tzopt.checkpoint.storage.unpickling import load_value
from tzopt.distributed.failure import fail_on_all_ranks
from tzopt.distributed.ranks import from_every_rank, own_rank, rank_count
from tzopt.model.copying import Copy, RemoteTensor
from tzopt.snapshot import CheckpointError
from tzopt.torch_internals import put_at, tree_leaves, tree_map

Tree = dict[str, Any]
"""What was saved, nested as it was, with a `Stored` for each value."""

_MOST_OPEN_FILES = 256  # well within the usual limit of 1024
_BLOCK_BYTES = 2**22
_INDEXES = (index.NAME, f"model/{index.NAME}")
_TORCHEASYREC_FOLDERS = ("model", "optimizer", "dense_ema")


@dataclass(frozen=True)
class Stored:
    """A value that is still on the disk."""

    folder: _Folder
    key: str


@dataclass(frozen=True)
class StoredTensor(Stored, RemoteTensor):
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def copy_all(cls, copies: Sequence[Copy]) -> None:
        _read({stored: target for stored, target in copies if target is not None})


@contextmanager
def opened(path: str | os.PathLike[str], weights_only: bool) -> Iterator[Tree]:
    """On every rank. On a disk, a save into the folder meanwhile does not change what is read."""
    with ExitStack() as files:
        with fail_on_all_ranks(f"{os.fspath(path)} cannot be read"):
            places = _folders_of(Location.of(path))
            folders = {name: _Folder(place, files, weights_only) for name, place in places.items()}
            trees = {name: folder.tree() for name, folder in folders.items()}
        if len(set(from_every_rank(tuple(f.identity for f in folders.values())))) > 1:
            raise CheckpointError(
                f"the ranks see different checkpoints in {os.fspath(path)}: either they do not "
                "share that folder, or another job has just saved into it"
            )
        yield trees.get("", trees)


def verify(tree: Any) -> None:
    """On every rank. Each checks the values that only some need, and a share of the rest."""
    keys = {(stored.folder, stored.key) for stored in _stored_in(tree)}
    shared = set.intersection(*from_every_rank({key for _, key in keys}))
    folders = sorted({folder for folder, _ in keys}, key=lambda folder: folder.path.name)
    items = [(f, item) for f in folders for item in f.index.checksums if (f, item.fqn) in keys]
    items.sort(key=lambda pair: pair[0].place_of(pair[1]).length)  # for even shares
    with fail_on_all_ranks("the checkpoint cannot be read"):
        of_all = [pair for pair in items if pair[1].fqn in shared][own_rank() :: rank_count()]
        for folder, item in of_all + [pair for pair in items if pair[1].fqn not in shared]:
            folder.verify(item)


def with_small_values(tree: Any) -> Any:
    """The same, with all read but the tensors that have a dimension."""
    values: dict[Stored, Any] = {}
    for stored in _stored_in(tree):
        if not isinstance(stored, StoredTensor):
            values[stored] = None
        elif not stored.shape:
            values[stored] = torch.empty((), dtype=stored.dtype)
    _read(values)
    return tree_map(lambda leaf: values.get(leaf, leaf), tree)


def _read(values: dict[Stored, Any]) -> None:
    """Fill the tensors, and replace the other values."""
    for folder in dict.fromkeys(stored.folder for stored in values):
        inside = {stored.key: value for stored, value in values.items() if stored.folder is folder}
        folder.load(inside)
        values |= {stored: inside[stored.key] for stored in values if stored.folder is folder}


def _stored_in(tree: Any) -> list[Stored]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Stored)]


def _folders_of(path: Location) -> dict[str, Location]:
    """By their names in the tree. TorchEasyRec saves the parts of a checkpoint apart."""
    if (path / index.NAME).is_file():
        return {"": path}
    names = path.names()
    if "dynamicemb" in names:
        raise CheckpointError(f"{path} has dynamic embeddings, which tzopt does not train")
    if (path / "model" / index.NAME).is_file():
        return {name: path / name for name in _TORCHEASYREC_FOLDERS if name in names}
    indexes = ((name, path / name / inner) for name in names for inner in _INDEXES)
    times = {name: path.filesystem.modified(file.path) for name, file in indexes if file.is_file()}
    hint = ""
    if path.is_file():
        hint = ": read a file with `torch.load`, and see `optimizer.import_state`"
    elif times:
        hint = f": name one of those inside it, such as {path / max(times, key=times.__getitem__)}"
    raise CheckpointError(f"there is no checkpoint in {path}{hint}")


class _Folder(FileSystem):
    """On a disk an open file outlives its name, so a save cannot take it away."""

    def __init__(self, path: Location, files: ExitStack, weights_only: bool) -> None:
        self.path, self._weights_only = path, weights_only
        data = (path / index.NAME).read()
        self.identity = zlib.adler32(data)
        try:
            self.index = index.Index.from_bytes(data)
            sizes = self.index.file_sizes()
        except Exception as error:  # a damaged pickle may raise anything
            raise self._damaged(f"its index cannot be read, as {error}") from error
        self._open: dict[str, IO[bytes]] = {}
        for name, size in sizes.items():
            try:
                if (path / name).size() < size:
                    raise self._damaged(f"{name} is cut short")
                if path.is_local and len(self._open) < _MOST_OPEN_FILES:
                    self._open[name] = files.enter_context((path / name).open("rb"))
            except FileNotFoundError:
                if (path / index.NAME).read() != data:
                    message = f"another job has just saved into {path}: try again"
                    raise CheckpointError(message) from None
                raise self._damaged(f"{path / name} is missing") from None

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def create_stream(self, path: Any, mode: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        return (
            nullcontext(self._open[path]) if path in self._open else (self.path / path).open(mode)
        )

    def tree(self) -> Tree:
        tree: Tree = {}
        paths = self.index.metadata.planner_data or {}
        for key, item in self.index.metadata.state_dict_metadata.items():
            stored = Stored(self, key)
            if isinstance(item, dcp.TensorStorageMetadata):
                stored = StoredTensor(self, key, item.size, item.properties.dtype)
            put_at(tree, paths.get(key, (key,)), stored)
        return tree

    def place_of(self, item: MetadataIndex) -> Any:
        return self.index.metadata.storage_data[item]

    def verify(self, item: MetadataIndex) -> None:
        place, checksum = self.place_of(item), 0
        with self.create_stream(place.relative_path, "rb") as file:
            file.seek(place.offset)
            for left in range(place.length, 0, -_BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(left, _BLOCK_BYTES)), checksum)
        if checksum != self.index.checksums[item]:
            raise self._damaged(f"`{item.fqn}` in {place.relative_path} does not have its checksum")

    def load(self, values: dict[str, Any]) -> None:
        """Each rank reads for itself, so that we decide how a failure reaches the others."""
        # Told that a tensor was saved at its new size, torch fills the rows that it finds.
        items = {key: self.index.metadata.state_dict_metadata[key] for key in values}
        for key, item in items.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                items[key] = replace(item, size=values[key].size())
        reader = _Reader(self, replace(self.index.metadata, state_dict_metadata=items))
        dcp.load(values, storage_reader=reader, planner=_Planner(self._weights_only), no_dist=True)

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"the checkpoint in {self.path} is damaged: {how}. Use an earlier one, or another copy"
        )


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, weights_only: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        self.state_dict[key] = load_value(value, key, self._weights_only)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: _Folder, metadata: dcp.Metadata) -> None:
        super().__init__(".")
        self.fs, self._metadata = folder, metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:  # one by one, or torch keeps each while it reads the next
            super().read_data(replace(plan, items=[item]), planner)
        return super().read_data(replace(plan, items=[]), planner)
