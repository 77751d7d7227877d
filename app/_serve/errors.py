"""Turns every error into `{"error": {"code", "message"}}`, with the HTTP status for its code."""

import logging
from collections.abc import Mapping

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from callboard.contracts.errors import CallboardError

log = logging.getLogger("callboard.gateway")

_STATUSES = {
    400: (
        "bad_request",
        "bad_decision",
        "bad_file",
        "not_json",
        "too_deep",
        "unknown_flow",
        "unknown_step",
    ),
    403: ("forbidden",),
    404: ("unknown_task", "unknown_question", "unknown_file"),
    409: (
        "id_conflict",
        "already_decided",
        "not_asked",
        "not_failed",
        "unfinished",
        "session_busy",
        "too_many_signals",
    ),
    410: ("purged",),
    413: ("too_large",),
    422: ("input_refused",),
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes}
_ROUTING_CODES = {404: "not_found", 405: "method_not_allowed"}


class RefusalError(HTTPException):
    """An error with its HTTP status and headers."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        **facts: object,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.facts = code, facts

    @property
    def body(self) -> dict[str, object]:
        return {"error": {"code": self.code, "message": self.detail, **self.facts}}

    def response(self) -> Response:
        return json_response(self.body, self.status_code, self.headers)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def refusal_of(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case CallboardError(code=code) if code in _STATUS_OF:
            return RefusalError(_STATUS_OF[code], code, error.message)
        case CallboardError(code=code):
            # Such a message can name the server's files and addresses.
            log.error("A request could not be served: %s", error, extra={"facts": {"error": code}})
            return RefusalError(503, code, "The gateway cannot do this now. Its log says why.")
        case HTTPException(status_code=status):
            code = _ROUTING_CODES.get(status, "bad_request")
            return RefusalError(status, code, error.detail, error.headers)
        case RequestValidationError():
            faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
            return RefusalError(400, "bad_request", " ".join(faults))
        case ClientDisconnect():
            return RefusalError(400, "bad_request", "The body was cut short.")
    return RefusalError(500, "internal_error", "The gateway failed. Its log says why.")


def handle_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        return refusal_of(error).response()

    kinds = (CallboardError, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    for kind in kinds:
        app.add_exception_handler(kind, answer)
