"""Replacing a checkpoint in an object store, which has no rename.

An object appears whole or not at all, so a save takes effect by writing the index last. It cannot
stop another save from taking effect later. So it removes only the files of the checkpoint that it
has replaced, and those of saves that began too long ago to be still running.
"""

from __future__ import annotations

import contextlib
import time

from tzopt.checkpoint.storage import index
from tzopt.checkpoint.storage.save import Save, stamp_of

_LONGEST_SAVE_SECONDS = 24 * 3600


class StoreSave(Save):
    def begin(self) -> None:
        # Only a store with real folders needs one. With its parents, s3fs would make the bucket.
        with contextlib.suppress(OSError):
            self.folder.filesystem.mkdir(self.folder.path, create_parents=False)
        self.claim.write(b"")

    def commit(self, new_index: bytes) -> None:
        names = self.folder.names()
        old = self.files_of_the_old() | set(filter(self._is_given_up, names))
        self.check_claim()
        (self.folder / index.NAME).write(new_index)
        self.remove([*sorted(old), self.claim.name])

    def _is_given_up(self, name: str) -> bool:
        stamp = stamp_of(name)
        if stamp is None or stamp == self.stamp:
            return False
        return int(stamp[:8], 16) < time.time() - _LONGEST_SAVE_SECONDS
