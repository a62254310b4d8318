"""The protocol's side: which documents are open, when to check them, and each request's answer."""

from __future__ import annotations

import asyncio
import os

from lsprotocol import types
from pygls.capabilities import get_capability
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

import tzopt
from tzopt.lsp.checking import Checked, OpenFiles, check, identity, uri_of
from tzopt.lsp.completion import complete
from tzopt.lsp.document import Document
from tzopt.lsp.fields import about_field, about_value, marked_up
from tzopt.lsp.fixes import quick_fixes
from tzopt.lsp.lifecycle import Lifecycle
from tzopt.lsp.outline import Outline, Place
from tzopt.lsp.recognise import is_just_begun, is_ours

# Edits that came in during one check are all read before the next.
_PAUSE_SECONDS = 0.005
_WATCHED = types.FileSystemWatcher("**/*.{config,txtpb,textproto,json}")
_QUICK_FIX = types.CodeActionKind.QuickFix


class Server(LanguageServer):
    protocol: Lifecycle

    def __init__(self) -> None:
        # Whole texts, since pygls splits lines at form feeds and the like, which clients do not,
        # and would then apply a partial edit in the wrong place.
        whole_texts = types.TextDocumentSyncKind.Full
        super().__init__("tzopt", tzopt.__version__, whole_texts, protocol_cls=Lifecycle)
        self.documents: dict[str, Document] = {}
        self.checked: dict[str, Checked] = {}
        self._due: dict[str, asyncio.TimerHandle] = {}

    @property
    def open_files(self) -> OpenFiles:
        return {identity(d.path): d for d in self.documents.values() if d.path}

    def update(self, uri: str, text: str, version: int) -> None:
        encoding = types.PositionEncodingKind(self.workspace.position_encoding or "utf-16").value
        self.documents[uri] = Document(uri, text, encoding, version)
        self._check_soon(uri)
        self.check_dependants(uri)

    def check_dependants(self, uri: str) -> None:
        if path := to_fs_path(uri):
            for dependant, checked in self.checked.items():
                if identity(path) in map(identity, checked.bases):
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
        kinds = get_capability(self.client_capabilities, capability) or ["plaintext"]
        return types.MarkupKind(kinds[0])

    def publish(self, uri: str, found: list[types.Diagnostic], version: int | None = None) -> None:
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found, version))

    def _check_soon(self, uri: str) -> None:
        if due := self._due.get(uri):
            due.cancel()
        self._due[uri] = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._check, uri)

    def _check(self, uri: str) -> None:
        del self._due[uri]
        if (document := self.documents.get(uri)) and not self.protocol.is_shut_down:
            checked = self.checked[uri] = check(document, self.open_files)
            self.publish(uri, [checked.for_editor(d) for d in checked.found], document.version)


server = Server()


@server.feature(types.INITIALIZED)
def _watch_files(_: types.InitializedParams) -> None:
    """A base may change outside the editor, as in a checkout."""
    if server.supports("workspace.did_change_watched_files.dynamic_registration"):
        options = types.DidChangeWatchedFilesRegistrationOptions([_WATCHED])
        watch = types.Registration("bases", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        server.client_register_capability(types.RegistrationParams([watch]))


@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
def _files_changed(params: types.DidChangeWatchedFilesParams) -> None:
    for change in params.changes:
        server.check_dependants(change.uri)


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: types.DidOpenTextDocumentParams) -> None:
    item = params.text_document
    server.update(item.uri, item.text, item.version)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _changed(params: types.DidChangeTextDocumentParams) -> None:
    if params.content_changes:
        item = params.text_document
        server.update(item.uri, params.content_changes[-1].text, item.version)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.documents.pop(uri, None)
    server.checked.pop(uri, None)
    server.publish(uri, [])
    server.check_dependants(uri)  # they now read what is on the disk


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([_QUICK_FIX]))
def _code_actions(params: types.CodeActionParams) -> list[types.CodeAction]:
    document, kinds = server.documents.get(params.text_document.uri), params.context.only
    if not document or (kinds and _QUICK_FIX not in kinds):
        return []
    return list(quick_fixes(document, params.range, server.open_files))


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(['"']))
def _completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    uri, item = params.text_document.uri, "text_document.completion.completion_item"
    if not (place := server.place_at(uri, params.position)):
        return []
    if params.context and params.context.trigger_character and not place.span.text:
        return []  # that quote closed a string
    markup = server.markup(f"{item}.documentation_format")
    snippets = server.supports(f"{item}.snippet_support")
    return list(complete(server.documents[uri], place, markup, snippets))


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(params: types.HoverParams) -> types.Hover | None:
    uri, markup = params.text_document.uri, server.markup("text_document.hover.content_format")
    place = server.place_at(uri, params.position)
    if not (place and place.field and place.span.text):
        return None
    text, value = about_field(place.field), place.span.text.strip('"')
    if place.role == "value" and (meaning := about_value(place.field, value)):
        text = f"`{value}`: {meaning}\n\n{text}"
    return types.Hover(marked_up(text, markup), server.documents[uri].range(place.span))


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def _definition(params: types.DefinitionParams) -> types.Location | None:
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
