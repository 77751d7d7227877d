"""The sessions of MCP before 2026, over HTTP, on replicas that share no memory.

The SDK keeps a session in one process. Here its id holds all that there is to know, which is
whether the client has forms. A form's answer and a cancellation are requests of their own, and may
reach any replica. So a form's id is its task and question, sealed, and a task's metadata names the
call that submitted it. What this process remembers of its own calls only makes things quicker.
"""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import mcp_types as types
import msgspec
from fastapi import Request, Response
from mcp.server.request_state import InvalidRequestState
from mcp.shared.exceptions import MCPError
from mcp_types.methods import serialize_server_result
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import BaseModel, ValidationError

from callboard._serve.errors import RefusalError
from callboard._serve.mcp.call import CALL_KEY, CANCELLED, Call, Channel, cancel_unless_waiting
from callboard._serve.mcp.naming import PREFIX
from callboard._serve.mcp.peer import Answered, Peer
from callboard._serve.mcp.server import shows_forms
from callboard._serve.sse import EventStream, Write, frame
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Submit
from callboard.contracts.status import Question
from callboard.contracts.values import digest

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
MOST_SEARCHED = 1000
"""The running tasks among which another replica's call is looked for."""
_SESSION, _VERSION = "mcp-session-id", "mcp-protocol-version"
_WITH_FORMS = ".forms"
_UNSTATED_VERSION = "2025-03-26"


def is_of_a_session(request: Request) -> bool:
    return request.headers.get(_VERSION, _UNSTATED_VERSION) in HANDSHAKE_PROTOCOL_VERSIONS


class Sessions:
    def __init__(self) -> None:
        self.calls: dict[str, tuple[Call, asyncio.Event]] = {}
        """The calls under way here, by name, each with the event that ends its response."""
        self.forms: dict[str, asyncio.Queue[Answered]] = {}

    async def respond(
        self, request: Request, peer: Peer, body: bytes, by_sdk: Response
    ) -> Response:
        session = request.headers.get(_SESSION, "")
        try:
            match message := types.jsonrpc_message_adapter.validate_json(body, by_name=False):
                case types.JSONRPCRequest(method="initialize"):
                    client = _params(types.InitializeRequestParams, message.params).capabilities
                    mark = _WITH_FORMS * shows_forms(client)
                    by_sdk.headers[_SESSION] = secrets.token_urlsafe(16) + mark
                case types.JSONRPCRequest(method="tools/call"):
                    return _CallStream(self, request, peer, message)
                case types.JSONRPCNotification(method="notifications/cancelled") if session:
                    id = _params(types.CancelledNotificationParams, message.params).request_id
                    await self._cancel(peer, _name_of(peer, session, id))
                case types.JSONRPCResponse() | types.JSONRPCError():
                    await self._answer(peer, message)
                    return Response(status_code=202)
        except ValidationError:
            pass  # The SDK says what is wrong.
        return by_sdk

    async def _answer(self, peer: Peer, reply: types.JSONRPCResponse | types.JSONRPCError) -> None:
        try:
            task, question = msgspec.json.decode(peer.unseal(str(reply.id)), type=tuple[str, str])
        except (InvalidRequestState, msgspec.DecodeError):
            message = "This identity was sent no form with that id. Call the tool again."
            raise CallboardError("bad_request", message) from None
        answered = Answered()
        if isinstance(reply, types.JSONRPCResponse):
            try:
                filled = _params(types.ElicitResult, reply.result)
                answered = await peer.answer(await peer.task(task), question, filled)
            except ValidationError:
                answered = Answered(fault="The reply is not the result of an elicitation.")
        if waiting := self.forms.get(str(reply.id)):
            waiting.put_nowait(answered)
        elif answered.fault:
            raise CallboardError("bad_decision", answered.fault)

    async def _cancel(self, peer: Peer, name: str) -> None:
        if name in self.calls:
            call, ended = self.calls[name]
            ended.set()
            return await call.cancel()
        tasks = peer.tasks
        running, _ = await tasks.listing.page(TaskFilter("running"), MOST_SEARCHED, None)
        for status in running:
            if status.submitter == tasks.access.identity and status.result.id.startswith(PREFIX):
                for first in await tasks.requests.earliest(status.task):
                    if isinstance(first.body, Submit) and first.body.metadata.get(CALL_KEY) == name:
                        return await cancel_unless_waiting(tasks.handle(status.task), CANCELLED)
        return None


class _CallStream(EventStream):
    """In these revisions a closed connection cancels nothing, so the task goes on without it."""

    def __init__(
        self, sessions: Sessions, request: Request, peer: Peer, message: types.JSONRPCRequest
    ) -> None:
        super().__init__(self._relay, peer.confirm, request.app.state.closed)
        self._sessions, self._peer, self._id = sessions, peer, message.id
        self._params = _params(types.CallToolRequestParams, message.params)
        self._version = request.headers.get(_VERSION, _UNSTATED_VERSION)
        self._session = request.headers.get(_SESSION, "")

    def error_frame(self, refusal: RefusalError) -> bytes:
        error = {"code": types.INTERNAL_ERROR, "message": f"{refusal.code}: {refusal.detail}"}
        return _frame(id=self._id, error=error)

    async def _relay(self, write: Write) -> None:
        token = (self._params.meta or {}).get("progress_token")

        async def progress(number: float, line: str) -> None:
            params = {"progressToken": token, "progress": number, "message": line}
            await write(_frame(method="notifications/progress", params=params))

        async def ask(
            task: TaskHandle, question: Question, form: types.ElicitRequestFormParams
        ) -> Answered:
            id = self._peer.seal(msgspec.json.encode((task.id, question.id)))
            with _listed(self._sessions.forms, id, asyncio.Queue[Answered]()) as answers:
                await write(_frame(id=id, method="elicitation/create", params=_wire(form)))
                return await answers.get()

        name = _name_of(self._peer, self._session, self._id) if self._session else None
        has_forms = self._session.endswith(_WITH_FORMS)
        channel = Channel(None if token is None else progress, has_forms, ask, name)
        try:
            call = Call(self._peer, self._params, channel)
        except MCPError as error:
            return await write(_frame(id=self._id, error=_wire(error.error)))
        ended = asyncio.Event()
        with _listed(self._sessions.calls, name or secrets.token_hex(16), (call, ended)):
            was_cancelled, reply = await first_of(call.run(), ended.wait())
        if not was_cancelled:
            result = serialize_server_result("tools/call", self._version, _wire(reply))
            await write(_frame(id=self._id, result=result))
        return None


def _name_of(peer: Peer, session: str, request: object) -> str:
    return digest(peer.tasks.access.identity, session, str(request))


def _params(kind: type[M], params: object) -> M:
    return kind.model_validate(params or {}, by_name=False)


def _wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _frame(**message: object) -> bytes:
    return frame({"jsonrpc": "2.0", **message}, event="message")


@contextmanager
def _listed(table: dict[str, T], key: str, value: T) -> Iterator[T]:
    table[key] = value
    try:
        yield value
    finally:
        with suppress(KeyError):
            del table[key]
