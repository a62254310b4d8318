"""What `load` knew of the messages that it returned: their places, and the warnings given.

With these, `build` points into the file, and does not repeat a warning. They cannot go with the
message: it takes no attribute, subclass or weak reference, and an unknown field would make equal
configs unequal. So this does the work of a `WeakKeyDictionary`, by counting references. A message
is known by identity, for as long as the program holds it.
"""

from __future__ import annotations

import sys
import threading
from typing import NamedTuple

from google.protobuf.message import Message

from tzopt.diagnostics import Diagnostic, Section
from tzopt.syntax import schema


class _Record(NamedTuple):
    message: Message
    as_loaded: bytes
    section: Section
    warnings: list[Diagnostic]
    is_pipeline: bool
    allowed: tuple[str, ...]
    blocks: list[Message]
    """Those of a config. protobuf would drop one that nothing holds, and make it anew."""


class _Records:
    def __init__(self) -> None:
        self._by_id: dict[int, _Record] = {}
        self._sweep_at = 0
        self._lock = threading.Lock()

    def remember(
        self, config: Message, root: Section, warnings: list[Diagnostic], is_pipeline: bool
    ) -> None:
        messages, sections = [config], [root]
        for name in schema.BLOCKS:
            if section := root.child(name):  # an absent block would hold its config for good
                messages.append(getattr(config, name))
                sections.append(section)
        with self._lock:
            if len(self._by_id) >= self._sweep_at:
                self._forget_unheld()
            for message, section in zip(messages, sections, strict=True):
                blocks = messages[1:] if message is config else []
                as_loaded = message.SerializeToString()
                self._by_id[id(message)] = _Record(
                    message, as_loaded, section, warnings, is_pipeline, root["allow"] or (), blocks
                )

    def recall(self, message: Message) -> tuple[Section | None, list[Diagnostic], bool]:
        """Its section, unless it was edited since; its warnings; and whether it is a pipeline's."""
        if (record := self._by_id.get(id(message))) is None:
            return None, [], False
        is_edited = message.SerializeToString() != record.as_loaded
        return None if is_edited else record.section, record.warnings, record.is_pipeline

    def allowed_for(self, block: Message) -> tuple[str, ...]:
        """The `allow` of the config that it was loaded in."""
        record = self._by_id.get(id(block))
        return record.allowed if record else ()

    def _forget_unheld(self) -> None:
        # The count of an object that only a tuple holds differs between versions of Python.
        lone = (object(),)
        unheld = sys.getrefcount(lone[0])
        for key in list(self._by_id):  # a config comes before its blocks, and so lets go of them
            if sys.getrefcount(self._by_id[key].message) <= unheld:
                del self._by_id[key]
        self._sweep_at = 2 * len(self._by_id)  # so that a load takes constant time on average


_records = _Records()
remember, recall, allowed_for = _records.remember, _records.recall, _records.allowed_for
