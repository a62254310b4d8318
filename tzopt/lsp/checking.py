"""Checking an editor's text, with the unsaved text of its bases, and placing what is found."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from lsprotocol import types
from pygls.uris import from_fs_path

from tzopt.diagnostics import Diagnostic, Report, Source, printable
from tzopt.lsp.document import Document
from tzopt.lsp.outline import Outline
from tzopt.lsp.recognise import is_ours
from tzopt.resolve.read import read
from tzopt.syntax.files import open_source

OpenFiles = Mapping[str, Document]
"""The editor's documents, by the `identity` of their paths."""

_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


def identity(path: str) -> str:
    """The same for every path to one file, through links too."""
    try:
        return os.path.normcase(os.path.realpath(path))
    except ValueError:  # no file can have this name
        return path


def uri_of(path: str, open_files: OpenFiles) -> str:
    """As the client spelt it if the file is open, so that it is not opened a second time."""
    if opened := open_files.get(identity(path)):
        return opened.uri
    return from_fs_path(printable(os.path.abspath(path))) or ""


@dataclass
class Checked:
    document: Document
    found: list[Diagnostic] = field(default_factory=list)
    bases: dict[str, Document] = field(default_factory=dict)
    """By the path that diagnostics give. One that could not be read is there, and empty."""

    @property
    def own(self) -> list[Diagnostic]:
        return [found for found in self.found if found.path == self.document.source.path]

    def for_editor(self, found: Diagnostic) -> types.Diagnostic:
        """A mistake in a base is shown on `extends`, and links to its own place."""
        message, related = f"{found.message}\nhelp: {found.help}", None
        if found.path == self.document.source.path:
            place = self.document.range(self.document.span_of(found))
        else:
            base, place = self.bases[found.path], self._extends
            message = f"{printable(os.path.basename(found.path))}:{found.line}: {message}"
            location = types.Location(base.uri, base.range(base.span_of(found)))
            related = [types.DiagnosticRelatedInformation(location, found.message)]
        return types.Diagnostic(
            range=place,
            message=message,
            severity=_SEVERITIES[found.severity],
            code=found.code,
            source="tzopt",
            related_information=related,
        )

    @cached_property
    def _extends(self) -> types.Range:
        source = self.document.source
        return self.document.range(Outline(source).extends or source.span())


def check(document: Document, open_files: OpenFiles) -> Checked:
    checked = Checked(document)

    def open_base(path: str, report: Report) -> Source:
        uri, opened = uri_of(path, open_files), open_files.get(identity(path))
        if opened:
            checked.bases[path] = opened
            return Source(path, opened.source.text)
        # Noted before it is read, so that a missing base is waited for too.
        checked.bases[path] = Document(uri, "", document.encoding)
        source = open_source(path, report)
        checked.bases[path] = Document(uri, source.text, document.encoding)
        return source

    if is_ours(document.source):
        checked.found = read(document.source, open_base=open_base).report.diagnostics
    return checked
