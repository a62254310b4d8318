"""A state dict in torch.distributed.checkpoint's format, in small pieces, each with a checksum.

torch's own writer keeps a copy of each tensor until its whole file is done, and its reader needs
room for a whole stored item.
"""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tzopt.checkpoint.storage.index import Index
from tzopt.checkpoint.storage.location import Location
from tzopt.checkpoint.storage.unpickling import load_value
from tzopt.model.tensors import bare
from tzopt.torch_internals import storage_info

_PIECE_BYTES = 4 * 2**20
_MOST_PIECES = 32  # of one shard, since torch holds each piece against each other one

Receipt = list[tuple[int, int]]
"""The length and the checksum of each piece in one rank's file."""


class Pieces(dcp.FileSystemWriter):
    """This rank's share of a save. `dcp.save` plans it, and we write it when we choose to."""

    def __init__(self, state: dict[str, Any], weights_only: bool) -> None:
        """On every rank. It still holds the live tensors."""
        super().__init__(".")
        self._weights_only = weights_only
        self._values: list[Tensor | io.BytesIO] = []
        dcp.save(state, storage_writer=self, planner=_InPieces())

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan  # the base would make its folder, and look for a checkpoint there

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        for item in plan.items:
            self._values.append(value := planner.resolve_data(item))
            if self._weights_only and isinstance(value, io.BytesIO):  # or no load would take it
                load_value(io.BytesIO(value.getvalue()), item.index.fqn, weights_only=True)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(item.index, 0, None) for item in plan.items])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Only the first rank gets this call."""
        self._metadata = replace(metadata, storage_meta=None)
        self._items_by_rank = [[result.index for result in of_rank] for of_rank in results]

    def copy(self) -> None:
        """After this, training may go on."""
        self._values = [_copied(v) if isinstance(v, Tensor) else v for v in self._values]

    def write(self, location: Location) -> Receipt:
        receipt = []
        self._values.reverse()
        with location.open("wb") as file:
            while self._values:
                receipt.append(_Checksummed(file).store(self._values.pop()))
            if location.is_local:
                file.flush()
                os.fsync(file.fileno())
        return receipt

    def index(self, files: list[str], receipts: list[Receipt]) -> Index:
        """On the first rank, from every rank's file."""
        places, checksums = {}, {}
        for file, items, receipt in zip(files, self._items_by_rank, receipts, strict=True):
            offset = 0
            for item, (length, checksum) in zip(items, receipt, strict=True):
                places[item], checksums[item] = storage_info(file, offset, length), checksum
                offset += length
        return Index(replace(self._metadata, storage_data=places), checksums)


class _Checksummed:
    """One piece on its way into a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._length, self._checksum = file, 0, 0
        self._failure: BaseException | None = None

    def store(self, value: Tensor | io.BytesIO) -> tuple[int, int]:
        if isinstance(value, io.BytesIO):
            self.write(value.getvalue())
        else:
            torch.save(_alone(value), self)  # type: ignore[arg-type]
        if self._failure:
            raise self._failure
        return self._length, self._checksum

    def write(self, data: bytes) -> int:
        self._length, self._checksum = self._length + len(data), zlib.crc32(data, self._checksum)
        try:
            if not self._failure:
                self._file.write(data)
        except BaseException as error:  # torch would hide it behind an error of its own
            self._failure = error
        return len(data)

    def flush(self) -> None:
        """torch calls it after each piece, which is too often for a store."""


def _alone(tensor: Tensor) -> Tensor:
    """On a storage that has nothing else, without a copy if that can be done."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous() and tensor.numel()):
        return _copied(tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    start = int(tensor.storage_offset()) * tensor.element_size()
    memory = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(memory, 0, tensor.shape, tensor.stride())


def _copied(tensor: Tensor) -> Tensor:
    return bare(tensor.detach().to("cpu", copy=True))  # a view would bring all of its storage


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
