"""Errors, spelled so that each API's clients understand them."""

import json
from http import HTTPStatus
from typing import Any

from vllm_cc.valve.pacer.routes import Api

_MESSAGES_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_MAX_QUOTED_BODY = 64 * 1024


class Failure(Exception):
    """An error for the client: a reply of its own, or the last event of a stream."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> "Failure":
        """For an upstream's reply that is no stream, when the client was promised one."""
        if status < HTTPStatus.BAD_REQUEST:
            return cls(HTTPStatus.BAD_GATEWAY, "The upstream server did not answer with a stream.")
        message = text = body[:_MAX_QUOTED_BODY].decode(errors="replace")
        try:
            error = json.loads(text)["error"]
            message = error if isinstance(error, str) else str(error["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return cls(status, message or f"The upstream server answered with status {status}.")

    def as_json(self, api: Api) -> bytes:
        return json.dumps(self._fields(api)).encode()

    def as_events(self, api: Api, sequence_number: int) -> bytes:
        fields = self._fields(api)
        if api is Api.RESPONSES:
            # The API defines the flat fields, but its SDK raises only on the nested `error`.
            fields |= fields["error"] | {"type": "error", "code": str(int(self.status))}
            fields["sequence_number"] = sequence_number
        event = b"data: %b\n\n" % json.dumps(fields).encode()
        if api in (Api.RESPONSES, Api.MESSAGES):
            return b"event: error\n" + event
        return event + b"data: [DONE]\n\n"

    def _fields(self, api: Api) -> dict[str, Any]:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        kind = "api_error" if is_ours else "invalid_request_error"
        error = {"message": self.message, "type": kind, "code": int(self.status)}
        if api is Api.MESSAGES:
            kind = _MESSAGES_ERROR_TYPES.get(self.status, kind)
            return {"type": "error", "error": error | {"type": kind}}
        return {"error": error | {"param": None}}
