"""The save that an optimizer may have under way while training goes on."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, thread, wait  # noqa: F401 - see `start`
from typing import Any

logger = logging.getLogger("tzopt")


class _Saving(Future[None]):
    is_reported = False

    def result(self, timeout: float | None = None) -> None:
        wait([self], timeout)
        self.is_reported = self.done()
        super().result(0)


class BackgroundSave:
    def __init__(self) -> None:
        self._saving: _Saving | None = None

    def start(self, work: Callable[[], None]) -> Future[None]:
        if self._saving is None:
            # A store's driver needs thread pools, which close before `atexit`'s functions run, but
            # after those that were registered here since `thread` was imported.
            threading._register_atexit(self._finish_at_exit)  # type: ignore[attr-defined]  # noqa: SLF001
        self._saving = saving = _Saving()
        saving.set_running_or_notify_cancel()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                saving.set_exception(error)
            else:
                saving.set_result(None)

        threading.Thread(target=run, name="tzopt-save").start()
        return saving

    def finish(self) -> None:
        """Wait for it, and raise its failure if nothing has yet."""
        if self._saving and not self._saving.is_reported:
            self._saving.result()

    def _finish_at_exit(self) -> None:
        try:
            self.finish()
        except Exception as error:
            logger.error("the last save has failed: %s", error)

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundSave, ()
