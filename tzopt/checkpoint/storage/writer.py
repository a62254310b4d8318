"""A save on all ranks. The folder has its old checkpoint until the new one is whole."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.disk import DiskSave
from tzopt.checkpoint.storage.location import Location
from tzopt.checkpoint.storage.pieces import Pieces, Receipt
from tzopt.checkpoint.storage.save import Save, check_is_free, new_stamp
from tzopt.checkpoint.storage.store import StoreSave
from tzopt.distributed.failure import fail_on_all_ranks
from tzopt.distributed.ranks import from_every_rank, is_first_rank, own_rank, rank_count
from tzopt.snapshot import CheckpointError

T = TypeVar("T")

PATIENCE_SECONDS = 30 * 60
"""How long a save in the background waits for the other ranks, as long as a collective would."""


class Writer:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """On every rank. It changes nothing yet."""
        self._failure = f"nothing was saved in {os.fspath(path)}"
        self._rank, self._ranks = own_rank(), range(rank_count())
        proposed = None
        with self.failing_together():
            folder = Location.of(path)
            if is_first_rank():
                check_is_free(folder)
                proposed = new_stamp(), os.path.exists(folder.path), (folder / index.NAME).is_file()
        with self.failing_together():
            agreed = from_every_rank(proposed)[0]
        assert agreed
        stamp, exists, self.would_replace = agreed
        self._save: Save = (
            DiskSave(folder, stamp, not exists) if folder.is_local else StoreSave(folder, stamp)
        )

    def failing_together(self) -> AbstractContextManager[None]:
        return fail_on_all_ranks(self._failure)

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
            return pieces.write(self._save.file_of(self._rank))
        finally:
            self._save.check_claim()  # its loss would be the cause of any other error

    def _commit(self, pieces: Pieces, receipts: list[Receipt]) -> None:
        files = [self._save.file_of(rank).name for rank in self._ranks]
        self._save.commit(pieces.index(files, receipts).to_bytes())

    def _write_alone(self, pieces: Pieces) -> None:
        """Training has the process groups, and may destroy them. So ranks talk through files."""
        save = self._save
        with self._abandoning_on_failure(), fail_on_all_ranks(self._failure, is_collective=False):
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
            self._save.abandon()
            raise


def _wait_for(look: Callable[[], T | None]) -> T:
    start = time.monotonic()
    while (found := look()) is None:
        if (waited := time.monotonic() - start) > PATIENCE_SECONDS:
            raise CheckpointError(f"another rank has not done its part of a save in {waited:.0f} s")
        time.sleep(min(0.01 + waited / 10, 2))
    return found
