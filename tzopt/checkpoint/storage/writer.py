"""A save on all ranks. The folder has its old checkpoint until the new one is whole."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tzopt.checkpoint.storage.location import Location
from tzopt.checkpoint.storage.pieces import Pieces, Receipt
from tzopt.checkpoint.storage.save import DiskSave, NewFolderSave, Save, has_checkpoint, new_stamp
from tzopt.distributed.failure import fail_on_all_ranks
from tzopt.distributed.ranks import from_every_rank, own_rank, rank_count
from tzopt.snapshot import CheckpointError

T = TypeVar("T")

PATIENCE_SECONDS = 30 * 60
"""How long a save in the background waits for the other ranks, as long as a collective would."""


class Writer:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """On every rank. It changes nothing yet."""
        failure = f"nothing was saved in {os.fspath(path)}"
        self.failing_together = partial(fail_on_all_ranks, failure)
        self._rank, self._ranks, self._has_written = own_rank(), range(rank_count()), False
        with self.failing_together():
            folder = Location.of(path)
            would_replace = self._rank == 0 and has_checkpoint(folder)
        with self.failing_together():
            proposal = new_stamp(), os.path.exists(folder.path), would_replace
            stamp, exists, self.would_replace = from_every_rank(proposal)[0]
        on_disk = DiskSave if exists else NewFolderSave
        self._save = on_disk(folder, stamp) if folder.is_local else Save(folder, stamp)

    def write(self, state: dict[str, Any], weights_only: bool) -> None:
        with self._abandoning_on_failure():
            pieces = self._begin(state, weights_only)
            with self.failing_together():
                receipt = self._write_file(pieces)
            with self.failing_together():
                receipts = from_every_rank(receipt)
                if self._rank == 0:
                    self._commit(pieces, receipts)

    def prepare(self, state: dict[str, Any], weights_only: bool) -> Callable[[], None]:
        """It copies the state, and returns the rest of the work, which needs no collective."""
        with self._abandoning_on_failure():
            pieces = self._begin(state, weights_only)
            with self.failing_together():
                pieces.copy()
        return partial(self._write_alone, pieces)

    def _begin(self, state: dict[str, Any], weights_only: bool) -> Pieces:
        with self.failing_together():
            pieces = Pieces(state, weights_only)
        with self.failing_together():
            if self._rank == 0:
                self._save.begin()
        with self.failing_together():
            self._save.check_claim()
        return pieces

    def _write_file(self, pieces: Pieces) -> Receipt:
        try:
            receipt = pieces.write(self._save.file_of(self._rank))
        finally:
            self._save.check_claim()  # its loss would be the cause of any other error
        self._has_written = True
        return receipt

    def _commit(self, pieces: Pieces, receipts: list[Receipt]) -> None:
        files = [self._save.file_of(rank).name for rank in self._ranks]
        self._save.commit(pieces.index(files, receipts).to_bytes())

    def _write_alone(self, pieces: Pieces) -> None:
        """Training has the process groups, and may destroy them. So ranks talk through files."""
        save = self._save
        with self._abandoning_on_failure(), self.failing_together(is_collective=False):
            receipt = self._write_file(pieces)
            if self._rank == 0:
                receipts = [_wait_for(partial(self._read_receipt, r)) for r in self._ranks[1:]]
                save.remove([save.receipt_of(rank).name for rank in self._ranks[1:]])
                self._commit(pieces, [receipt, *receipts])
                return
            save.receipt_of(self._rank).write(json.dumps(receipt).encode())
            _wait_for(lambda: None if save.is_under_way() else True)
            if not save.has_taken_effect():
                save.check_claim()

    def _read_receipt(self, rank: int) -> Receipt | None:
        self._save.check_claim()
        try:
            receipt: Receipt = json.loads(self._save.receipt_of(rank).read())
        except (FileNotFoundError, ValueError):  # it is not there yet, or not whole
            return None
        return receipt

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._has_written and self._rank != 0 and not self._save.folder.is_local:
                # The first rank may be writing an index that names the files, and a store has no
                # way to stop that. So they are left for that rank to remove.
                self._save.remove([self._save.claim.name])
            else:
                self._save.abandon()
            raise


def _wait_for(look: Callable[[], T | None]) -> T:
    start = time.monotonic()
    while (found := look()) is None:
        if (waited := time.monotonic() - start) > PATIENCE_SECONDS:
            raise CheckpointError(f"another rank has not done its part of a save in {waited:.0f} s")
        time.sleep(min(0.01 + waited / 10, 2))
    return found
