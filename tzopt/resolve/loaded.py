"""What `load` knew of the messages that it returned: their places, and the warnings given.

With these, `build` points into the file, and does not repeat a warning. A message takes neither
attributes nor weak references, so the latest ones are kept here, and are known by identity.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from google.protobuf.message import Message

from tzopt.diagnostics import Diagnostic, Section
from tzopt.syntax import schema


class _Loaded(NamedTuple):
    message: Message
    as_loaded: bytes
    section: Section
    warnings: list[Diagnostic]


_latest: deque[_Loaded] = deque(maxlen=192)


def remember(config: Message, root: Section, warnings: list[Diagnostic]) -> None:
    blocks = [(getattr(config, name), root.child(name)) for name in schema.BLOCKS]
    for message, section in [(config, root), *blocks]:
        if section:
            _latest.append(_Loaded(message, message.SerializeToString(), section, warnings))


def recall(message: Message) -> tuple[Section | None, list[Diagnostic]]:
    """Its section, unless it was edited since, and what it has been warned of."""
    for known in list(_latest):
        if known.message is message:
            is_edited = message.SerializeToString() != known.as_loaded
            return None if is_edited else known.section, known.warnings
    return None, []
