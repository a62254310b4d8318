"""Writing torch.distributed.checkpoint's format in small pieces, each with a checksum.

torch's own writer keeps a copy of each tensor until its whole file is done, and its reader needs
room for a whole stored item.
"""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tzopt.checkpoint.storage.folder import Save, local_folder
from tzopt.checkpoint.storage.index import Index
from tzopt.distributed.failure import fail_on_all_ranks
from tzopt.distributed.ranks import from_every_rank, is_first_rank, own_rank
from tzopt.torch_internals import storage_info

_PIECE_BYTES = 4 * 2**20
_MOST_PIECES = 32  # of one shard, since torch holds each piece against each other one


def write(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """On every rank. The folder has its old checkpoint until the new one is whole."""
    failure, proposed = f"nothing was saved in {os.fspath(path)}", None
    with fail_on_all_ranks(failure):
        folder = local_folder(path)
        if is_first_rank():
            proposed = Save.into(folder)
    agreed = from_every_rank(proposed)[0]
    assert agreed
    save = replace(agreed, folder=folder)  # a rank may see the disk under another path
    try:
        with fail_on_all_ranks(failure):
            if is_first_rank():
                save.begin()
        with fail_on_all_ranks(failure):
            save.check_claim()
        with fail_on_all_ranks(failure):
            index = _write_files(save, state)
        with fail_on_all_ranks(failure):
            if index:
                save.commit(index.to_bytes())
    except BaseException:
        if is_first_rank():
            save.abandon()
        raise


def _write_files(save: Save, state: dict[str, Any]) -> Index | None:
    """Returns their index, on the first rank."""
    writer = _Writer(save.file_of(own_rank()))
    try:
        dcp.save(state, storage_writer=writer, planner=_InPieces())
    finally:
        save.check_claim()  # its loss would be the cause of any other error
    return writer.index


class _InPieces(dcp.DefaultSavePlanner):
    """It stores a large tensor as if it were sharded by rows."""

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self._rows: dict[MetadataIndex, tuple[WriteItem, slice]] = {}
        self.plan = replace(plan, items=[p for item in plan.items for p in self._pieces(item)])
        return self.plan

    def _pieces(self, item: WriteItem) -> Iterator[WriteItem]:
        whole = item.tensor_data
        size = whole.chunk.sizes.numel() * whole.properties.dtype.itemsize if whole else 0
        if whole is None or size <= _PIECE_BYTES:
            yield item
            return
        (first, *offsets), (rows, *sizes) = whole.chunk.offsets, whole.chunk.sizes
        step = -(-rows // min(_MOST_PIECES, -(-size // _PIECE_BYTES)))
        for start in range(0, rows, step):
            chunk = ChunkStorageMetadata(
                torch.Size([first + start, *offsets]), torch.Size([min(step, rows - start), *sizes])
            )
            index = MetadataIndex(item.index.fqn, chunk.offsets)
            self._rows[index] = item, slice(start, start + step)
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=replace(whole, chunk=chunk))

    def resolve_data(self, write_item: WriteItem) -> Any:
        whole, rows = self._rows.get(write_item.index, (write_item, None))
        data: Any = super().resolve_data(whole)
        return data if rows is None else data[rows]


class _Writer(dcp.FileSystemWriter):
    """It writes this rank's file. On the first rank, `index` then describes them all."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent)
        self._file = file
        self.index: Index | None = None

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan  # the base would make the folder, and warn of the old checkpoint

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with open(self._file, "wb") as file:
            for item in plan.items:
                with _as_stream(planner.resolve_data(item)).getbuffer() as data:
                    place = storage_info(self._file.name, file.tell(), len(data))
                    results.append(WriteResult(item.index, len(data), (place, zlib.crc32(data))))
                    file.write(data)
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        stored = {result.index: result.storage_data for of_rank in results for result in of_rank}
        metadata.storage_data = {item: place for item, (place, _) in stored.items()}
        self.index = Index(metadata, {item: checksum for item, (_, checksum) in stored.items()})


def _as_stream(data: torch.Tensor | io.BytesIO) -> io.BytesIO:
    if isinstance(data, io.BytesIO):
        return data
    stream = io.BytesIO()
    torch.save(data.detach().to("cpu", copy=True), stream)  # a view would bring all of its storage
    return stream
