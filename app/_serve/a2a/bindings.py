"""JSON-RPC and HTTP+JSON: how each names an operation, and writes a result or an error."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from a2a.utils import errors as a2a
from a2a.utils.constants import A2A_JSON_MEDIA_TYPE, PROTOCOL_VERSION_1_0, VERSION_HEADER
from a2a.utils.error_handlers import ERROR_INFO_TYPE, build_error_details, build_rest_error_payload
from fastapi import Request, Response

from callboard._serve.bodies import body_of
from callboard._serve.errors import RefusalError, refusal_of
from callboard._serve.sse import frame
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError

REFUSALS = (a2a.A2AError, CallboardError, RefusalError)
JSON = "application/json"
_SERVER_ERROR = -32000
_RPC_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
"""A2A has no errors for these, so they keep their HTTP status in both bindings."""
_PATHS = (
    ("POST", "message:send", "SendMessage"),
    ("POST", "message:stream", "SendStreamingMessage"),
    ("GET", "tasks", "ListTasks"),
    ("GET", "extendedAgentCard", "GetExtendedAgentCard"),
    ("GET POST DELETE", "tasks/.+/pushNotificationConfigs(/.*)?", "GetTaskPushNotificationConfig"),
    ("POST", "tasks/(?P<id>.+):cancel", "CancelTask"),
    ("GET POST", "tasks/(?P<id>.+):subscribe", "SubscribeToTask"),
    ("GET", "tasks/(?P<id>.+)", "GetTask"),
)


class Call(NamedTuple):
    method: str
    params: dict[str, Json]


class Binding(ABC):
    def __init__(self, request: Request) -> None:
        self._request = request

    async def read(self) -> Call:
        call = await self._call()
        request = self._request
        version = request.headers.get(VERSION_HEADER) or request.query_params.get(VERSION_HEADER)
        if (version or "").split(".")[:2] != PROTOCOL_VERSION_1_0.split("."):
            asked = repr(version[:20]) if version else "0.3, which is what no version means"
            cure = f"Send the header `{VERSION_HEADER}: {PROTOCOL_VERSION_1_0}`."
            raise a2a.VersionNotSupportedError(f"This agent does not speak A2A {asked}. {cure}")
        return call

    def answer(self, result: Json) -> Response:
        return self._response(self._success(result), 200)

    def refuse(self, error: Exception) -> Response:
        error = _translated(error)
        headers = error.headers if isinstance(error, RefusalError) else None
        return self._response(*self._failure(error), headers)

    def event(self, result: Json) -> bytes:
        return frame(self._success(result))

    def error_event(self, error: Exception) -> bytes:
        return frame(self._failure(_translated(error))[0], event="error")

    @property
    def _is_marked_as_json(self) -> bool:
        given = self._request.headers.get("content-type", JSON).partition(";")[0]
        return given.strip().lower() in (JSON, A2A_JSON_MEDIA_TYPE)

    async def _body(self) -> Json:
        if not self._is_marked_as_json and await self._request.body():
            cure = f"Send the header `Content-Type: {JSON}`."
            raise a2a.ContentTypeNotSupportedError(f"The body is not marked as JSON. {cure}")
        body: Any = Any
        return await body_of(self._request, body)

    def _response(self, body: Json, status: int, headers: Any = None) -> Response:
        return Response(msgspec.json.encode(body), status, headers, self._media_type())

    def _media_type(self) -> str:
        return JSON

    @abstractmethod
    async def _call(self) -> Call: ...

    @abstractmethod
    def _success(self, result: Json) -> Json: ...

    @abstractmethod
    def _failure(self, error: a2a.A2AError | RefusalError) -> tuple[Json, int]:
        """Return the body and the HTTP status."""


class JsonRpc(Binding):
    _id: Json = None

    async def _call(self) -> Call:
        try:
            body = await self._body()
        except CallboardError as error:
            raise a2a.JSONParseError(error.message) if error.code == "not_json" else error from None
        if not isinstance(body, dict):
            raise a2a.InvalidRequestError("Send one JSON-RPC request, as an object, and no batch.")
        if type(id := body.get("id")) not in (str, int, float, type(None)):
            raise a2a.InvalidRequestError("A request's `id` is text or a number.")
        self._id, method, params = id, body.get("method"), body.get("params")
        if body.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise a2a.InvalidRequestError('A request has `jsonrpc`, which is "2.0", and `method`.')
        if not isinstance(params, dict | None):
            raise a2a.InvalidParamsError("`params` is an object.")
        return Call(method, params or {})

    def _success(self, result: Json) -> Json:
        return {"jsonrpc": "2.0", "id": self._id, "result": result}

    def _failure(self, error: a2a.A2AError | RefusalError) -> tuple[Json, int]:
        if isinstance(error, RefusalError):
            status = error.status_code
            fault = {"code": _SERVER_ERROR, "message": error.detail, "data": _details(error)}
        else:
            status, code = 200, a2a.JSON_RPC_ERROR_CODE_MAP[type(error)]
            fault = {"code": code, "message": error.message, "data": build_error_details(error)}
        return {"jsonrpc": "2.0", "id": self._id, "error": fault}, status


class Rest(Binding):
    async def _call(self) -> Call:
        request = self._request
        method, named = self._operation()
        given = await self._body() if request.method == "POST" else _query_of(request)
        if not isinstance(given, dict):
            raise a2a.InvalidRequestError("The body is a JSON object.")
        return Call(method, given | named)

    def _operation(self) -> tuple[str, dict[str, str]]:
        # The undecoded path, so that an id may hold a colon or a slash.
        path = self._request.scope["raw_path"].decode("latin-1").removeprefix("/a2a/")
        for tenant in ("", "(?P<tenant>[^/]+)/"):
            for verbs, pattern, method in _PATHS:
                match = re.fullmatch(tenant + pattern, path)
                if match and self._request.method in verbs.split():
                    return method, {key: unquote(each) for key, each in match.groupdict().items()}
        raise a2a.MethodNotFoundError(f"A2A has no {self._request.method} /{path[:100]}.")

    def _success(self, result: Json) -> Json:
        return result

    def _failure(self, error: a2a.A2AError | RefusalError) -> tuple[Json, int]:
        if isinstance(error, a2a.A2AError):
            body = build_rest_error_payload(error)
            if isinstance(error, a2a.ContentTypeNotSupportedError) and not self._is_marked_as_json:
                body["error"]["code"] = 415  # The fault is HTTP's, and not a part's.
            return body, body["error"]["code"]
        code = error.status_code
        fault = {"code": code, "status": _RPC_STATUSES.get(code, "INTERNAL")}
        return {"error": fault | {"message": error.detail, "details": _details(error)}}, code

    def _media_type(self) -> str:
        """Clients of 1.0.0 know only plain JSON."""
        named = (self._request.headers.get(name, "") for name in ("accept", "content-type"))
        return A2A_JSON_MEDIA_TYPE if any(A2A_JSON_MEDIA_TYPE in each for each in named) else JSON


def binding_of(request: Request) -> Binding:
    is_rpc = request.method == "POST" and not request.path_params.get("operation")
    return JsonRpc(request) if is_rpc else Rest(request)


def _query_of(request: Request) -> dict[str, Json]:
    query: dict[str, Json] = dict(request.query_params)
    if (flag := query.get("includeArtifacts", "").lower()) in ("true", "false"):
        query["includeArtifacts"] = flag == "true"
    return query


def _translated(error: Exception) -> a2a.A2AError | RefusalError:
    if isinstance(error, a2a.A2AError):
        return error
    refusal = refusal_of(error)
    if refusal.status_code in _RPC_STATUSES or refusal.status_code >= 500:
        return refusal
    is_missing = refusal.code in ("unknown_task", "purged")
    kind = a2a.TaskNotFoundError if is_missing else a2a.InvalidParamsError
    return kind(refusal.detail, {"code": refusal.code})


def _details(refusal: RefusalError) -> Json:
    info = {"@type": ERROR_INFO_TYPE, "reason": refusal.code.upper(), "domain": "callboard"}
    return [info | {"metadata": {"code": refusal.code}}]
