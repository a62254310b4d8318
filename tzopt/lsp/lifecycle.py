"""The protocol's rules for `initialize`, `shutdown` and `exit`, which pygls leaves to servers."""

from __future__ import annotations

from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.protocol import LanguageServerProtocol

_Codes = types.ErrorCodes


class Lifecycle(LanguageServerProtocol):
    is_initialized = False
    is_shut_down = False
    exit_status = 0

    def handle_message(self, message: Any) -> None:
        method = getattr(message, "method", None)  # a response has none
        if method == types.EXIT:
            self.exit_status = 0 if self.is_shut_down else 1
        elif method and (refusal := self._refusal(method)):
            if hasattr(message, "id"):  # a notification is dropped
                self._send_response(message.id, error=refusal)
            return
        self.is_initialized |= method == types.INITIALIZE
        self.is_shut_down |= method == types.SHUTDOWN
        super().handle_message(message)

    def structure_message(self, data: dict[str, Any]) -> Any:
        """pygls only logs a request that it cannot read, and the client would wait for ever."""
        try:
            return super().structure_message(data)
        except JsonRpcException as error:
            if "id" in data and "method" in data:
                refusal = self._refusal(data["method"]) or error.to_response_error()
                self._send_response(data["id"], error=refusal)
            raise

    def _refusal(self, method: str) -> types.ResponseError | None:
        if self.is_shut_down:
            return types.ResponseError(_Codes.InvalidRequest, "the server is shut down")
        if method == types.INITIALIZE and self.is_initialized:
            return types.ResponseError(_Codes.InvalidRequest, "`initialize` may come only once")
        if method != types.INITIALIZE and not self.is_initialized:
            return types.ResponseError(_Codes.ServerNotInitialized, "send `initialize` first")
        return None
