"""YAML to a tree, through the nodes of PyYAML's safe loader, which keep their places."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import yaml

from tzopt.convert.keys import MAX_VALUES, TOO_MANY_VALUES
from tzopt.diagnostics import ConfigError, Report, Source, Span, quote
from tzopt.syntax.tree import MAX_DEPTH, Braces, Scalar, TreeEntry

MAX_LENGTH = 2**18  # PyYAML reads a few hundred kB a second

_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep", "look for an alias inside its own anchor"


def scan_yaml(source: Source, report: Report) -> Braces:
    if len(source.text) > MAX_LENGTH:
        message = f"YAML larger than {MAX_LENGTH >> 10} KiB"
        report.abandon("too-large", source.span(), message, TOO_MANY_VALUES[1])
    # One character for one: bytes that were not UTF-8, and the spaces of pasted text.
    text = source.text.translate({0xA0: " ", 0xDCA0: " "}).encode(errors="replace").decode()
    try:
        root = _Composer(text, source, report).get_single_node()
    except yaml.reader.ReaderError as error:
        message = f"YAML cannot hold the character {quote(text[error.position])}"
        report.abandon("syntax", source.span(error.position), message, "remove it")
    except yaml.MarkedYAMLError as error:
        span = source.span(error.problem_mark.index if error.problem_mark else 0)
        message = ", ".join(filter(None, [error.context, error.problem]))
        help = (
            "use spaces, not tabs" if span.text == "\t" else "check indentation, colons and quotes"
        )
        report.abandon("syntax", span, message[:300], help)
    except ConfigError:
        raise
    except (ValueError, OverflowError):
        report.abandon("syntax", source.span(), "an escape or a directive is wrong", "remove it")
    tree = _Walker(source, report).value(root, depth=0) if root else None
    if not isinstance(tree, Braces):
        message = "there are no `name: value` lines at the top level"
        report.abandon("wrong-format", source.span(), message, "check that this is the right file")
    return tree


class _Composer(yaml.SafeLoader):
    """It stops at the limits, since PyYAML takes seconds for a file that is dense or deep."""

    def __init__(self, text: str, source: Source, report: Report) -> None:
        super().__init__(text)
        self._source, self._report, self._values, self._depth = source, report, 0, 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._values += not is_key
        if self._values > MAX_VALUES or self._depth > MAX_DEPTH:
            problem = TOO_MANY_VALUES if self._values > MAX_VALUES else _TOO_DEEP
            self._report.abandon("too-large", self._source.span(self.index), *problem)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Walker:
    """It counts a node each time that an alias leads to it, and so what the file expands to."""

    def __init__(self, source: Source, report: Report) -> None:
        self._source, self._report, self._values = source, report, 0

    def value(self, node: yaml.Node, depth: int) -> Scalar | Braces:
        span = self._span(node)
        self._values += 1
        if self._values > MAX_VALUES:
            message, help = TOO_MANY_VALUES
            self._report.abandon("too-large", span, f"its aliases expand to {message}", help)
        if depth > MAX_DEPTH:
            self._report.abandon("too-large", span, *_TOO_DEEP)
        if node.tag not in yaml.SafeLoader.yaml_constructors:
            message = f"the tag {quote(node.tag.replace(_TAG, '!!'))} is not plain data"
            self._report.abandon("bad-value", span, message, "write the value without it")
        if isinstance(node, yaml.MappingNode):
            return Braces(self._entries(node, depth + 1), span)
        if isinstance(node, yaml.SequenceNode):
            items = [self.value(item, depth + 1) for item in node.value]
            return Braces([TreeEntry("", span, items, listed=True)], span)
        return _scalar(node, span)

    def _entries(self, node: yaml.MappingNode, depth: int) -> list[TreeEntry]:
        own: list[TreeEntry] = []
        merged: dict[str, TreeEntry] = {}
        for key, value in node.value:
            items = self._items(value, depth)
            if key.tag == f"{_TAG}merge":
                # Within one list the first base counts, and of two `<<` keys the last.
                for base in (item for item in reversed(items) if isinstance(item, Braces)):
                    merged.update((entry.name, entry) for entry in base.entries)
            elif isinstance(key, yaml.ScalarNode):
                is_list = isinstance(value, yaml.SequenceNode)
                own.append(TreeEntry(key.value, self._span(key), items, is_list))
        names = {entry.name for entry in own}
        return [entry for name, entry in merged.items() if name not in names] + own

    def _items(self, node: yaml.Node, depth: int) -> list[Scalar | Braces]:
        value = self.value(node, depth)
        is_list = isinstance(node, yaml.SequenceNode)
        return value.entries[0].values if is_list and isinstance(value, Braces) else [value]

    def _span(self, node: yaml.Node) -> Span:
        return self._source.span(node.start_mark.index, node.end_mark.index)


def _scalar(node: yaml.Node, span: Span) -> Scalar:
    """YAML's spellings, such as `yes`, `~` and `1_000`, become JSON's."""
    if node.tag == f"{_TAG}null":
        return Scalar("word", "null", span)
    if node.tag.removeprefix(_TAG) in ("bool", "int", "float") and len(node.value) < 100:
        with suppress(ValueError, LookupError):  # under a tag that does not suit it
            value = yaml.constructor.SafeConstructor().construct_object(node)
            return Scalar("word", str(value).lower(), span)
    return Scalar("string", node.value, span)
