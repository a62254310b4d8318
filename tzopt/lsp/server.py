"""The protocol's side: which documents are open, when to check them, and each request's answer."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from lsprotocol import types
from pygls.capabilities import get_capability
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

import tzopt
from tzopt.lsp.checking import Checked, OpenFiles, check, identity, uri_of
from tzopt.lsp.completion import Style, complete
from tzopt.lsp.document import Document
from tzopt.lsp.fields import hover_text
from tzopt.lsp.fixes import quick_fixes
from tzopt.lsp.lifecycle import Lifecycle
from tzopt.lsp.outline import Outline, Place
from tzopt.lsp.recognise import is_just_begun, is_ours

# Edits that came in during one check are all read before the next.
_PAUSE_SECONDS = 0.005
_WATCHED = "**/*.{config,txtpb,textproto,json}"


class Server(LanguageServer):
    protocol: Lifecycle

    def __init__(self) -> None:
        # Whole texts, since pygls splits lines at form feeds and the like, which clients do not,
        # and would then apply a partial edit in the wrong place.
        whole_texts = types.TextDocumentSyncKind.Full
        super().__init__("tzopt", tzopt.__version__, whole_texts, protocol_cls=Lifecycle)
        self.documents: dict[str, Document] = {}
        self._checked: dict[str, Checked] = {}
        self._due: dict[str, asyncio.TimerHandle] = {}

    @property
    def open_files(self) -> OpenFiles:
        return {identity(d.path): d for d in self.documents.values() if d.path}

    def update(self, uri: str, text: str, version: int) -> None:
        encoding = types.PositionEncodingKind(self.workspace.position_encoding or "utf-16").value
        self.documents[uri] = Document(uri, text, encoding, version)
        self._check_soon(uri)
        self.check_dependants(uri)

    def forget(self, uri: str) -> None:
        self.documents.pop(uri, None)
        self._checked.pop(uri, None)
        if due := self._due.pop(uri, None):
            due.cancel()
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        self.check_dependants(uri)  # they now read what is on the disk

    def check_dependants(self, uri: str) -> None:
        if path := to_fs_path(uri):
            for dependant, checked in self._checked.items():
                if checked.depends_on(path):
                    self._check_soon(dependant)

    def place_at(self, uri: str, position: types.Position) -> Place | None:
        document = self.documents.get(uri)
        if document and (is_ours(document.source) or is_just_begun(document.source)):
            return Outline(document.source, document.offset(position)).at_cursor
        return None

    def supports(self, capability: str) -> bool:
        return bool(get_capability(self.client_capabilities, capability))

    def markup(self, capability: str) -> types.MarkupKind:
        """The client lists the kinds that it can show, its favourite first."""
        kinds: Sequence[str] = get_capability(self.client_capabilities, capability) or ["plaintext"]
        return types.MarkupKind(kinds[0])

    def _check_soon(self, uri: str) -> None:
        if due := self._due.get(uri):
            due.cancel()
        self._due[uri] = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._check, uri)

    def _check(self, uri: str) -> None:
        del self._due[uri]
        if self.protocol.is_shut_down:
            return
        document = self.documents[uri]
        checked = self._checked[uri] = check(document, self.open_files)
        diagnostics = [checked.for_editor(found) for found in checked.found]
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri, diagnostics, document.version)
        )


def _watch_files(server: Server, _: types.InitializedParams) -> None:
    """A base may change outside the editor, as in a checkout."""
    if server.supports("workspace.did_change_watched_files.dynamic_registration"):
        options = types.DidChangeWatchedFilesRegistrationOptions(
            [types.FileSystemWatcher(_WATCHED)]
        )
        watch = types.Registration("bases", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        server.client_register_capability(types.RegistrationParams([watch]))


def _files_changed(server: Server, params: types.DidChangeWatchedFilesParams) -> None:
    for change in params.changes:
        server.check_dependants(change.uri)


def _opened(server: Server, params: types.DidOpenTextDocumentParams) -> None:
    item = params.text_document
    server.update(item.uri, item.text, item.version)


def _changed(server: Server, params: types.DidChangeTextDocumentParams) -> None:
    if params.content_changes:
        item = params.text_document
        server.update(item.uri, params.content_changes[-1].text, item.version)


def _closed(server: Server, params: types.DidCloseTextDocumentParams) -> None:
    server.forget(params.text_document.uri)


def _code_actions(server: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    document, kinds = server.documents.get(params.text_document.uri), params.context.only
    if not document or (kinds and types.CodeActionKind.QuickFix not in kinds):
        return []
    return list(quick_fixes(document, params.range, server.open_files))


def _completion(server: Server, params: types.CompletionParams) -> list[types.CompletionItem]:
    uri, item = params.text_document.uri, "text_document.completion.completion_item"
    if not (place := server.place_at(uri, params.position)):
        return []
    if params.context and params.context.trigger_character and not place.span.text:
        return []  # that quote closed a string
    markup = server.markup(f"{item}.documentation_format")
    style = Style(markup, snippets=server.supports(f"{item}.snippet_support"))
    return complete(server.documents[uri], place, style)


def _hover(server: Server, params: types.HoverParams) -> types.Hover | None:
    uri, markup = params.text_document.uri, server.markup("text_document.hover.content_format")
    place = server.place_at(uri, params.position)
    if place and (text := hover_text(place, markup)):
        return types.Hover(text, server.documents[uri].range(place.span))
    return None


def _definition(server: Server, params: types.DefinitionParams) -> types.Location | None:
    """From `extends` or its path, to the base."""
    uri, open_files = params.text_document.uri, server.open_files
    place = server.place_at(uri, params.position)
    if not (place and place.field and place.field.name == "extends"):
        return None
    # The compiler says which file it opens, so escapes in the path are read as it reads them.
    path = next(iter(check(server.documents[uri], open_files).bases), None)
    if path is None or not (identity(path) in open_files or os.path.isfile(path)):
        return None
    start = types.Position(0, 0)
    return types.Location(uri_of(path, open_files), types.Range(start, start))


def make_server() -> Server:
    server, quick_fix = Server(), types.CodeActionOptions([types.CodeActionKind.QuickFix])
    server.feature(types.INITIALIZED)(_watch_files)
    server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)(_files_changed)
    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(_opened)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(_changed)
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(_closed)
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, quick_fix)(_code_actions)
    server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(['"']))(_completion)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(_definition)
    return server
